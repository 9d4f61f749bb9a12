// The table of a profile's functions, and the chosen function's callers, callees, levels, lines and instructions.

const FIRST_ROWS = 25;
const MAX_NEIGHBOURS = 20;
const VERDICT_ORDER = { grew: 0, shrank: 1, noise: 2 };

function functionLink({ name, module }, view) {
  const isChosen = view.function === name && (!view.module || view.module === module);
  return longName(viewLink(name, { function: name, module }, isChosen));
}

function sum(items, valueOf) {
  return items.reduce((total, item) => total + valueOf(item), 0);
}

function sortLink(title, sort, view) {
  return viewLink(title, { sort }, (view.sort ?? "") === sort);
}

// Each column has a title, and makes a function's cell.
function plainColumns(profile, view) {
  const { weight, unit } = profile.shown;
  const columns = [
    [sortLink("Self", "", view), (func) => shareMeter(func.own / profile.root.weight)],
    [sortLink("Total", "total", view), (func) => shareMeter(func.total / profile.root.weight)],
  ];
  if (weight !== "samples") {
    const noun = unit === "nanoseconds" ? "time" : weight;
    columns.push([`Self ${noun}`, (func) => figure(formatWeight(func.own, unit))]);
    columns.push([`Total ${noun}`, (func) => figure(formatWeight(func.total, unit))]);
  }
  columns.push(["Samples", (func) => figure(formatNumber(func.samples))]);
  if (profile.functions.some((func) => func.detail?.levels.length > 0)) {
    columns.push(["Mean cycles", (func) => figure(meanCycles(func.detail?.levels ?? []))]);
  }
  return columns;
}

function meanCycles(levels) {
  const samples = sum(levels, (level) => level.samples);
  return samples > 0 ? formatNumber(sum(levels, (level) => level.cycles) / samples) : "";
}

function growthOf(profile, func) {
  return func.own * profile.shown.scale - func.baseOwn * profile.comparison.base.scale;
}

function comparedColumns(profile) {
  const before = (weight) => formatCompared(profile, weight * profile.comparison.base.scale);
  const after = (weight) => formatCompared(profile, weight * profile.shown.scale);
  const change = (func) => {
    const growth = growthOf(profile, func);
    const size = `${growth > 0 ? "+" : "−"}${formatCompared(profile, Math.abs(growth))}`;
    return func.verdict === "noise" ? faint("noise") : element("span", { className: `figure ${func.verdict}` }, size);
  };
  return [
    ["Change", change],
    ["Self before", (func) => figure(before(func.baseOwn))],
    ["Self", (func) => figure(after(func.own))],
    ["Total before", (func) => figure(before(func.baseTotal))],
    ["Total", (func) => figure(after(func.total))],
  ];
}

function functionOrder(profile, view) {
  if (profile.comparison) {
    const rank = (func) => VERDICT_ORDER[func.verdict];
    const size = (func) => Math.abs(growthOf(profile, func));
    return (a, b) => rank(a) - rank(b) || size(b) - size(a);
  }
  return view.sort === "total" ? (a, b) => b.total - a.total : (a, b) => b.own - a.own || b.total - a.total;
}

function drawFunctionTable(profile, view) {
  const isListed = (func) => func.total + func.baseTotal > 0 && (func.isMatch || !view.search?.trim());
  const listed = profile.functions.filter(isListed).sort(functionOrder(profile, view));
  const shown = listed.slice(0, Number(view.rows) > 0 ? Number(view.rows) : FIRST_ROWS);
  const columns = profile.comparison ? comparedColumns(profile) : plainColumns(profile, view);
  const row = (func) => [...columns.map(([, cell]) => cell(func)), functionLink(func, view), longName(faint(func.module))];
  const more = viewLink(`Show more (${formatNumber(listed.length - shown.length)} left)`, { rows: 4 * shown.length });
  more.dataset.key = "more";
  fill(
    "rankings",
    heading("Functions", formatSpan(profile.shown.span)),
    table([...columns.map(([title]) => title), "Function", "Module"], shown.map(row)),
    listed.length > shown.length && linkRow(more),
  );
}

function neighboursTable(title, neighbours, func, profile, view) {
  const rows = neighbours.slice(0, MAX_NEIGHBOURS).map(([other, weight]) => {
    return [shareMeter(weight / func.total), figure(formatWeight(weight, profile.shown.unit)), functionLink(other, view)];
  });
  const left = neighbours.length - rows.length;
  return element(
    "div",
    { className: title.toLowerCase() },
    rows.length > 0 ? table(["Of its total", "Weight", title], rows) : paragraph(faint(`${title}: none were sampled.`)),
    left > 0 && paragraph(faint(`And ${formatNumber(left)} lighter ones.`)),
  );
}

function levelsTable(levels) {
  const whole = sum(levels, (level) => level.cycles);
  const rows = levels.map((level) => {
    const figures = [formatNumber(level.cycles), formatNumber(level.samples), meanCycles([level])];
    return [level.level, shareMeter(level.cycles / whole), ...figures.map(figure)];
  });
  const made = table(["Level", "Share of its wait", "Cycles", "Samples", "Mean cycles"], rows);
  made.className = "levels";
  return made;
}

function linesTable({ lines, weight: total }) {
  if (lines.length === 0) {
    return paragraph(faint("Source lines need ", code("symbols: dwarf"), " and debug information."));
  }
  return table(["Of its own", "Line"], lines.map(([line, weight]) => [shareMeter(weight / total), longName(line)]));
}

function instructionsTable({ addresses, weight: total }) {
  const rows = addresses.map(({ address, offset, instruction, line, weight }) => {
    const position = offset == null ? address : `+0x${offset.toString(16)}`;
    return [shareMeter(weight / total), code(position), code(instruction), longName(line)];
  });
  return table(["Of its own", "Address", "Instruction", "Line"], rows);
}

function drawFunction(profile, view) {
  if (!view.function) {
    fill("function");
    return;
  }
  const close = linkRow(viewLink("Close", without("function", "module")));
  const isChosen = (func) => func.name === view.function && (!view.module || func.module === view.module);
  const [func] = profile.functions.filter(isChosen).sort((a, b) => b.total - a.total);
  if (!func || func.total === 0) {
    fill("function", heading(view.function, `is on no stack of ${formatSpan(profile.shown.span) || "this profile"}`), close);
    return;
  }
  const { callers, callees } = neighboursOf(profile, func);
  const amount = (weight) => `${formatPercent(weight / profile.root.weight)} (${formatWeight(weight, profile.shown.unit)})`;
  const { detail } = func;
  fill(
    "function",
    heading(func.name, detail?.path ?? func.module),
    paragraph(`Self ${amount(func.own)} in ${formatNumber(func.samples)} samples, total ${amount(func.total)}.`),
    element(
      "div",
      { className: "pair" },
      neighboursTable("Callers", callers, func, profile, view),
      neighboursTable("Callees", callees, func, profile, view),
    ),
    detail?.levels.length > 0 && levelsTable(detail.levels),
    detail?.addresses.length > 0 && [linesTable(detail), instructionsTable(detail)],
    close,
  );
}
