// How numbers, tensors and states are written, wherever they appear.

import { html } from "./dom.js";

const NONE = "–";
const BUSY = 0.9; // from this share of their time on, workers are shown as saturated

const threeDigits = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const compact = new Intl.NumberFormat("en", { maximumSignificantDigits: 3, notation: "compact" });

export const number = (value) => (value == null ? NONE : compact.format(value));
export const percent = (share) => (share == null ? NONE : `${Math.round(100 * share)}%`);
export const rate = (value) =>
  value == null ? NONE : `${number(value < 1 ? Math.round(100 * value) / 100 : value)}/s`;
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

export function duration(ms) {
  if (ms == null) return NONE;
  if (ms < 0.9995) return `${Math.round(ms * 1000)} µs`;
  return ms < 999.5 ? `${threeDigits.format(ms)} ms` : `${threeDigits.format(ms / 1000)} s`;
}

export function bytes(count) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.min(Math.floor(Math.log2(count || 1) / 10), units.length - 1);
  return `${threeDigits.format(count / 1024 ** power)} ${units[power]}`;
}

export function tensor({ name, alias, renamed, datatype, shape }) {
  const names = [name, alias, renamed].filter(Boolean).join(" → ");
  const form = datatype && `${datatype} [${shape}]`;
  return html(
    "div.tensor",
    { title: [names, form].filter(Boolean).join(" ") },
    html("span.names", names),
    form && [" ", html("span.form", form)],
  );
}

/** Pairs of a name and a value, which may be followed by a class. */
export function figures(...pairs) {
  const figure = ([name, value, tone]) =>
    html("div", { class: tone }, html("dt", name), html("dd", value));
  return html("dl.figures", pairs.filter(Boolean).map(figure));
}

export function queueVersusCompute(work) {
  const { queue_ms: queue, compute_ms: compute } = work ?? {};
  const width = (ms) => `width: ${queue + compute ? (100 * ms) / (queue + compute) : 0}%`;
  return html(
    "div.split",
    html(
      "div.track",
      html("i.queue", { style: width(queue) }),
      html("i.compute", { style: width(compute) }),
    ),
    html(
      "div.ends",
      html("span.key.queue", `queue ${duration(queue)}`),
      html("span.key.compute", `compute ${duration(compute)}`),
    ),
  );
}

export const isReady = (row) => row.state === "READY";
/** It serves, but not as it should. */
export const isDegraded = (row) => isReady(row) && row.warnings.length > 0;
export const stateOf = (row) =>
  isDegraded(row) ? "degraded" : ({ READY: "ready", LOADING: "loading" }[row.state] ?? "not ready");
export const toneOf = (row) =>
  isDegraded(row) ? "warn" : ({ READY: "good", LOADING: "warn" }[row.state] ?? "bad");
export const instances = ({ running, instances: all }) =>
  running < all ? `${running} of ${all}` : number(all);
export const instanceTone = (work) => work.running < work.instances && "warn";
export const busyTone = (work) => work?.busy >= BUSY && "warn";
export const errorTone = (traffic) => traffic?.errors > 0 && "bad";
export const restartTone = (row) => row?.restarts > 0 && "warn";

export function dot(row) {
  return html("i.dot", { class: toneOf(row), role: "img", "aria-label": stateOf(row) });
}

/** A model's only row is linked to by name, so that the link outlasts a change of version. */
export function linkTo(row) {
  const version = row.hasSiblings && row.version;
  return `#${new URLSearchParams({ model: row.name, ...(version && { version }) })}`;
}

export const titleOf = (row) => (row.hasSiblings ? `${row.name} v${row.version}` : row.name);
