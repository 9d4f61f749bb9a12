// Figures as text. Counts are exact, and other figures have four significant digits and their unit.

const TIME_UNITS = [
  { symbol: "s", seconds: 1 },
  { symbol: "ms", seconds: 1e-3 },
  { symbol: "µs", seconds: 1e-6 },
  { symbol: "ns", seconds: 1e-9 },
];
const NUMBER_FORMAT = { maximumSignificantDigits: 4, maximumFractionDigits: 0, roundingPriority: "morePrecision" };
const NEAREST = new Intl.NumberFormat("en", NUMBER_FORMAT);
const UPWARDS = new Intl.NumberFormat("en", { ...NUMBER_FORMAT, roundingMode: "ceil" });

function formatNumber(number, rounding = NEAREST) {
  // The noise in a float's last digits would be rounded upwards too.
  return rounding.format(Number(number.toPrecision(15)));
}

function formatPercent(share) {
  return share > 0 && share < 0.0005 ? "<0.1%" : `${(100 * share).toFixed(1)}%`;
}

function formatSeconds(seconds, rounding = NEAREST) {
  const unit = TIME_UNITS.find((unit) => seconds >= unit.seconds) ?? TIME_UNITS.at(seconds === 0 ? 0 : -1);
  return `${formatNumber(seconds / unit.seconds, rounding)} ${unit.symbol}`;
}

// A profile's weight, in the unit of its sample type.
function formatWeight(weight, unit) {
  if (unit === "nanoseconds") {
    return formatSeconds(weight / 1e9);
  }
  return unit === "count" ? formatNumber(weight) : `${formatNumber(weight)} ${unit}`;
}

function formatCores(cores) {
  return cores == null ? "" : cores.toFixed(2);
}

// Local time, with the day unless that is today.
function formatTime(unixSeconds) {
  const time = new Date(1000 * unixSeconds);
  const clock = time.toLocaleTimeString("en-GB");
  return time.toDateString() === new Date().toDateString() ? clock : `${time.toLocaleDateString("sv")} ${clock}`;
}

// The time that a figure describes. A file may not say when it was sampled, nor for how long.
function formatSpan({ from, until, seconds }) {
  const parts = [];
  if (from > 0) {
    parts.push(`${formatTime(from)} to ${formatTime(until)}`);
  }
  if (seconds > 0) {
    parts.push(`${formatSeconds(seconds)} sampled`);
  }
  return parts.join(", ");
}

function sentence(text) {
  return `${text.charAt(0).toUpperCase()}${text.slice(1)}.`;
}
