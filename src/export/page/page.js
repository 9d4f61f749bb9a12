// Draws the status page. Names come from containers, so they are only ever added as text nodes.
"use strict";

const FLAME_ROW_PIXELS = 20;
// A box that is narrower than this share of the flame graph is not drawn.
const NARROWEST_BOX = 0.001;
const KERNEL_HUE = 195;
const USER_HUE = 18;
const HUE_RANGE = 30;
const TIME_UNITS = [
  { symbol: "s", seconds: 1 },
  { symbol: "ms", seconds: 1e-3 },
  { symbol: "µs", seconds: 1e-6 },
  { symbol: "ns", seconds: 1e-9 },
];
// These stand for many functions or for none, so they have no lines to link to.
const NOT_FUNCTIONS = ["[other]", "[unsampled]"];

// The cgroup, session, function and module that the address names after its "#".
function selection() {
  return Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
}

// Formatting

function formatPercent(share) {
  return `${(100 * share).toFixed(1)}%`;
}

function formatNumber(number) {
  const notation = number >= 1e6 ? "compact" : "standard";
  return number.toLocaleString("en", { maximumSignificantDigits: 4, notation });
}

function formatSeconds(seconds) {
  const unit = TIME_UNITS.find((unit) => seconds >= unit.seconds) ?? TIME_UNITS.at(-1);
  const rounded = Number((seconds / unit.seconds).toPrecision(2));
  return `${rounded}${unit.symbol}`;
}

function formatCycles(cycles) {
  return String(Math.round(cycles));
}

function cgroupName({ path, labels }) {
  if (path === "/") {
    return "Whole node";
  }
  if (labels.pod) {
    return [labels.namespace, labels.pod, labels.container].filter(Boolean).join(" / ");
  }
  return labels.unit ?? labels.container ?? path;
}

// Elements

// A child is an element, a string, or an array of them.
function element(tag, { style, ...properties }, ...children) {
  const made = document.createElement(tag);
  Object.assign(made, properties);
  Object.assign(made.style, style);
  made.append(...children.flat().filter((child) => child != null));
  return made;
}

function fill(id, ...children) {
  document.getElementById(id).replaceChildren(...children.flat());
}

function tableRow(cellTag, cells) {
  return element("tr", {}, cells.map((cell) => element(cellTag, {}, cell)));
}

function table(headings, rows) {
  return element("table", {}, tableRow("th", headings), rows.map((cells) => tableRow("td", cells)));
}

function selectionLink(text, newSelection, isCurrent = false) {
  const href = `#${new URLSearchParams(newSelection)}`;
  return element("a", { href, ariaCurrent: isCurrent ? "true" : null }, text);
}

function shareMeter(share) {
  return element("span", { className: "share" }, element("meter", { value: share }), formatPercent(share));
}

function faint(text) {
  return element("span", { className: "faint" }, text);
}

function code(text) {
  return element("code", {}, text);
}

function heading(title, note, ...links) {
  return element("h3", {}, `${title} `, faint(note), ...links);
}

// The parts that come from status.json

function drawHost(status) {
  document.title = `pmuscope: ${status.node}`;
  const facts = [status.node, status.host?.cpu_model, status.host?.arch, `version ${status.version}`];
  fill("host", facts.filter(Boolean).join(" · "));
}

function drawSources(sources) {
  const rows = sources.map((source) => {
    const state = element("span", { className: `state ${source.state}` }, source.state);
    const notes = [element("div", {}, faint(source.detail))];
    for (const problem of source.problems) {
      notes.push(element("div", {}, `${problem.cause}. `, faint(`Remedy: ${problem.remedy}.`)));
    }
    return [source.name, source.role, state, notes];
  });
  fill("sources", table(["Name", "Role", "State", "Notes"], rows));
}

function drawCgroups(cgroups, selectedPath) {
  const rows = cgroups.map((cgroup) => {
    const link = selectionLink(cgroupName(cgroup), { cgroup: cgroup.path }, cgroup.path === selectedPath);
    link.title = cgroup.path;
    return [cgroup.path === "/" ? "" : shareMeter(cgroup.activity), link];
  });
  fill("cgroups", table(["Activity", "Cgroup"], rows));
  fill("chosen", selectedPath === "/" ? "Whole node" : selectedPath);
}

