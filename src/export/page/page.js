// Draws the status page. Names come from containers, so they are only ever added as text nodes.
"use strict";

const chosen = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
const fill = (id, ...children) => document.getElementById(id).replaceChildren(...children.flat().filter(Boolean));
const percent = (share) => `${(100 * share).toFixed(1)}%`;
const amount = (number) => number.toLocaleString("en", { maximumSignificantDigits: 4, notation: number >= 1e6 ? "compact" : "standard" });

function make(tag, { style, ...properties }, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  Object.assign(element.style, style);
  element.append(...children.flat().filter((child) => child != null));
  return element;
}

function table(headings, rows) {
  const row = (tag) => (cells) => make("tr", {}, cells.map((cell) => make(tag, {}, cell)));
  return make("table", {}, row("th")(headings), rows.map(row("td")));
}

const link = (text, target, current) => make("a", { href: `#${new URLSearchParams(target)}`, ariaCurrent: current ? "true" : null }, text);
const share = (value) => make("span", { className: "share" }, make("meter", { value }), percent(value));
const faint = (text) => make("span", { className: "faint" }, text);

function seconds(value) {
  const [unit, size] = [["s", 1], ["ms", 1e-3], ["µs", 1e-6]].find(([, size]) => value >= size) ?? ["ns", 1e-9];
  return `${Number((value / size).toPrecision(2))}${unit}`;
}

function cgroupName({ path, labels }) {
  if (path === "/") return "Whole node";
  return labels.pod ? [labels.namespace, labels.pod, labels.container].filter(Boolean).join(" / ") : labels.unit ?? labels.container ?? path;
}

function drawSources(sources) {
  const notes = (source) => [make("div", {}, faint(source.detail)), ...source.problems.map((problem) => make("div", {}, `${problem.cause}. `, faint(`Remedy: ${problem.remedy}.`)))];
  const state = (source) => make("span", { className: `state ${source.state}` }, source.state);
  fill("sources", table(["Name", "Role", "State", "Notes"], sources.map((source) => [source.name, source.role, state(source), notes(source)])));
}

function drawRanking({ session, labels, functions }, cgroup) {
  const extras = [["inclusive", "Inclusive", percent], ["latency", "Mean cycles", amount]].filter(([key]) => functions.some((row) => row[key] != null));
  const name = (row) => (row.function === "[other]" ? faint(row.function) : link(row.function, { cgroup, session, function: row.function, module: row.module }));
  const cells = (row) => [share(row.share), amount(row.samples), ...extras.map(([key, , show]) => (row[key] == null ? "" : show(row[key]))), row.module, name(row)];
  return [make("h3", {}, `Hot functions: ${session} `, faint(labels)), table(["Share", "Samples", ...extras.map((extra) => extra[1]), "Module", "Function"], functions.map(cells))];
}

function drawHistogram(histogram) {
  const show = histogram.seconds ? seconds : (value) => String(Math.round(value));
  const most = Math.max(...histogram.buckets.map(([, count]) => count));
  const bound = (value) => (value == null ? "more" : show(value));
  const bar = ([limit, count]) => make("div", { title: `up to ${bound(limit)}: ${count}`, style: { height: count ? `max(1px, ${(100 * count) / most}%)` : 0 } });
  return make("figure", {},
    make("h3", {}, `${histogram.name} `, faint(`${histogram.session} ${histogram.labels}`)),
    make("div", { className: "plot" }, histogram.buckets.map(bar)),
    make("div", { className: "ticks" }, histogram.buckets.map(([limit]) => make("span", {}, bound(limit)))),
    make("figcaption", {}, faint(`${amount(histogram.count)} samples, p50 ≤ ${show(histogram.p50)}, p99 ≤ ${show(histogram.p99)}`)));
}

