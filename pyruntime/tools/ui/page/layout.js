// Lays a directed graph out in layers, from the top down, by Sugiyama's method: break cycles, rank
// the nodes, reduce crossings, assign coordinates. It runs in the browser, which alone knows the
// size of each node and label.
//
// We do not use dagre, because the page must work offline and install from PyPI alone. The dagre
// there (XStatic-Dagre, last released in 2020) is 0.6.4, bundles lodash 2.4, and installs a .pth
// file that would run at every worker's start. It also drew graphs of 20 nodes about 40% wider.
//
// Nodes take the even layers. An edge has a box of its own in every layer that it crosses, and one
// of those holds its label, so no edge or label lies over a node.

const GAP = 18; // between the boxes of a layer
const MIN_BEND = 14; // between layers; more where edges must go far sideways
const MAX_BEND = 70;
const SLACK = 1.15; // the graph is at most this much wider than its widest layer
const SWEEPS = 12;

/**
 * Takes nodes as {width, height}, and edges as {source, target, width, height} of their labels.
 * Returns the whole size, a {x, y} for each node's corner, and an edge's `path` and `label` corner.
 */
export function layOut(nodes, edges) {
  const backward = backwardEdges(nodes, edges);
  const ends = edges.map((e) => (backward.has(e) ? [e.target, e.source] : [e.source, e.target]));
  const ranks = rank(nodes, ends);

  const layers = [];
  const addBox = (layer, { width = 0, height = 0 }, isNode = false) => {
    const box = { width, height, isNode, layer, above: [], below: [] };
    (layers[layer] ??= []).push(box);
    return box;
  };
  const boxes = nodes.map((node, index) => addBox(2 * ranks[index], node, true));
  const chains = edges.map((edge, index) => {
    const [top, bottom] = ends[index].map((node) => boxes[node]);
    const chain = [top, addBox(top.layer + 1, edge)];
    for (let layer = top.layer + 2; layer < bottom.layer; layer++) chain.push(addBox(layer, {}));
    chain.push(bottom);
    return chain.slice(1).map((box, i) => link(chain[i], box));
  });

  const filled = layers.filter(Boolean);
  reduceCrossings(filled);
  const width = assignX(filled);
  boxes.forEach(spreadPorts);
  const height = assignY(filled);
  const corner = (box) => ({ x: box.x - box.width / 2, y: box.y - box.height / 2 });
  return {
    width,
    height,
    nodes: boxes.map(corner),
    edges: chains.map((chain, index) => ({
      path: pathOf(chain, backward.has(edges[index])),
      label: corner(chain[0].to),
    })),
  };
}

function link(from, to) {
  const [upper, lower] = from.layer < to.layer ? [from, to] : [to, from]; // a loop goes back up
  const one = { from, to, upper, lower, upperPort: 0, lowerPort: 0 };
  upper.below.push(one);
  lower.above.push(one);
  return one;
}

/** Those that close a cycle, in a search from the nodes that nothing leads to. */
function backwardEdges(nodes, edges) {
  const outgoing = nodes.map(() => []);
  for (const edge of edges) outgoing[edge.source].push(edge);
  const targets = new Set(edges.map((edge) => edge.target));
  const [backward, seen, open] = [new Set(), new Set(), new Set()];
  const visit = (node) => {
    if (seen.has(node)) return;
    seen.add(node);
    open.add(node);
    for (const edge of outgoing[node]) {
      if (open.has(edge.target)) backward.add(edge);
      else visit(edge.target);
    }
    open.delete(node);
  };
  [...[...nodes.keys()].filter((node) => !targets.has(node)), ...nodes.keys()].forEach(visit);
  return backward;
}

/** Each node is just below the lowest that it comes after. */
function rank(nodes, ends) {
  const before = nodes.map(() => []);
  for (const [top, bottom] of ends) if (top !== bottom) before[bottom].push(top);
  const ranks = [];
  const rankOf = (node) => (ranks[node] ??= 1 + Math.max(-1, ...before[node].map(rankOf)));
  return [...nodes.keys()].map(rankOf);
}

const mean = (values) => values.reduce((sum, value) => sum + value, 0) / values.length;
const uppers = (box) => box.above.map((one) => one.upper);
const lowers = (box) => box.below.map((one) => one.lower);

/** Sorts each layer by where its neighbours are, and keeps the order with the fewest crossings. */
function reduceCrossings(layers) {
  const number = (layer) => layer.forEach((box, order) => (box.order = order));
  layers.forEach(number);
  let best = { crossings: Infinity };
  for (let sweep = 0; sweep < SWEEPS && best.crossings > 0; sweep++) {
    const [order, neighbours] = sweep % 2 ? [[...layers].reverse(), lowers] : [layers, uppers];
    for (const layer of order) {
      const movable = layer.filter((box) => neighbours(box).length);
      for (const box of movable) box.barycentre = mean(neighbours(box).map((one) => one.order));
      const slots = movable.map((box) => box.order);
      movable.sort((a, b) => a.barycentre - b.barycentre).forEach((box, i) => (layer[slots[i]] = box));
      number(layer);
    }
    const crossings = layers.reduce((sum, layer) => sum + crossingsBelow(layer), 0);
    if (crossings < best.crossings) best = { crossings, layers: layers.map((one) => [...one]) };
  }
  best.layers.forEach((layer, index) => (layers[index] = layer));
}

