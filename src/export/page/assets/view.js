// What the reader has chosen. It is all in the address, after the "#", so a link reopens any view.

const SPAN_KEYS = ["from", "until"];
const TASK_KEYS = ["process", "pid", "thread", "reason"];
const BASE_KEYS = ["base_cgroup", "base_from", "base_until", "normalize"];
// These are sent with a request for a profile. The page applies the others by itself.
const PROFILE_KEYS = ["cgroup", "by", ...SPAN_KEYS, ...TASK_KEYS, ...BASE_KEYS];
const FUNCTION_KEYS = ["function", "module", "zoom", "rows"];

function currentView() {
  return Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
}

function pick(view, keys) {
  return Object.fromEntries(keys.filter((key) => view[key]).map((key) => [key, view[key]]));
}

// The changes that take these keys out of a view.
function without(...keys) {
  return Object.fromEntries(keys.flat().map((key) => [key, ""]));
}

function addressOf(changes) {
  const view = { ...currentView(), ...changes };
  return `#${new URLSearchParams(pick(view, Object.keys(view)))}`;
}

function navigate(changes) {
  location.hash = addressOf(changes);
}

// Times as the agent reads them, to the millisecond.
function spanChanges(from, until, prefix = "") {
  const text = (seconds) => new Date(Math.round(1000 * seconds)).toISOString();
  return { [`${prefix}from`]: text(from), [`${prefix}until`]: text(until) };
}
