// Draws the whole page from the view and the answers, whenever either changes.

const PROFILE_PARTS = ["flame", "function", "rankings", "cachelines"];
const MEASURE_PARTS = ["blocked", "waits", "histograms", "published", "numbers"];

// A page that was written as one file has its profile in it, and no agent.
const embedded = byId("embedded") && JSON.parse(byId("embedded").textContent);
const embeddedProfile = embedded && readProfile(embedded[1]);
const feed = embedded ? null : new Feed(draw);

function clear(parts) {
  for (const id of parts) {
    fill(id);
  }
}

function describeSide({ weight, unit, span }, total) {
  const amount = weight === "samples" ? `${formatNumber(total)} samples` : `${formatWeight(total, unit)} of ${weight}`;
  const coarse = span.detail === "coarse" ? "merged, without its rarest stacks" : "";
  return [amount, formatSpan(span), coarse].filter(Boolean).join(", ");
}

function drawProfile(profile, view, links) {
  const { shown, comparison, root } = profile;
  const matched = markMatches(profile, view.search ?? "");
  const share = `${formatPercent(matched / root.weight)} (${formatWeight(matched, shown.unit)})`;
  fill(
    "profile",
    heading("Flame graph", describeSide(shown, root.weight)),
    comparison && paragraph(`Compared with ${describeSide(comparison.base, root.base)}: ${comparison.description}.`),
    view.search?.trim() && element("p", { id: "matched", role: "status" }, `Stacks that match: ${share}`),
    links,
  );
  drawFlames(profile, view);
  drawFunction(profile, view);
  drawFunctionTable(profile, view);
  drawCacheLines(profile, view);
}

function downloadLinks(session, view) {
  const query = pick(view, PROFILE_KEYS.filter((key) => !BASE_KEYS.includes(key)));
  const link = (format) => {
    const href = `${profileRoute(session)}?${new URLSearchParams({ ...query, format })}`;
    return element("a", { href, key: format }, format);
  };
  return linkRow(faint("Download"), link("pprof"), link("folded"));
}

// Why a cgroup that exists has no flame graph.
function noProfileReason({ status, overview, session, profile, noProfile }, view) {
  if (noProfile) {
    return sentence(noProfile);
  }
  if (profile) {
    const span = `in this span (${formatSpan(profile.shown.span)})`;
    if (TASK_KEYS.some((key) => view[key])) {
      return `Nothing that it is narrowed to was sampled ${span}.`;
    }
    return `It has no samples ${span}${overview.cgroup_state === "live" ? ": it was idle, or ran too briefly" : ""}.`;
  }
  if (!session) {
    return view.session ? "There is no such session." : "The config has no sampling session.";
  }
  const waiting = overview.sessions.filter(({ timeline }) => timeline.length === 0);
  if (waiting.length === 0) {
    return "No session of this config names functions.";
  }
  const sources = status.sources.filter(({ role, name }) => role === "session" && waiting.some((one) => one.name === name));
  const problems = sources.flatMap(problemLines);
  const when = overview.is_paused ? "collection is paused" : "functions appear when one does";
  return [`No run has ended yet: ${problems.length > 0 ? "" : `${when}.`}`, problems];
}

function drawAnswers(answers, view) {
  const { status, overview, session, profile } = answers;
  const names = cgroupNames(overview.cgroups);
  document.body.classList.toggle("recording", overview.is_recording);
  drawHost(status);
  drawNotices(overview);
  drawSources(status.sources);
  drawCgroups(overview, names, view);
  fill("reason", cgroupReason(overview, view));
  drawSessions(overview, session);
  drawTimeline(session, profile, view);
  if (profile?.root.weight > 0) {
    drawProfile(profile, view, downloadLinks(session, view));
  } else {
    const exists = ["live", "ended"].includes(overview.cgroup_state);
    fill("profile", exists && element("div", { className: "banner" }, noProfileReason(answers, view)));
    clear(PROFILE_PARTS);
  }
  drawBlockedTime(overview);
  drawWaits(overview, names, view);
  drawDistributions(overview, view);
  drawPublishedRankings(status.summary.rankings, session, view);
  drawNumbers(status.summary.numbers, overview);
}

function drawWithoutAnswers() {
  if (feed.refusal) {
    fill("reason", banner("bad", sentence(feed.refusal), " ", viewLink("Show the latest", without(SPAN_KEYS))));
  } else {
    fill("reason", !feed.failure && banner("loading", "Loading…"));
  }
  clear(["profile", ...PROFILE_PARTS, ...MEASURE_PARTS]);
}

function drawAge() {
  const seconds = Math.round((Date.now() - feed.answeredAt) / 1000);
  const isStale = feed.failure != null || seconds > POLL_SECONDS + TIMEOUT_SECONDS;
  document.body.classList.toggle("stale", isStale);
  fill("age", feed.answeredAt && `${isStale ? "Stale: last updated" : "Updated"} ${seconds} s ago`);
}

function draw() {
  const view = currentView();
  keepingPlace(() => {
    if (embedded) {
      drawProfile(embeddedProfile, view, null);
      return;
    }
    fill("chosen", view.cgroup && view.cgroup !== "/" ? view.cgroup : "Whole node");
    fill("error", feed.failure && banner("bad", `The agent did not answer (${feed.failure}). The page keeps trying.`));
    drawAge();
    if (feed.answers) {
      drawAnswers(feed.answers, view);
    } else {
      drawWithoutAnswers();
    }
  });
}

function fields() {
  return [...byId("controls").elements].filter((field) => field.name);
}

function showView() {
  const view = currentView();
  for (const field of fields()) {
    field.value = view[field.name] ?? "";
  }
  byId("more-controls").open ||= [...TASK_KEYS, ...BASE_KEYS].some((key) => view[key]);
  feed?.follow(view);
  draw();
}

function applyControls(event) {
  event.preventDefault();
  navigate(Object.fromEntries(fields().map((field) => [field.name, field.value.trim()])));
}

// Typing makes no entries in the browser's history.
function search(event) {
  history.replaceState(null, "", addressOf({ search: event.target.value }));
  draw();
}

function followLink(event) {
  const [before, now] = [event.oldURL, event.newURL].map((url) => new URLSearchParams(new URL(url).hash.slice(1)));
  showView();
  const isOtherFunction = now.has("function") && now.get("function") !== before.get("function");
  if (isOtherFunction && now.get("zoom") === before.get("zoom")) {
    byId("function").scrollIntoView({ block: "nearest" });
  }
}

function focusSearch(event) {
  if (event.key === "/" && !event.target.matches("input, select")) {
    event.preventDefault();
    byId("controls").elements.search.focus();
  }
}

if (embedded) {
  document.body.classList.add("standalone");
  document.title = `pmuscope: ${embedded[0]}`;
  fill("chosen", embedded[0]);
} else {
  byId("refresh").addEventListener("click", () => feed.poll());
  document.addEventListener("visibilitychange", () => document.hidden || feed.poll());
  setInterval(drawAge, 1000);
}
byId("controls").addEventListener("submit", applyControls);
byId("controls").addEventListener("change", (event) => event.target.matches("select") && applyControls(event));
byId("controls").elements.search.addEventListener("input", search);
byId("flame").addEventListener("click", zoomToBox);
byId("flame").addEventListener("keydown", moveAmongBoxes);
byId("timeline").addEventListener("pointerdown", dragOnTimeline);
addEventListener("keydown", focusSearch);
addEventListener("hashchange", followLink);
addEventListener("resize", draw);
showView();