function crossingsBelow(layer) {
  const links = layer.flatMap((box) => box.below);
  let count = 0;
  for (const a of links) {
    for (const b of links) count += a.upper.order < b.upper.order && a.lower.order > b.lower.order;
  }
  return count;
}

/** Draws each box towards its neighbours, again and again. Returns the width. */
function assignX(layers) {
  const needed = (layer) => layer.reduce((sum, box) => sum + box.width + GAP, 0);
  const maxWidth = SLACK * Math.max(...layers.map(needed));
  for (const layer of layers) pack(layer, maxWidth, () => maxWidth / 2);
  const both = (box) => [...uppers(box), ...lowers(box)];
  const passes = [...Array(SWEEPS).fill([lowers, uppers]).flat(), ...Array(SWEEPS).fill(both)];
  for (const neighbours of [...passes, uppers]) {
    for (const layer of neighbours === lowers ? [...layers].reverse() : layers) {
      pack(layer, maxWidth, (box) => middle(neighbours(box).map((one) => one.x)) ?? box.x);
    }
  }
  const all = layers.flat();
  const left = all.reduce((least, box) => Math.min(least, box.x - box.width / 2), Infinity);
  for (const box of all) box.x += GAP / 2 - left;
  return all.reduce((most, box) => Math.max(most, box.x + box.width / 2), 0) + GAP / 2;
}

function middle(values) {
  const sorted = values.sort((a, b) => a - b);
  const half = (sorted.length - 1) / 2;
  return sorted.length ? (sorted[Math.floor(half)] + sorted[Math.ceil(half)]) / 2 : undefined;
}

/** Puts boxes as near their ideal x as their order allows: those that collide move as one. */
function pack(layer, maxWidth, idealX) {
  const blocks = [];
  let edge = 0;
  for (const box of layer) {
    box.offset = edge + box.width / 2;
    edge += box.width + GAP;
    const block = { boxes: [box], sum: idealX(box) - box.offset };
    while (blocks.length && shiftOf(blocks.at(-1)) > shiftOf(block)) {
      const earlier = blocks.pop();
      block.boxes.push(...earlier.boxes);
      block.sum += earlier.sum;
    }
    blocks.push(block);
  }
  for (const block of blocks) {
    const shift = Math.max(0, Math.min(shiftOf(block), maxWidth - edge));
    for (const box of block.boxes) box.x = shift + box.offset;
  }
}

const shiftOf = (block) => block.sum / block.boxes.length;

/** A node's edges meet it side by side, in the order of where they go. */
function spreadPorts(box) {
  const spread = (links, far, port) => {
    const pitch = Math.min(2 * GAP, (0.7 * box.width) / links.length);
    links.sort((a, b) => a[far].x - b[far].x);
    links.forEach((one, index) => (one[port] = pitch * (index - (links.length - 1) / 2)));
  };
  spread(box.above, "upper", "lowerPort");
  spread(box.below, "lower", "upperPort");
}

/** Returns the height. */
function assignY(layers) {
  let top = GAP / 2;
  for (const layer of layers) {
    const sideways = layer.flatMap((box) => box.above.map((one) => Math.abs(one.upper.x - box.x)));
    if (sideways.length) top += Math.min(MAX_BEND, MIN_BEND + Math.max(...sideways) / 7);
    const height = Math.max(...layer.map((box) => box.height));
    for (const box of layer) Object.assign(box, { top, y: top + height / 2, bottom: top + height });
    top += height;
  }
  return top + GAP / 2;
}

/** It runs straight through each layer, and bends only between layers. */
function pathOf(chain, isBackward) {
  const curves = chain.map(({ from, upper, lower, upperPort, lowerPort }) => {
    const [x0, x1] = [upper.x + upperPort, lower.x + lowerPort];
    const start = upper.y + (upper.isNode ? upper.height / 2 : 0);
    const end = lower.y - (lower.isNode ? lower.height / 2 : 0);
    const arrow = lower.isNode ? 5 : 0; // the end is straight, under the arrow's head
    const bend = (upper.bottom + lower.top - arrow) / 2;
    const ys = [start, upper.bottom, bend, bend, lower.top - arrow, end];
    const points = ys.map((y, index) => `${index < 3 ? x0 : x1},${y}`);
    return (from === upper) === isBackward ? points.reverse() : points;
  });
  if (isBackward) curves.reverse();
  const text = ([a, b, c, d, e, f], index) => `${index ? "L" : "M"}${a} L${b} C${c} ${d} ${e} L${f}`;
  return curves.map(text).join(" ");
}
