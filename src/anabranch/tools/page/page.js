// Draws the boxes that `picture.py` describes. Each open box lays out its own children, so the cost of a
// redraw depends on what is unfolded and not on the size of the graph. All text goes in as text, never as markup.
"use strict";
const data = JSON.parse(document.getElementById("data").textContent);
const $ = (id) => document.getElementById(id);
const CHAR = 7.3, HEAD = 24, PAD = 10, LINE = 18, FIRST_VIEW = 60;
const boxes = [];
let zoom = 1, lit = new Set();

function register(box, parent) {
  box.parent = parent;
  boxes.push(box);
  for (const child of box.children || []) register(child, box);
}

function make(tag, attributes, parent, text) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  if (text !== undefined) element.textContent = text;
  parent.append(element);
  return element;
}

function caption(box) {
  return (box.children ? (box.open ? "\u25be " : "\u25b8 ") : "") + box.label;
}

function layOut(box) {
  if (box.size) return box.size;
  const width = Math.max(caption(box).length, box.open ? 0 : box.note.length * 0.92) * CHAR + 16;
  if (!box.open) return (box.size = { width, height: box.note ? 36 : 22 });
  const graph = new dagre.graphlib.Graph();
  graph.setGraph({ nodesep: 12, ranksep: 20, edgesep: 8, ranker: box.children.length > 150 ? "tight-tree" : undefined });
  box.children.forEach((child, at) => graph.setNode(String(at), { ...layOut(child) }));
  for (const [from, to, why] of box.edges) graph.setEdge(String(from), String(to), { why });
  if (box.children.length) dagre.layout(graph);
  const inner = box.children.length ? graph.graph() : { width: 0, height: 0 };
  box.graph = graph;
  return (box.size = { width: Math.max(width, inner.width + 2 * PAD), height: inner.height + HEAD + PAD });
}

function curve(points) {
  const [first, ...rest] = points, last = rest.pop();
  const bends = rest.map((p, at) => {
    const next = rest[at + 1], end = next ? { x: (p.x + next.x) / 2, y: (p.y + next.y) / 2 } : last;
    return `Q${p.x},${p.y} ${end.x},${end.y}`;
  });
  return `M${first.x},${first.y}${bends.join("")}L${last.x},${last.y}`;
}

function draw(box, parent, x, y) {
  const { width, height } = box.size;
  const group = make("g", { class: `box ${box.kind}${box.open ? " open" : ""}`, transform: `translate(${x},${y})` }, parent);
  box.element = group;
  make("rect", { width, height, rx: box.kind === "port" ? 11 : 5 }, group).onclick = () => pick(box);
  make("text", { x: 8, y: 15 }, group, caption(box));
  if (!box.open && box.note) make("text", { x: 8, y: 29, class: "note" }, group, box.note);
  if (box.children) {
    make("rect", { width: 22, height: HEAD, class: "toggle" }, group).onclick = () => toggle(box);
    group.firstChild.ondblclick = () => toggle(box);
  }
  if (!box.open || !box.children.length) return;
  const inside = make("g", { transform: `translate(${(width - box.graph.graph().width) / 2},${HEAD})` }, group);
  for (const key of box.graph.edges()) {
    const { points, why } = box.graph.edge(key);
    make("title", {}, make("path", { d: curve(points), class: why === "data" ? "edge" : "edge order" }, inside), why);
  }
  box.children.forEach((child, at) => {
    const place = box.graph.node(String(at));
    draw(child, inside, place.x - place.width / 2, place.y - place.height / 2);
  });
}

function redraw() {
  for (const box of boxes) box.element = null;
  $("canvas").replaceChildren();
  const { width, height } = layOut(data.root);
  const svg = make("svg", { viewBox: `-4 -4 ${width + 8} ${height + 8}` }, $("canvas"));
  const arrow = { id: "arrow", viewBox: "0 0 8 8", refX: 8, refY: 4, markerWidth: 6, markerHeight: 6, orient: "auto" };
  make("path", { d: "M0,0L8,4L0,8z" }, make("marker", arrow, svg));
  draw(data.root, svg, 0, 0);
  setZoom(zoom);
  paint();
}

function setZoom(factor) {
  const canvas = $("canvas"), svg = canvas.firstChild, old = zoom;
  const x = canvas.scrollLeft + canvas.clientWidth / 2, y = canvas.scrollTop + canvas.clientHeight / 2;
  zoom = Math.min(3, Math.max(0.05, factor));
  svg.setAttribute("width", (data.root.size.width + 8) * zoom);
  svg.setAttribute("height", (data.root.size.height + 8) * zoom);
  canvas.scrollTo((x * zoom) / old - canvas.clientWidth / 2, (y * zoom) / old - canvas.clientHeight / 2);
}

function fitting() {
  const { width, height } = data.root.size;
  return Math.min(1, ($("canvas").clientWidth - 20) / (width + 8), ($("canvas").clientHeight - 4) / (height + 8));
}

function setOpen(box, open) {
  if (!box.children || !!box.open === open) return;
  box.open = open;
  for (let outer = box; outer; outer = outer.parent) outer.size = null;
}

