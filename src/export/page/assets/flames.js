// The flame graph. Only the boxes that are wide enough to see become elements, so its cost does not grow with the stacks.

const ROW_HEIGHT_EM = 1.6;
const NARROWEST_BOX_PIXELS = 2;
// Past this, the narrower boxes are left out too.
const MAX_BOXES = 4000;
const MAX_ROWS = 300;
const KERNEL_HUE = 195;
const RUNTIME_HUE = 95;
const USER_HUE = 18;
const HUE_RANGE = 30;
const RUNTIME_MODULES = ["[jvm]", "[python]", "[node]"];

// The boxes that are drawn, in the order of their elements.
let flameBoxes = [];

// A function has the same colour wherever it appears.
function functionColour({ name, module }) {
  let hash = 0;
  for (const letter of name) {
    hash = (hash * 31 + letter.codePointAt(0)) % HUE_RANGE;
  }
  const userHue = RUNTIME_MODULES.includes(module) ? RUNTIME_HUE : USER_HUE;
  return `hsl(${(module === "[kernel]" ? KERNEL_HUE : userHue) + hash} 75% 74%)`;
}

function boxColour(profile, func) {
  if (func.isMatch) {
    return "hsl(300 85% 76%)";
  }
  if (!profile.comparison) {
    return functionColour(func);
  }
  return { grew: "hsl(5 90% 72%)", shrank: "hsl(215 85% 76%)" }[func.verdict] ?? "hsl(0 0% 84%)";
}

// In a comparison both sides count, so that a stack which has gone is still seen.
function widthOf(profile, node) {
  return node.weight * profile.shown.scale + node.base * (profile.comparison?.base.scale ?? 0);
}

function boxTitle(profile, node) {
  const { shown, comparison, root } = profile;
  const name = `${node.func.name} ${node.func.module}`.trim();
  if (!comparison) {
    return `${name}: ${formatPercent(node.weight / root.weight)}, ${formatWeight(node.weight, shown.unit)}`;
  }
  const before = formatCompared(profile, node.base * comparison.base.scale);
  return `${name}: from ${before} to ${formatCompared(profile, node.weight * shown.scale)}`;
}

// The address names the zoomed box by the functions from the root to it, one on each line.
function zoomOf(node) {
  const names = [];
  for (let on = node; on.parent; on = on.parent) {
    names.push(encodeURIComponent(on.func.name));
  }
  return names.reverse().join("\n");
}

// The nodes from the root to the zoomed one, as far as this profile has them.
function zoomPath(profile, zoom) {
  const path = [profile.root];
  for (const name of zoom ? zoom.split("\n") : []) {
    const namesakes = path.at(-1).children.filter((child) => encodeURIComponent(child.func.name) === name);
    const [widest] = namesakes.sort((a, b) => widthOf(profile, b) - widthOf(profile, a));
    if (!widest || widthOf(profile, widest) === 0) {
      break;
    }
    path.push(widest);
  }
  return path;
}

// Each box has its left edge and its width as shares of the graph. A row's boxes are in order of their names.
function layOutBoxes(profile, path, narrowest) {
  const boxes = path.map((node, row) => ({ node, row, left: 0, width: 1 }));
  const whole = widthOf(profile, path.at(-1));
  for (let index = path.length - 1; index < boxes.length; index += 1) {
    const { node, row, left } = boxes[index];
    if (boxes.length > path.length + MAX_BOXES) {
      return layOutBoxes(profile, path, 2 * narrowest);
    }
    if (row >= path.length + MAX_ROWS) {
      break;
    }
    const visible = node.children.filter((child) => widthOf(profile, child) / whole >= narrowest);
    let start = left;
    for (const child of visible.sort((a, b) => (a.func.name < b.func.name ? -1 : 1))) {
      const width = widthOf(profile, child) / whole;
      boxes.push({ node: child, row: row + 1, left: start, width });
      start += width;
    }
  }
  return boxes;
}

function drawFlames(profile, view) {
  const path = zoomPath(profile, view.zoom);
  flameBoxes = layOutBoxes(profile, path, NARROWEST_BOX_PIXELS / Math.max(byId("flame").clientWidth, 300));
  const buttons = flameBoxes.map(({ node, row, left, width }) => {
    const style = {
      top: `${(ROW_HEIGHT_EM * row).toFixed(1)}em`,
      left: `${100 * left}%`,
      width: `${100 * width}%`,
      background: boxColour(profile, node.func),
    };
    const properties = {
      style,
      key: `${row} ${node.parent?.func.name} ${node.func.name}`,
      title: boxTitle(profile, node),
      className: row < path.length - 1 ? "above" : "",
      tabIndex: node === path.at(-1) ? 0 : -1,
    };
    return element("button", properties, node.func.name);
  });
  const height = `${(ROW_HEIGHT_EM * (flameBoxes.at(-1).row + 1)).toFixed(1)}em`;
  const colours = profile.comparison ? "Red grew and blue shrank, by their own weight. Grey is within sampling noise. " : "";
  const area = element("div", { className: "flames", role: "group", ariaLabel: "Flame graph", style: { height } }, buttons);
  fill("flame", area, paragraph(faint(`${colours}Click or Enter zooms, the arrows move, and Escape zooms out.`)));
}

function boxIndexOf(event) {
  const isBox = event.target.matches(".flames button");
  return isBox ? [...event.target.parentElement.children].indexOf(event.target) : -1;
}

function zoomToBox(event) {
  const node = flameBoxes[boxIndexOf(event)]?.node;
  if (node) {
    const { name, module } = node.func;
    navigate(node.parent ? { zoom: zoomOf(node), function: name, module } : without(FUNCTION_KEYS));
  }
}

function moveAmongBoxes(event) {
  const index = boxIndexOf(event);
  const box = flameBoxes[index];
  if (!box) {
    return;
  }
  if (event.key === "Escape") {
    navigate(without("zoom"));
  }
  const inRow = (other) => (flameBoxes[other]?.row === box.row ? other : -1);
  const next = {
    ArrowLeft: () => inRow(index - 1),
    ArrowRight: () => inRow(index + 1),
    ArrowUp: () => flameBoxes.findIndex((other) => other.node === box.node.parent),
    ArrowDown: () => flameBoxes.findIndex((other) => other.node.parent === box.node),
  }[event.key];
  if (next) {
    event.preventDefault();
    event.target.parentElement.children[next()]?.focus();
  }
}
