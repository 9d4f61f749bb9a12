// The node: its sources, its cgroups, and what the reader should know before trusting a figure.

const FIRST_CGROUPS = 40;

function plainName({ path, labels }) {
  if (path === "/") {
    return "Whole node";
  }
  if (labels.pod) {
    return [labels.namespace, labels.pod, labels.container].filter(Boolean).join(" / ");
  }
  return labels.unit ?? labels.container ?? path;
}

// Each cgroup's name by its path. Those that share a name have their path beside it.
function cgroupNames(cgroups) {
  const names = new Map();
  for (const [name, namesakes] of Map.groupBy(cgroups, plainName)) {
    for (const { path } of namesakes) {
      names.set(path, namesakes.length > 1 ? `${name} (${path})` : name);
    }
  }
  return names;
}

function cgroupLink(path, names, view) {
  const changes = { ...without(FUNCTION_KEYS, TASK_KEYS), cgroup: path === "/" ? "" : path };
  const link = viewLink(names.get(path) ?? path, changes, path === (view.cgroup ?? "/"));
  link.title = path;
  return longName(link);
}

function drawHost(status) {
  document.title = `pmuscope: ${status.node}`;
  const facts = [status.node, status.host?.cpu_model, status.host?.arch, `version ${status.version}`];
  fill("host", facts.filter(Boolean).join(" · "));
}

function stateBadge(state, text = state) {
  return element("span", { className: `state ${state}` }, text);
}

function problemLines(source) {
  return source.problems.map((problem) => element("div", {}, `${problem.cause}. `, faint(`Remedy: ${problem.remedy}.`)));
}

function drawSources(sources) {
  const byState = [...Map.groupBy(sources, (source) => source.state)];
  fill("source-states", "Sources ", byState.map(([state, those]) => [stateBadge(state, `${those.length} ${state}`), " "]));
  const rows = sources.map((source) => {
    const notes = longName(element("div", {}, faint(source.detail)), problemLines(source));
    return [source.name, source.role, stateBadge(source.state), notes];
  });
  fill("sources", table(["Name", "Role", "State", "Notes"], rows));
}

function drawNotices(overview) {
  fill(
    "notices",
    overview.config_error != null && banner("bad", `The new config was refused, so the old one still runs: ${overview.config_error}`),
    overview.is_paused && banner("warning", "Collection is paused, so nothing new is sampled. SIGUSR2 resumes it."),
  );
}

function drawCgroups(overview, names, view) {
  const bySpan = Boolean(view.from || view.until) || overview.is_recording;
  const coresOf = (cgroup) => (bySpan || cgroup.ended ? cgroup.span_cores : cgroup.cores);
  const row = (cgroup) => [figure(formatCores(coresOf(cgroup))), [cgroupLink(cgroup.path, names, view), cgroup.ended && [" ", stateBadge("ended")]]];
  const limit = view.cgroups === "all" ? Infinity : FIRST_CGROUPS;
  const byEnded = Map.groupBy(overview.cgroups, (cgroup) => cgroup.ended);
  const shown = [false, true].flatMap((ended) => (byEnded.get(ended) ?? []).slice(0, limit));
  const time = bySpan ? "in the chosen span" : `over the last ${formatSeconds(Number(overview.cores_seconds.toFixed(1)))}`;
  fill(
    "cgroups",
    element("h2", {}, "Cgroups ", faint(overview.is_recording ? "" : time)),
    table(["Cores", "Cgroup"], shown.map(row)),
    shown.length < overview.cgroups.length && linkRow(viewLink(`Show all ${overview.cgroups.length}`, { cgroups: "all" })),
  );
  fill("paths", overview.cgroups.map(({ path }) => path).sort().map((value) => element("option", { value })));
}

// What is to be said of the chosen cgroup, if it is not simply alive.
function cgroupReason(overview, view) {
  switch (overview.cgroup_state) {
    case "unknown":
      return banner("warning", overview.is_recording ? "The recording has no such cgroup." : "This node has no such cgroup, and the history knows none.");
    case "excluded":
      return banner("warning", "The config does not select this cgroup.");
    case "ended":
      return banner("warning", "This cgroup has ended. ", view.from !== "0" && viewLink("Show all that is kept of it", { from: "0", until: "" }));
    default:
      return null;
  }
}
