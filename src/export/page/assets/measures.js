// What sessions measured beside stacks, and the series that the agent publishes.

const FIRST_CHARTS = 6;
// These stand for many functions or for none.
const NOT_FUNCTIONS = ["[other]", "[unsampled]"];

function waitsTable(session, names, view) {
  const culprit = ([path, seconds]) => {
    const name = path === "/" ? faint("no selected cgroup") : cgroupLink(path, names, view);
    return element("div", {}, name, " ", figure(formatSeconds(seconds)));
  };
  const rows = session.waits.map((wait) => [
    figure(formatSeconds(wait.seconds)),
    wait.path === "/" ? faint("no selected cgroup") : cgroupLink(wait.path, names, view),
    figure(formatNumber(wait.count)),
    figure(`≤ ${formatSeconds(wait.p99, UPWARDS)}`),
    [wait.throttled > 0 && element("div", {}, `its own quota ${formatSeconds(wait.throttled)}`), wait.culprits.map(culprit)],
  ]);
  const title = heading("Waiting for a CPU", `${session.name}, ${formatSpan(session.span)}`);
  return [title, table(["Waited", "Cgroup", "Waits", "p99", "Behind"], rows)];
}

function drawWaits(overview, names, view) {
  const sessions = overview.sessions.filter((session) => session.waits.length > 0);
  fill("waits", sessions.map((session) => waitsTable(session, names, view)));
}

function blockedTable(session) {
  const rows = session.blocked.map(([reason, seconds]) => {
    const link = viewLink(reason, { ...without(FUNCTION_KEYS), session: session.name, reason });
    return [figure(formatSeconds(seconds)), figure(formatNumber(seconds / session.span.seconds)), link];
  });
  return [heading("Blocked", `${session.name}, ${formatSpan(session.span)}`), table(["Time", "Threads", "On"], rows)];
}

function drawBlockedTime(overview) {
  fill("blocked", overview.sessions.filter((session) => session.blocked.length > 0).map(blockedTable));
}

function formatMeasure(distribution, value, rounding = NEAREST) {
  return distribution.seconds ? formatSeconds(value, rounding) : `${formatNumber(value, rounding)} cycles`;
}

// Only its ends have labels, so that none collide at any size of text. Each bar tells its own bound.
function chart(distribution, span) {
  const counts = distribution.buckets.map(([, count]) => count);
  const buckets = distribution.buckets.slice(counts.findIndex(Boolean), counts.findLastIndex(Boolean) + 1);
  // JSON has no infinity, so the last bound is null.
  const bound = ([upper]) => (upper == null ? "more" : `≤ ${formatMeasure(distribution, upper, UPWARDS)}`);
  const bars = buckets.map((bucket) => {
    const height = bucket[1] > 0 ? `max(1px, ${(100 * bucket[1]) / Math.max(...counts)}%)` : 0;
    return element("div", { title: `${bound(bucket)}: ${formatNumber(bucket[1])}`, style: { height } });
  });
  return element(
    "figure",
    {},
    element("figcaption", {}, longName(`${distribution.name} ${distribution.labels} `), faint(formatSpan(span))),
    element("div", { className: "plot" }, bars),
    element("div", { className: "ends" }, faint(bound(buckets[0])), buckets.length > 1 && faint(bound(buckets.at(-1)))),
  );
}

// The agent has put them in order: by their time, or memory levels with the nearest first.
function distributionsOf(session, view) {
  const distributions = session.distributions.filter((distribution) => distribution.count > 0);
  if (distributions.length === 0) {
    return null;
  }
  const rows = distributions.map((one) => {
    const [total, mean] = [one.sum, one.sum / one.count].map((value) => formatMeasure(one, value));
    const [p50, p99] = [one.p50, one.p99].map((value) => `≤ ${formatMeasure(one, value, UPWARDS)}`);
    return [longName(one.labels || "all"), ...[total, formatNumber(one.count), mean, p50, p99].map(figure)];
  });
  const charted = view.charts === "all" ? distributions : distributions.slice(0, FIRST_CHARTS);
  const names = [...new Set(distributions.map((one) => one.name))].join(", ");
  return [
    heading(names[0].toUpperCase() + names.slice(1), `${session.name}, ${formatSpan(session.span)}`),
    element("div", { className: "wide" }, table(["Of", "Total", "Count", "Mean", "p50", "p99"], rows)),
    element("div", { className: "plots" }, charted.map((one) => chart(one, session.span))),
    charted.length < distributions.length && linkRow(viewLink("Show all charts", { charts: "all" })),
  ];
}

function drawDistributions(overview, view) {
  fill("histograms", overview.sessions.map((session) => distributionsOf(session, view)));
}

// A profile has only its session's first ranking, so the others are shown as `/metrics` has them.
function drawPublishedRankings(rankings, session, view) {
  const own = rankings.filter((ranking) => ranking.session === session?.name);
  const tables = own.map((ranking) => {
    const rows = ranking.functions.map((row) => {
      const func = { name: row.function, module: row.module };
      const name = NOT_FUNCTIONS.includes(func.name) ? faint(func.name) : functionLink(func, view);
      return [shareMeter(row.share), figure(formatNumber(row.samples)), name, longName(faint(func.module))];
    });
    return [heading(`Ranked ${ranking.labels}`, "the last run, or the session's window"), table(["Share", "Samples", "Function", "Module"], rows)];
  });
  fill("published", own.length > 1 && tables);
}

function formatSeries({ value, unit }) {
  switch (unit) {
    case "s":
      return formatSeconds(value);
    case "ns":
      return formatSeconds(value / 1e9);
    case "By":
      return `${formatNumber(value)} bytes`;
    case "1":
    case "":
      return formatNumber(value);
    default:
      return `${formatNumber(value)} ${unit.replace(/^\{(.*)\}$/, "$1s")}`;
  }
}

function drawNumbers(numbers, overview) {
  const whole = overview.is_recording ? "the recording" : "since counting began";
  const rows = numbers.map((row) => {
    return [figure(formatSeries(row)), row.name, longName(`${row.session} ${row.labels}`), faint(row.is_total ? whole : "latest")];
  });
  fill("numbers", rows.length > 0 && [heading("Counts and ratios", ""), table(["Value", "Metric", "Labels", "Span"], rows)]);
}
