// The parts of the page around the graph. Each makes elements from the server's state.

import { html } from "./dom.js";
import * as show from "./formatting.js";

const PLATFORMS = { kserve_inference_graph: "InferenceGraph", seldon_pipeline: "Pipeline" };
const MAX_INDENTS = 6; // of a call in the waterfall

export function pool({ name, limit, resident, leased }) {
  const width = (size) => `width: ${Math.min(100, (100 * size) / (limit || 1))}%`;
  return html(
    "div.pool",
    html("b", name),
    html(
      "div.lane",
      html("i.other", { style: width(resident) }),
      html("i.compute", { style: width(leased) }),
    ),
    `${show.bytes(leased)} in use · ${show.bytes(resident)} held of ${show.bytes(limit)}`,
  );
}

export function list(rows, current) {
  const entry = (row) =>
    html(
      "a",
      { href: show.linkTo(row), title: row.name, "aria-current": row === current && "page" },
      show.dot(row),
      html("span.name", show.titleOf(row)),
      row.traffic?.rate > 0 &&
        html("span.quiet", { class: show.errorTone(row.traffic) }, show.rate(row.traffic.rate)),
    );
  const [graphs, models] = [true, false].map((kind) => rows.filter((row) => row.is_graph === kind));
  const group = (title, members) =>
    html("div", members.length && html("h2", title), members.map(entry));
  return [
    html("a", { href: "#all", "aria-current": !current && "page" }, "Everything"),
    group("Graphs", graphs),
    group("Models", models),
  ];
}

export function overview(rows, missing) {
  const unready = rows.filter((row) => !show.isReady(row)).length;
  const degraded = rows.filter(show.isDegraded).length;
  return [
    html(
      "div.heading",
      html("h1", "Everything"),
      html("span.badge", show.counted(rows.length, "model")),
      unready && html("span.badge.bad", `${unready} not ready`),
      degraded && html("span.badge.warn", `${degraded} degraded`),
    ),
    missing && html("p.problem", `This server has no model named “${missing}” now.`),
  ];
}

export function summary(row) {
  const { traffic, work } = row;
  return [
    html(
      "div.heading",
      html("h1", row.name),
      html("span.badge", { class: show.toneOf(row) }, show.stateOf(row)),
      row.platform && html("span.badge", PLATFORMS[row.platform] ?? row.platform),
      row.version && html("span.badge", `version ${row.version}`),
    ),
    row.reason && html("p.problem", row.reason),
    row.warnings.map((text) => html("p.problem.caution", text)),
    traffic &&
      show.figures(
        ["rate", show.rate(traffic.rate)],
        ["p50", show.duration(traffic.p50_ms)],
        ["p99", show.duration(traffic.p99_ms)],
        ["errors", show.number(traffic.errors), show.errorTone(traffic)],
        ["errors since loading", show.number(traffic.total_errors)],
        row.restarts != null && ["restarts", show.number(row.restarts), show.restartTone(row)],
      ),
  ];
}

export function details(chosen, rows) {
  const row = rows[chosen.row];
  if (!row.traffic) return [];
  const tensors = (title, declared) =>
    declared.length && [html("h3", title), declared.map(show.tensor)];
  return [
    chosen.diagram ? bottleneck(chosen, rows) : row.work && workers(row),
    note("Last outage", row.last_outage),
    note("Last error", row.traffic.last_error),
    waterfall(chosen.slowest),
    chosen.inputs.length + chosen.outputs.length &&
      html(
        "section.panel",
        html("h2", "Tensors"),
        tensors("Inputs", chosen.inputs),
        tensors("Outputs", chosen.outputs),
      ),
  ];
}

const note = (title, text) => text && html("section.panel", html("h2", title), html("p.error", text));

function workers({ work }) {
  return html(
    "section.panel",
    html("h2", "Workers"),
    show.figures(
      ["instances", show.instances(work), show.instanceTone(work)],
      ["busy", show.percent(work.busy), show.busyTone(work)],
      ["batch", show.number(work.batch)],
      ["waiting", show.number(work.waiting)],
    ),
    show.queueVersusCompute(work),
  );
}

