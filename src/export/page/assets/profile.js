// A profile as a call tree, read from `format=stacks`. In a comparison, each node also has its weight in the base.

// A node with more children than this finds them by a map.
const FEW_CHILDREN = 8;

function newNode(parent, func, isRecursive) {
  return { parent, func, isRecursive, children: [], byFunction: null, weight: 0, base: 0 };
}

function findChild(node, func) {
  if (node.children.length <= FEW_CHILDREN) {
    return node.children.find((child) => child.func === func);
  }
  node.byFunction ??= new Map(node.children.map((child) => [child.func, child]));
  return node.byFunction.get(func);
}

// `weight` names this side's field in a node, and `own` its field in a function.
function addStacks(profile, numbers, { weight: nodeField, own: ownField }) {
  const path = [profile.root];
  let at = 0;
  while (at < numbers.length) {
    const [weight, samples, own, shared, added] = numbers.slice(at, at + 5);
    at += 5;
    while (path.length > shared + 1) {
      path.pop().func.timesOnStack -= 1;
    }
    for (const end = at + added; at < end; at += 1) {
      const func = profile.functions[numbers[at]];
      const parent = path.at(-1);
      let node = findChild(parent, func);
      if (!node) {
        node = newNode(parent, func, func.timesOnStack > 0);
        parent.children.push(node);
        parent.byFunction?.set(func, node);
        profile.nodes.push(node);
      }
      func.timesOnStack += 1;
      path.push(node);
    }
    path.at(-1)[nodeField] += weight;
    profile.functions[own][ownField] += weight;
    if (nodeField === "weight") {
      profile.functions[own].samples += samples;
      profile.samples += samples;
    }
  }
  for (const node of path) {
    node.func.timesOnStack = 0;
  }
}

function newFunction(name, module) {
  return { name, module, own: 0, total: 0, samples: 0, baseOwn: 0, baseTotal: 0, timesOnStack: 0, isMatch: false };
}

function readProfile({ session, functions, details, shown, comparison, contention }) {
  const profile = {
    session,
    shown,
    comparison,
    contention,
    functions: functions.map(([name, module]) => newFunction(name, module)),
    root: newNode(null, newFunction("all", ""), false),
    // All but the root, each after its parent.
    nodes: [],
    samples: 0,
  };
  addStacks(profile, shown.stacks, { weight: "weight", own: "own" });
  addStacks(profile, comparison?.base.stacks ?? [], { weight: "base", own: "baseOwn" });
  for (let index = profile.nodes.length - 1; index >= 0; index -= 1) {
    const node = profile.nodes[index];
    node.parent.weight += node.weight;
    node.parent.base += node.base;
    if (!node.isRecursive) {
      node.func.total += node.weight;
      node.func.baseTotal += node.base;
    }
  }
  for (const detail of details) {
    profile.functions[detail.index].detail = detail;
  }
  for (const [index, verdict] of comparison?.changes ?? []) {
    profile.functions[index].verdict = verdict;
  }
  return profile;
}

// Marks the functions whose name has the text, and returns the weight of the stacks that hold one.
function markMatches(profile, text) {
  const wanted = text.trim().toLowerCase();
  for (const func of profile.functions) {
    func.isMatch = wanted !== "" && func.name.toLowerCase().includes(wanted);
  }
  let matched = 0;
  const unvisited = wanted === "" ? [] : [profile.root];
  while (unvisited.length > 0) {
    for (const child of unvisited.pop().children) {
      if (child.func.isMatch) {
        matched += child.weight;
      } else {
        unvisited.push(child);
      }
    }
  }
  return matched;
}

// Whether the same caller calls the same function further up this stack, where its weight is counted.
function isRepeatedCall(node) {
  for (let above = node.isRecursive ? node.parent : null; above?.parent; above = above.parent) {
    if (above.func === node.func && above.parent.func === node.parent.func) {
      return true;
    }
  }
  return false;
}

// The callers and the callees of a function, each with its weight, the heaviest first.
function neighboursOf(profile, func) {
  const callers = new Map();
  const callees = new Map();
  const add = (weights, other, node) => weights.set(other, (weights.get(other) ?? 0) + node.weight);
  for (const node of profile.nodes) {
    const isCalled = node.func === func && node.parent !== profile.root;
    const isCallee = node.parent.func === func;
    if (node.weight === 0 || !(isCalled || isCallee) || isRepeatedCall(node)) {
      continue;
    }
    if (isCalled) {
      add(callers, node.parent.func, node);
    }
    if (isCallee) {
      add(callees, node.func, node);
    }
  }
  const sorted = (weights) => [...weights].sort(([, a], [, b]) => b - a);
  return { callers: sorted(callers), callees: sorted(callees) };
}

// A weight of either side of a comparison, as the two are compared.
function formatCompared(profile, normalized) {
  const isShare = profile.comparison.normalized_by === "share";
  return isShare ? formatPercent(normalized) : formatWeight(normalized, profile.shown.unit);
}