function drawFlames(area, profile, [zoomDepth, from, span]) {
  const visible = [[-1, 0, profile.total, "all", ""], ...profile.flames].filter(([, start, width]) => start < from + span && start + width > from && width > span / 1000);
  const box = ([depth, start, width, name, module]) => {
    const tone = [...name].reduce((sum, letter) => (sum * 31 + letter.codePointAt(0)) % 30, 0);
    const style = {
      top: `${20 * (depth + 1)}px`,
      left: percentOf(Math.max(start - from, 0)),
      width: percentOf(Math.min(width, span)),
      background: `hsl(${(module === "[kernel]" ? 195 : 18) + tone} 80% 72%)`,
      opacity: depth < zoomDepth ? 0.6 : 1,
    };
    const onclick = () => drawFlames(area, profile, [depth, start, width]);
    return make("button", { title: `${name} ${module}: ${percent(width / profile.total)}`, style, onclick }, name);
  };
  const percentOf = (part) => `${(100 * part) / span}%`;
  area.style.height = `${20 * (2 + visible.reduce((deepest, [depth]) => Math.max(deepest, depth), 0))}px`;
  area.replaceChildren(...visible.map(box));
}

function drawFunction(profile, { function: name, module }) {
  const found = profile.functions.find((candidate) => candidate.name === name && (!module || candidate.module === module));
  if (!found) return fill("function", name && make("h3", {}, `${name} `, faint("has no samples of its own in the last run")));
  const code = (text) => make("code", {}, text ?? "");
  const instruction = (at) => [share(at.weight / found.weight), code(at.offset == null ? at.address : `+0x${at.offset.toString(16)}`), code(at.instruction), at.line ?? ""];
  fill("function",
    make("h3", {}, `${found.name} `, faint(found.path)),
    found.lines.length
      ? table(["Share", "Line"], found.lines.map(([line, weight]) => [share(weight / found.weight), line]))
      : make("p", {}, faint("Source lines need `symbols: dwarf` and debug information.")),
    table(["Share", "Address", "Instruction", "Line"], found.addresses.map(instruction)));
}

async function load(path, query) {
  const response = await fetch(new URL(`${path}?${new URLSearchParams(query)}`, location.origin + location.pathname));
  if (!response.ok) throw new Error(`${path}: ${response.status} ${await response.text()}`);
  return response.json();
}

async function drawProfile(sessions, cgroup) {
  const session = sessions.includes(chosen().session) ? chosen().session : sessions[0];
  if (!session) return ["flame", "function"].forEach((id) => fill(id));
  const path = `profiles/${encodeURIComponent(session)}`;
  const profile = await load(path, { cgroup, format: "json" });
  const area = make("div", { className: "flames" });
  const download = (format) => make("a", { href: `${path}?${new URLSearchParams({ cgroup, format })}` }, format);
  const tabs = sessions.map((name) => link(name, { cgroup, session: name }, name === session));
  fill("flame", make("h3", {}, "Flame graph ", faint("(click to zoom)"), tabs, download("pprof"), download("folded")), profile.total ? area : faint("No samples in the last run."));
  drawFlames(area, profile, [-1, 0, profile.total]);
  drawFunction(profile, chosen());
}

async function draw() {
  const cgroup = chosen().cgroup || "/";
  const status = await load("status.json", { cgroup });
  const { rankings, distributions, numbers } = status.summary;
  document.title = `pmuscope: ${status.node}`;
  fill("host", [status.node, status.host?.cpu_model, status.host?.arch, `version ${status.version}`].filter(Boolean).join(" · "));
  drawSources(status.sources);
  const row = (one) => [one.path === "/" ? "" : share(one.activity), Object.assign(link(cgroupName(one), { cgroup: one.path }, one.path === cgroup), { title: one.path })];
  fill("cgroups", table(["Activity", "Cgroup"], status.cgroups.map(row)));
  fill("chosen", cgroup === "/" ? "Whole node" : cgroup);
  fill("rankings", rankings.length ? rankings.flatMap((ranking) => drawRanking(ranking, cgroup)) : faint("No hot functions here yet. They appear when a session's run ends."));
  fill("histograms", make("div", { className: "plots" }, distributions.map(drawHistogram)));
  fill("numbers", numbers.length && [make("h3", {}, "Counts and ratios"), table(["Value", "Metric", "Labels"], numbers.map((one) => [amount(one.value), one.name, `${one.session} ${one.labels}`]))]);
  await drawProfile(status.profiles, cgroup);
}

async function refresh() {
  const failure = await draw().then(() => null, (error) => error);
  Object.assign(document.getElementById("error"), { hidden: !failure, textContent: `The agent did not answer: ${failure?.message}` });
  if (chosen().function) document.getElementById("function").scrollIntoView({ block: "nearest" });
}

addEventListener("hashchange", refresh);
document.getElementById("refresh").onclick = refresh;
refresh();
