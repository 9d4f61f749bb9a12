// Makes elements and puts them on the page. Names come from containers, so they are only ever added as text nodes.

function byId(id) {
  return document.getElementById(id);
}

// A child is an element, a string, or an array of them. `key` names an element across redraws.
function element(tag, { style, key, ...properties }, ...children) {
  const made = document.createElement(tag);
  Object.assign(made, properties);
  Object.assign(made.style, style);
  if (key != null) {
    made.dataset.key = key;
  }
  appendAll(made, children);
  return made;
}

function appendAll(parent, children) {
  for (const child of children.flat(Infinity)) {
    if (child != null && child !== false) {
      parent.append(child);
    }
  }
}

// Replaces a part of the page if it has changed. The focus stays with the element of the same key.
function fill(id, ...children) {
  const part = byId(id);
  const fresh = part.cloneNode();
  appendAll(fresh, children);
  if (fresh.isEqualNode(part)) {
    return;
  }
  const focused = part.contains(document.activeElement) ? document.activeElement.dataset.key : undefined;
  const { scrollLeft } = part;
  part.replaceChildren(...fresh.childNodes);
  part.scrollLeft = scrollLeft;
  if (focused != null) {
    const keyed = [...part.querySelectorAll("[data-key]")];
    keyed.find((one) => one.dataset.key === focused)?.focus({ preventScroll: true });
  }
}

// Redraws, and keeps the part that is being read where it is on the screen.
function keepingPlace(redraw) {
  const parts = [...document.querySelectorAll("main > *")];
  const read = parts.find((part) => part.getBoundingClientRect().bottom > 0);
  const top = read?.getBoundingClientRect().top;
  redraw();
  if (read && scrollY > 0) {
    scrollBy(0, read.getBoundingClientRect().top - top);
  }
}

function table(headings, rows) {
  const row = (tag, cells) => element("tr", {}, cells.map((cell) => element(tag, {}, cell)));
  return element("table", {}, row("th", headings), rows.map((cells) => row("td", cells)));
}

// A link to this view with some changes.
function viewLink(text, changes, isCurrent = false) {
  const key = JSON.stringify(changes);
  return element("a", { href: addressOf(changes), key, ariaCurrent: isCurrent ? "true" : null }, text);
}

function shareMeter(share) {
  return element("span", { className: "figure" }, element("meter", { value: share || 0 }), formatPercent(share || 0));
}

// A figure is never broken across lines.
function figure(text) {
  return element("span", { className: "figure" }, text);
}

// A name may be broken anywhere.
function longName(...children) {
  return element("span", { className: "name" }, children);
}

function faint(...children) {
  return element("span", { className: "faint" }, children);
}

function code(text) {
  return element("code", {}, text);
}

function paragraph(...children) {
  return element("p", {}, children);
}

function banner(kind, ...children) {
  return element("p", { className: `banner ${kind}` }, children);
}

function heading(title, note) {
  return element("h3", {}, `${title} `, faint(note));
}

function linkRow(...links) {
  return element("p", { className: "links" }, links);
}
