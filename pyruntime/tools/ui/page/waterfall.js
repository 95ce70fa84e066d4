// The slowest recent request, with a bar for each call that it made.

import { html } from "./dom.js";
import { duration } from "./formatting.js";

const MAX_INDENTS = 6;

export function waterfall(slowest) {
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
    bars.map((bar) => line(bar, whole)),
    html("div.line.quiet", html("span"), html("div.ends", html("span", "0"), duration(whole))),
    html(
      "div.legend",
      html("span.key.queue", "queue"),
      html("span.key.compute", "compute"),
      html("span.key.other", "in a graph, remote, or in transit"),
    ),
  );
}

function line({ name, model, depth, start_ms: start, end_ms: end, compute_ms: compute, error }, whole) {
  const piece = (kind, from, to) =>
    html("i", {
      class: kind,
      title: `${kind} ${duration(to - from)}`,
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
    html("span.took", duration(end - start)),
    error != null && html("p.error", error),
  );
}
