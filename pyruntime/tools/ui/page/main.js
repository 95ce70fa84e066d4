// Asks the server for its state each second, while the page can be seen, and shows it.

import { byId, patch } from "./dom.js";
import { linkTo } from "./formatting.js";
import { showGraph } from "./graph.js";
import { askForKey, keyHeaders } from "./apikeys.js";
import * as views from "./views.js";

const POLL_MS = 1000;
const TIMEOUT_MS = 8000;

const filter = byId("filter");
let shown = null; // the last state, with the name that was asked for
let wake = () => {};

// A new view opens at its top, and Back or Forward returns to where the view was left.
// The browser cannot do that itself, since a view is drawn only once the server has answered.
history.scrollRestoration = "manual";
const scrollPositions = new Map(); // by the history's entries
let entry = currentEntry();
let pendingScroll = null;

function currentEntry() {
  if (!history.state) history.replaceState({ id: Math.random() }, "");
  return history.state.id;
}

function render() {
  const { pools, rows, chosen, asked } = shown;
  const current = chosen && rows[chosen.row];
  const wanted = filter.value.trim().toLowerCase();
  const listed = rows.filter((row) => row.name.toLowerCase().includes(wanted));
  document.title = current ? `${current.name} · pyruntime` : "pyruntime";
  byId("columns").hidden = false;
  patch(byId("pools"), pools.map(views.pool));
  patch(byId("list"), views.list(listed, current));
  patch(byId("summary"), current ? views.summary(current) : views.overview(rows, asked));
  patch(byId("details"), chosen && views.details(chosen, rows));
  patch(byId("table"), chosen ? views.stepTable(chosen, rows) : views.modelTable(listed));
  showGraph(chosen, rows);
}

function showConnection(text, tone, problem = "") {
  patch(byId("link"), text);
  byId("link").className = tone;
  patch(byId("lost"), problem);
  byId("lost").hidden = !problem;
  byId("columns").classList.toggle("stale", Boolean(problem));
}

function showDisconnected(what) {
  const since = shown ? ` These figures are from ${shown.time.toLocaleTimeString()}.` : "";
  showConnection("Disconnected", "bad", `${what}${since} The page keeps trying.`);
}

/** Returns whether to ask again at once. */
async function refresh() {
  const { hash } = location;
  const query = new URLSearchParams(hash.slice(1));
  let reply, state;
  try {
    const signal = AbortSignal.timeout(TIMEOUT_MS);
    reply = await fetch(`state?${query}`, { headers: keyHeaders(), redirect: "error", signal });
    state = await reply.json();
  } catch {
    showDisconnected("The server does not answer.");
    return false;
  }
  if (!reply.ok) {
    const header = reply.status === 403 && /expecting header '(.+)'/.exec(state.error)?.[1];
    if (header) {
      showConnection("Locked", "warn");
      byId("columns").hidden = true;
      await askForKey(header);
    } else {
      showDisconnected(`The server answers ${reply.status}: ${state.error}.`);
    }
    return Boolean(header);
  }
  if (hash !== location.hash) return true;
  state.rows.forEach((row, index, rows) => {
    row.hasSiblings = [rows[index - 1], rows[index + 1]].some((one) => one?.name === row.name);
  });
  if (!hash) {
    const graph = state.rows.find((row) => row.is_graph);
    history.replaceState(history.state, "", graph ? linkTo(graph) : "#all");
    return true;
  }
  shown = { ...state, asked: query.get("model"), time: new Date() };
  showConnection("Live", "good");
  render();
  if (pendingScroll !== null) scrollTo(0, pendingScroll);
  pendingScroll = null;
  return false;
}

filter.addEventListener("input", render);
filter.addEventListener("keydown", (event) => {
  if (event.key === "Enter") byId("list").querySelector(":scope > div a")?.click();
});
byId("skip").addEventListener("click", (event) => {
  event.preventDefault(); // the address's fragment names the model
  byId("content").focus();
});
addEventListener("keydown", (event) => {
  if (event.key === "/" && !(event.target instanceof HTMLInputElement)) {
    event.preventDefault();
    filter.focus();
  }
});
addEventListener("hashchange", () => {
  scrollPositions.set(entry, pendingScroll ?? scrollY);
  entry = currentEntry();
  pendingScroll = scrollPositions.get(entry) ?? 0;
  wake();
});
document.addEventListener("visibilitychange", () => wake());

for (;;) {
  if (!document.hidden && (await refresh())) continue;
  await new Promise((resolve) => {
    wake = resolve;
    if (!document.hidden) setTimeout(resolve, POLL_MS);
  });
}
