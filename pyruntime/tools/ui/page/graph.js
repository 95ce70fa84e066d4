// Draws the chosen graph. It is laid out when its structure changes, and its figures are patched.

import { byId, html, patch, svg } from "./dom.js";
import * as show from "./formatting.js";
import { layOut } from "./layout.js";

const MAX_TENSORS = 4; // on an edge's label; its tooltip has them all
const MIN_SCALE = 0.5;
const WIDE = 700; // a wider graph has no panels beside it

const [panel, viewport, frame, canvas, fit] = ["graph", "viewport", "frame", "canvas", "fit"].map(byId);
let drawn = { key: "" };

export function showGraph(chosen, rows) {
  panel.hidden = !chosen?.diagram;
  if (panel.hidden) return;
  const contents = chosen.diagram.nodes.map((node, index) =>
    index in chosen.steps ? card(node, index, chosen, rows) : pill(node),
  );
  const key = JSON.stringify(chosen.diagram);
  if (key === drawn.key) drawn.nodes.forEach((node, index) => patch(node, contents[index]));
  else draw(key, chosen.diagram.edges, contents);
}

function draw(key, edges, contents) {
  const nodes = contents.map((content) => html("div.node", content));
  const labels = edges.map(label);
  canvas.replaceChildren(...nodes, ...labels.filter(Boolean));
  const sizeOf = (element) => element && { width: element.offsetWidth, height: element.offsetHeight };
  const layout = layOut(
    nodes.map(sizeOf),
    edges.map(({ source, target }, index) => ({ source, target, ...sizeOf(labels[index]) })),
  );

  const place = (element, { x, y }) => Object.assign(element.style, { left: `${x}px`, top: `${y}px` });
  nodes.forEach((node, index) => place(node, layout.nodes[index]));
  labels.forEach((one, index) => one && place(one, layout.edges[index].label));
  const paths = edges.map((edge, index) =>
    svg("path", { d: layout.edges[index].path, class: edge.is_trigger ? "edge trigger" : "edge" }),
  );
  const { width, height } = layout;
  canvas.prepend(svg("svg", { width, height, "aria-hidden": "true" }, arrowhead(), paths));

  // The tab order is the reading order.
  const at = layout.nodes;
  const order = [...nodes.keys()].sort((a, b) => at[a].y - at[b].y || at[a].x - at[b].x);
  canvas.append(...order.map((index) => nodes[index]));
  nodes.forEach((node, index) => {
    const own = edges.flatMap((edge, i) =>
      edge.source === index || edge.target === index ? [paths[i], labels[i]] : [],
    );
    for (const event of ["pointerenter", "pointerleave", "focusin", "focusout"]) {
      const isLit = event === "pointerenter" || event === "focusin";
      node.addEventListener(event, () => own.forEach((one) => one?.classList.toggle("lit", isLit)));
    }
  });
  panel.classList.toggle("wide", width > WIDE);
  drawn = { key, nodes, width, height };
  scale();
  const input = (at[0].x + nodes[0].offsetWidth / 2) / width;
  viewport.scrollTo(input * viewport.scrollWidth - viewport.clientWidth / 2, 0);
}

function arrowhead() {
  const size = { markerWidth: 8, markerHeight: 8, markerUnits: "userSpaceOnUse" };
  const marker = { id: "arrow", refX: 7, refY: 4, orient: "auto", ...size };
  return svg("marker", marker, svg("path", { d: "M0,0.5 L8,4 L0,7.5 Z" }));
}

function scale() {
  if (!drawn.key || panel.hidden) return;
  const fitScale = Math.max(MIN_SCALE, viewport.clientWidth / drawn.width);
  const factor = fit.ariaPressed === "true" ? Math.min(1, fitScale) : 1;
  fit.hidden = fitScale >= 1;
  canvas.style.transform = `scale(${factor})`;
  frame.style.width = `${Math.floor(drawn.width * factor)}px`;
  frame.style.height = `${Math.ceil(drawn.height * factor)}px`;
}

new ResizeObserver(() => requestAnimationFrame(scale)).observe(viewport);
fit.addEventListener("click", () => {
  fit.ariaPressed = String(fit.ariaPressed !== "true");
  scale();
});

function label({ label: words, tensors = [] }) {
  if (!words && !tensors.length) return null;
  const lines = tensors.map(show.tensor);
  const shown = lines.length > MAX_TENSORS ? MAX_TENSORS - 1 : lines.length;
  const rest = lines.slice(shown).map((line) => line.title);
  return html(
    "div.label",
    words && html("div.words", { title: words }, words),
    lines.slice(0, shown),
    rest.length && html("div.form", { title: rest.join("\n") }, `and ${rest.length} more`),
  );
}

function pill({ kind, label: name, model, note }) {
  const isEnd = kind === "input" || kind === "output";
  return html(
    model ? "a.pill" : "div.pill",
    { class: isEnd && "end", title: name, href: model && show.linkTo({ name: model }) },
    html("b", kind === "feed" ? "pipeline" : kind),
    !isEnd && html("span", name),
    note && html("span", note),
  );
}

function card(node, index, chosen, rows) {
  const { traffic, row: rowIndex } = chosen.steps[index];
  const row = rows[rowIndex];
  const isBottleneck = chosen.bottleneck?.node === index;
  const isDown = node.kind === "model" && !(row && show.isReady(row));
  const about = [
    node.kind === "remote" ? (node.url ?? "through Kafka") : node.model !== node.label && node.model,
    node.version >= 0 && `version ${node.version}`,
    node.note,
    node.group && node.group !== "root" && `in ${node.group}`,
    row?.platform,
  ].filter(Boolean).join(" · ");
  return html(
    row ? "a.card" : "div.card",
    {
      class: isDown ? "down" : isBottleneck && "bottleneck",
      href: row && show.linkTo(row),
      tabindex: !row && "0",
    },
    html(
      "div.title",
      html("b", { title: node.label }, node.label),
      isBottleneck && html("span.badge.warn", "bottleneck"),
      isDown && html("span.badge.bad", row ? show.stateOf(row) : "not loaded"),
      row && show.isDegraded(row) && html("span.badge.warn", { title: row.warnings.join("\n") }, "degraded"),
      row?.is_graph && html("span.badge", "graph ›"),
      node.kind === "remote" && html("span.badge", "remote"),
    ),
    html("div.about", { title: about }, about),
    isDown ? html("div.reason", row?.reason) : measures(traffic, row),
  );
}

function measures(traffic, row) {
  const work = row?.work;
  const errors = show.counted(traffic?.errors ?? 0, "error");
  const own = traffic?.rate > 0 ? work : {}; // or it is all the work of the model's other callers
  return [
    show.figures(
      ["rate", show.rate(traffic?.rate)],
      ["p50", show.duration(traffic?.p50_ms)],
      ["p99", show.duration(traffic?.p99_ms)],
      work && ["batch", show.number(own.batch)],
    ),
    work && show.queueVersusCompute(own),
    html(
      "div.ends",
      html("span", { class: show.errorTone(traffic), title: traffic?.last_error }, errors),
      work && [
        html("span", { class: show.restartTone(row) }, show.counted(row.restarts, "restart")),
        html("span", { class: show.busyTone(work) }, `${show.percent(work.busy)} busy`),
      ],
    ),
  ];
}