function rankingTable({ session, functions }, cgroup) {
  const optionalColumns = [
    { key: "inclusive", title: "Inclusive", format: formatPercent },
    { key: "latency", title: "Mean cycles", format: formatNumber },
  ];
  const columns = optionalColumns.filter(({ key }) => functions.some((row) => row[key] != null));
  const rows = functions.map((row) => {
    const optionalCells = columns.map(({ key, format }) => (row[key] == null ? "" : format(row[key])));
    const name = NOT_FUNCTIONS.includes(row.function)
      ? faint(row.function)
      : selectionLink(row.function, { cgroup, session, function: row.function, module: row.module });
    return [shareMeter(row.share), formatNumber(row.samples), ...optionalCells, row.module, name];
  });
  const optionalTitles = columns.map((column) => column.title);
  return table(["Share", "Samples", ...optionalTitles, "Module", "Function"], rows);
}

function drawRankings(rankings, cgroup) {
  if (rankings.length === 0) {
    fill("rankings", faint("No hot functions here yet. They appear when a session's run ends."));
    return;
  }
  const parts = [];
  for (const ranking of rankings) {
    parts.push(heading(`Hot functions: ${ranking.session}`, ranking.labels), rankingTable(ranking, cgroup));
  }
  fill("rankings", parts);
}

function histogramFigure(histogram) {
  const format = histogram.seconds ? formatSeconds : formatCycles;
  const highestCount = Math.max(...histogram.buckets.map(([, count]) => count));
  const bars = [];
  const ticks = [];
  for (const [upperBound, count] of histogram.buckets) {
    // JSON has no infinity, so the last bound is null.
    const bound = upperBound == null ? "more" : format(upperBound);
    const height = count > 0 ? `max(1px, ${(100 * count) / highestCount}%)` : 0;
    bars.push(element("div", { title: `up to ${bound}: ${count}`, style: { height } }));
    ticks.push(element("span", {}, bound));
  }
  const quantiles = `p50 ≤ ${format(histogram.p50)}, p99 ≤ ${format(histogram.p99)}`;
  return element(
    "figure",
    {},
    heading(histogram.name, `${histogram.session} ${histogram.labels}`),
    element("div", { className: "plot" }, bars),
    element("div", { className: "ticks" }, ticks),
    element("figcaption", {}, faint(`${formatNumber(histogram.count)} samples, ${quantiles}`)),
  );
}

function drawNumbers(numbers) {
  if (numbers.length === 0) {
    fill("numbers");
    return;
  }
  const rows = numbers.map((row) => [formatNumber(row.value), row.name, `${row.session} ${row.labels}`]);
  fill("numbers", element("h3", {}, "Counts and ratios"), table(["Value", "Metric", "Labels"], rows));
}

// The parts that come from a profile

// A function has the same colour wherever it appears.
function boxColour({ name, module }) {
  let hash = 0;
  for (const letter of name) {
    hash = (hash * 31 + letter.codePointAt(0)) % HUE_RANGE;
  }
  const firstHue = module === "[kernel]" ? KERNEL_HUE : USER_HUE;
  return `hsl(${firstHue + hash} 80% 72%)`;
}

// The first box is the root. The zoomed one fills the width.
function drawFlames(area, boxes, zoomed) {
  const [root] = boxes;
  const percentOfView = (width) => `${(100 * width) / zoomed.width}%`;
  const buttons = [];
  let rows = 1;
  for (const box of boxes) {
    const isInView = box.start < zoomed.start + zoomed.width && box.start + box.width > zoomed.start;
    if (!isInView || box.width <= zoomed.width * NARROWEST_BOX) {
      continue;
    }
    const style = {
      top: `${FLAME_ROW_PIXELS * box.row}px`,
      left: percentOfView(Math.max(box.start - zoomed.start, 0)),
      width: percentOfView(Math.min(box.width, zoomed.width)),
      background: boxColour(box),
      opacity: box.row < zoomed.row ? 0.6 : 1,
    };
    const title = `${box.name} ${box.module}: ${formatPercent(box.width / root.width)}`;
    const onclick = () => drawFlames(area, boxes, box);
    buttons.push(element("button", { title, style, onclick }, box.name));
    rows = Math.max(rows, box.row + 1);
  }
  area.style.height = `${FLAME_ROW_PIXELS * rows}px`;
  area.replaceChildren(...buttons);
}