function toggle(box) {
  const before = box.element.getBoundingClientRect(), { scrollLeft, scrollTop } = $("canvas");
  setOpen(box, !box.open);
  redraw();
  $("canvas").scrollTo(scrollLeft, scrollTop);
  const after = box.element.getBoundingClientRect();
  $("canvas").scrollBy(after.left - before.left, after.top - before.top);
}

function shown(box) {
  while (!box.element) box = box.parent;
  return box;
}

function paint() {
  const marked = new Set([...lit].map(shown));
  for (const box of boxes) box.element?.classList.toggle("lit", marked.has(box));
}

function reveal(box) {
  for (let outer = box.parent; outer; outer = outer.parent) setOpen(outer, true);
  redraw();
  const at = box.element.getBoundingClientRect(), view = $("canvas").getBoundingClientRect();
  $("canvas").scrollBy(at.left + at.width / 2 - view.left - view.width / 2, at.top - view.top - view.height / 3);
}

// A text pane. It makes elements only for the lines in view, as generated code can be very long.
class Listing {
  constructor(pane, menu, texts) {
    Object.assign(this, { pane, menu, texts, place: null });
    for (const text of texts) menu.add(new Option(text.name));
    menu.onchange = () => { pane.scrollTop = 0; this.render(); };
    pane.onscroll = () => this.render();
    this.rows = Object.assign(document.createElement("div"), { className: "rows" });
    pane.append(this.rows);
    new ResizeObserver(() => this.render()).observe(pane);
  }

  render() {
    const lines = this.texts[this.menu.selectedIndex].lines, first = Math.floor(this.pane.scrollTop / LINE);
    this.rows.style.height = `${lines.length * LINE}px`;
    this.rows.replaceChildren(...lines.slice(first, first + this.pane.clientHeight / LINE + 2).map(([number, text, places], at) => {
      const row = Object.assign(document.createElement("div"), { textContent: text });
      row.className = `line${places.length ? " linked" : ""}${places.includes(this.place) ? " lit" : ""}`;
      row.dataset.number = number;
      row.style.top = `${(first + at) * LINE}px`;
      if (places.length) row.onclick = () => pickPlace(places[0], this);
      return row;
    }));
  }

  show(place, scroll) {
    this.place = place;
    const position = (text) => text.lines.findIndex((line) => line[2].includes(place));
    const text = place && [this.texts[this.menu.selectedIndex], ...this.texts].find((t) => position(t) >= 0);
    if (text && scroll) {
      this.menu.selectedIndex = this.texts.indexOf(text);
      this.render();
      this.pane.scrollTop = position(text) * LINE - this.pane.clientHeight / 3;
    }
    this.render();
  }
}

const listings = [new Listing($("source-lines"), $("files"), data.sources), new Listing($("code-lines"), $("texts"), data.generated)];

function pick(box) {
  lit = new Set([box]);
  $("detail").textContent = box.detail;
  for (const listing of listings) listing.show(box.place, true);
  paint();
}

function pickPlace(place, from) {
  lit = new Set(boxes.filter((box) => box.place === place));
  $("detail").textContent = [...lit].slice(0, 50).map((box) => box.detail).join("\n");
  for (const listing of listings) listing.show(place, listing !== from);
  if (lit.size) reveal([...lit][0]);
}

function closedInView() {
  return boxes.filter((box) => box.children && !box.open && box.element);
}

$("fold").onclick = () => { boxes.slice(1).forEach((box) => setOpen(box, false)); redraw(); };
$("unfold").onclick = () => { closedInView().forEach((box) => setOpen(box, true)); redraw(); };
$("smaller").onclick = () => setZoom(zoom / 1.25);
$("larger").onclick = () => setZoom(zoom * 1.25);
$("fit").onclick = () => setZoom(fitting());
$("find").onkeydown = (event) => {
  if (event.key !== "Enter" || !event.target.value) return;
  const found = boxes.filter((box) => box.label.includes(event.target.value));
  const at = (found.indexOf([...lit][0]) + 1) % found.length;
  if (found.length) { pick(found[at]); reveal(found[at]); }
  $("detail").prepend(found.length ? `${at + 1} of ${found.length}: ` : "");
  if (!found.length) $("detail").textContent = "Nothing found.";
};
$("canvas").onpointermove = (event) => { if (event.buttons === 1) $("canvas").scrollBy(-event.movementX, -event.movementY); };
$("canvas").addEventListener("wheel", (event) => {
  if (event.ctrlKey) { event.preventDefault(); setZoom(zoom * Math.exp(-event.deltaY / 400)); }
}, { passive: false });

// Unfold from the outside in, while the picture stays small enough to read.
register(data.root, null);
let count = 0;
for (const queue = [data.root]; queue.length; ) {
  const box = queue.shift();
  if (!box.children || (count && count + box.children.length > FIRST_VIEW)) continue;
  count += box.children.length;
  box.open = true;
  queue.push(...box.children);
}
redraw();
setZoom(Math.max(0.75, fitting()));
$("canvas").scrollTo(($("canvas").scrollWidth - $("canvas").clientWidth) / 2, 0);
// A link that ends in #model.py:12 opens at that line.
const wanted = decodeURIComponent(location.hash.slice(1));
if (wanted) pickPlace(wanted, null);
