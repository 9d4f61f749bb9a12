// The sessions, and the chosen one's history as bars to pick a span from.

const SPAN_PRESETS = [
  ["Latest", ""],
  ["5 minutes", "now-5m"],
  ["15 minutes", "now-15m"],
  ["All that is kept", "0"],
];
// A pointer that has moved less than this has clicked.
const LEAST_DRAG_PIXELS = 4;

// Each bar's start, end and height, as they are drawn.
let timelineBars = [];

function drawSessions(overview, chosen) {
  const sessions = overview.sessions.filter((session) => session.has_profile);
  const link = ({ name }) => viewLink(name, { ...without(FUNCTION_KEYS), session: name }, name === chosen?.name);
  fill("sessions", sessions.length > 1 && linkRow(faint("Session"), sessions.map(link)));
}

function timelineEnds() {
  return [timelineBars[0][0], timelineBars.at(-1)[1]];
}

function placeOnTimeline(from, until) {
  const [first, last] = timelineEnds();
  return { left: `${(100 * (from - first)) / (last - first)}%`, width: `${(100 * (until - from)) / (last - first)}%` };
}

function drawTimeline(session, profile, view) {
  timelineBars = session?.timeline ?? [];
  if (timelineBars.length === 0) {
    fill("timeline");
    return;
  }
  const highest = Math.max(...timelineBars.map(([, , rate]) => rate));
  const bars = timelineBars.map(([from, until, rate]) => {
    const style = { ...placeOnTimeline(from, until), height: `max(1px, ${(100 * rate) / highest || 0}%)` };
    const title = `${formatTime(from)} to ${formatTime(until)}: ${formatWeight(rate ?? 0, session.unit ?? "count")} a second`;
    return element("div", { className: "bar", style, title });
  });
  const mark = (span, className) => span && element("div", { className, style: placeOnTimeline(span.from, span.until) });
  const marks = [mark(profile?.comparison?.base.span, "mark base"), mark(session.span, "mark")];
  const presets = SPAN_PRESETS.map(([text, from]) => viewLink(text, { from, until: "" }, (view.from ?? "") === from && !view.until));
  fill(
    "timeline",
    element("div", { className: "timeline" }, bars, marks),
    element(
      "div",
      { className: "ends" },
      faint(formatTime(timelineEnds()[0])),
      faint(`${session.name}, whole node. Drag to pick a span, and with Shift to compare with one.`),
      faint(formatTime(timelineEnds()[1])),
    ),
    linkRow(faint("Span"), presets, comparisonLink(session, view)),
  );
}

function comparisonLink(session, view) {
  if (view.base_cgroup || view.base_from || view.base_until) {
    return viewLink("Stop comparing", without(BASE_KEYS));
  }
  if (!session.span || session.span.from <= timelineEnds()[0]) {
    return null;
  }
  const { from, until } = session.span;
  const link = viewLink("Compare with the span before", { ...spanChanges(from, until), ...spanChanges(2 * from - until, from, "base_") });
  link.dataset.key = "compare";
  return link;
}

// It picks the whole bars that the pointer has passed over.
function dragOnTimeline(down) {
  const area = down.target.closest(".timeline");
  if (!area || down.button !== 0) {
    return;
  }
  down.preventDefault();
  const [first, last] = timelineEnds();
  const edges = area.getBoundingClientRect();
  const bars = timelineBars;
  const timeAt = (x) => first + ((last - first) * (x - edges.left)) / edges.width;
  const distance = ([from, until], time) => Math.max(from - time, time - until, 0);
  const barAt = (x) => bars.reduce((best, bar) => (distance(bar, timeAt(x)) < distance(best, timeAt(x)) ? bar : best));
  const spanTo = (x) => {
    const end = Math.abs(x - down.clientX) < LEAST_DRAG_PIXELS ? down.clientX : x;
    return [barAt(Math.min(down.clientX, end))[0], barAt(Math.max(down.clientX, end))[1]];
  };
  const mark = element("div", { className: "mark dragged" });
  const dragging = new AbortController();
  const listen = (type, listener) => addEventListener(type, listener, { signal: dragging.signal });
  const end = () => {
    dragging.abort();
    mark.remove();
  };
  listen("pointermove", (move) => {
    Object.assign(mark.style, placeOnTimeline(...spanTo(move.clientX)));
    document.querySelector(".timeline")?.append(mark);
  });
  listen("pointercancel", end);
  listen("pointerup", (up) => {
    end();
    navigate(spanChanges(...spanTo(up.clientX), down.shiftKey ? "base_" : ""));
  });
}