function flameGraph(profile) {
  if (profile.total === 0) {
    return faint("No samples lately.");
  }
  const root = { row: 0, start: 0, width: profile.total, name: "all", module: "" };
  const boxes = [root];
  for (const [depth, start, width, name, module] of profile.flames) {
    boxes.push({ row: depth + 1, start, width, name, module });
  }
  const area = element("div", { className: "flames" });
  drawFlames(area, boxes, root);
  return area;
}

function linesTable({ lines, weight: total }) {
  if (lines.length === 0) {
    return element("p", {}, faint("Source lines need `symbols: dwarf` and debug information."));
  }
  return table(["Share", "Line"], lines.map(([line, weight]) => [shareMeter(weight / total), line]));
}

function instructionsTable({ addresses, weight: total }) {
  const rows = addresses.map(({ address, offset, instruction, line, weight }) => {
    const position = offset == null ? address : `+0x${offset.toString(16)}`;
    return [shareMeter(weight / total), code(position), code(instruction), line];
  });
  return table(["Share", "Address", "Instruction", "Line"], rows);
}

function drawFunction(profile, { function: name, module }) {
  const found = profile.functions.find((other) => other.name === name && (!module || other.module === module));
  if (found) {
    fill("function", heading(found.name, found.path), linesTable(found), instructionsTable(found));
  } else if (name) {
    fill("function", heading(name, "has had no samples of its own lately"));
  } else {
    fill("function");
  }
}

// Loading

async function fetchJson(path, query) {
  // This base leaves out a name and a password in the page's address, which fetch refuses.
  const url = new URL(`${path}?${new URLSearchParams(query)}`, location.origin + location.pathname);
  const response = await fetch(url);
  if (!response.ok) {
    throw new Error(`${path}: ${response.status} ${await response.text()}`);
  }
  return response.json();
}

async function drawProfile(sessions, cgroup) {
  if (sessions.length === 0) {
    fill("flame");
    fill("function");
    return;
  }
  const session = sessions.includes(selection().session) ? selection().session : sessions[0];
  const path = `profiles/${encodeURIComponent(session)}`;
  const profile = await fetchJson(path, { cgroup, format: "json" });
  const tabs = sessions.map((name) => selectionLink(name, { cgroup, session: name }, name === session));
  const downloads = ["pprof", "folded"].map((format) => {
    return element("a", { href: `${path}?${new URLSearchParams({ cgroup, format })}` }, format);
  });
  fill("flame", heading("Flame graph", "(click to zoom)", tabs, downloads), flameGraph(profile));
  drawFunction(profile, selection());
}

async function drawPage() {
  const cgroup = selection().cgroup || "/";
  const status = await fetchJson("status.json", { cgroup });
  const { rankings, distributions, numbers } = status.summary;
  drawHost(status);
  drawSources(status.sources);
  drawCgroups(status.cgroups, cgroup);
  drawRankings(rankings, cgroup);
  fill("histograms", element("div", { className: "plots" }, distributions.map(histogramFigure)));
  drawNumbers(numbers);
  await drawProfile(status.profiles, cgroup);
}

async function refresh() {
  const banner = document.getElementById("error");
  try {
    await drawPage();
    banner.hidden = true;
  } catch (error) {
    banner.textContent = `The agent did not answer: ${error.message}`;
    banner.hidden = false;
  }
  if (selection().function) {
    document.getElementById("function").scrollIntoView({ block: "nearest" });
  }
}

addEventListener("hashchange", refresh);
document.getElementById("refresh").onclick = refresh;
refresh();