function bottleneck({ bottleneck: found, diagram, steps }, rows) {
  const all = Object.values(steps);
  if (all.length < 2 || all.some((step) => !step.traffic)) return null; // fused steps have none
  const work = found && rows[steps[found.node].row]?.work;
  const finding = found && [
    html("b.warn", diagram.nodes[found.node].label),
    ` takes ${show.percent(found.share)} of the time on the slowest path to the output.`,
    work?.compute_ms != null && [
      ` A request waits ${show.duration(work.queue_ms)} for it and runs for`,
      ` ${show.duration(work.compute_ms)}. With ${show.counted(work.running, "instance")},`,
      ` it is ${show.percent(work.busy)} busy.`,
    ],
  ];
  const text = finding ? html("p", finding) : html("p.quiet", "No request has come of late.");
  return html("section.panel", html("h2", "Bottleneck"), text);
}

/** The slowest recent request, with a bar for each call that it made. */
function waterfall(slowest) {
  const heading = (note) =>
    html("div.heading", html("h2", "Slowest recent request"), html("span.quiet", note));
  if (!slowest) {
    const absence = "No client has called it directly since this page was opened.";
    return html("section.panel", heading(), html("p.quiet", absence));
  }
  const { bars, age_s: age } = slowest;
  const whole = Math.max(...bars.map((bar) => bar.end_ms)) || 1;
  return html(
    "section.panel.waterfall",
    heading(age < 120 ? `${Math.round(age)} s ago` : `${Math.round(age / 60)} min ago`),
    bars.map((bar) => barLine(bar, whole)),
    html("div.line.quiet", html("span"), html("div.ends", html("span", "0"), show.duration(whole))),
    html(
      "div.legend",
      html("span.key.queue", "queue"),
      html("span.key.compute", "compute"),
      html("span.key.other", "in a graph, remote, or in transit"),
    ),
  );
}

function barLine({ name, model, depth, start_ms: start, end_ms: end, compute_ms: compute, error }, whole) {
  const piece = (kind, from, to) =>
    html("i", {
      class: kind,
      title: `${kind} ${show.duration(to - from)}`,
      style: `left: ${(100 * from) / whole}%; width: ${(100 * (to - from)) / whole}%`,
    });
  const indent = `padding-left: ${10 * Math.min(depth, MAX_INDENTS)}px`;
  return html(
    "div.line",
    html("span.name", { title: name === model ? name : `${name} · ${model}`, style: indent }, name),
    html(
      "div.lane",
      piece(error == null ? "other" : "failed", start, end),
      compute && [piece("queue", start, compute[0]), piece("compute", ...compute)],
    ),
    html("span.took", show.duration(end - start)),
    error != null && html("p.error", error),
  );
}

export function stepTable({ diagram, steps }, rows) {
  if (!diagram) return null;
  const lines = Object.entries(steps).map(([node, { row, traffic }]) =>
    line(diagram.nodes[node].label, rows[row], traffic, true),
  );
  return table("Step", lines);
}

export function modelTable(rows) {
  const lines = rows.map((row) => line(show.titleOf(row), row, row.traffic, row.traffic?.errors));
  return rows.length && table("Model", lines);
}

function table(subject, lines) {
  const columns = ["rate", "p50", "p99", "queue", "compute", "batch", "busy", "errors", "restarts"];
  const head = html("tr", [subject, ...columns].map((name) => html("th", { scope: "col" }, name)));
  return html("section.panel.scrolls", html("table", html("thead", head), html("tbody", lines)));
}

function line(title, row, traffic, hasErrorText) {
  const work = row?.work;
  const cell = (text, tone) => html("td", { class: tone }, text);
  return html(
    "tr",
    html(
      "th",
      { scope: "row" },
      row ? html("a", { href: show.linkTo(row) }, show.dot(row), title) : title,
      row?.reason && html("p.error", row.reason),
      row?.warnings.map((text) => html("p.error.caution", text)),
      hasErrorText && traffic?.last_error && html("p.error", `Last error: ${traffic.last_error}`),
    ),
    cell(show.rate(traffic?.rate)),
    [traffic?.p50_ms, traffic?.p99_ms, work?.queue_ms, work?.compute_ms].map((ms) =>
      cell(show.duration(ms)),
    ),
    cell(show.number(work?.batch)),
    cell(show.percent(work?.busy), show.busyTone(work)),
    cell(show.number(traffic?.errors), show.errorTone(traffic)),
    cell(show.number(row?.restarts), show.restartTone(row)),
  );
}
