// A new view opens at its top, and Back or Forward returns to where the view was left.
// The browser cannot do that itself, since a view is drawn only once the server has answered.

const positions = new Map(); // by the history's entries
let entry = currentEntry();
let wanted = null;

function currentEntry() {
  if (!history.state) history.replaceState({ id: Math.random() }, "");
  return history.state.id;
}

history.scrollRestoration = "manual";
addEventListener("hashchange", () => {
  positions.set(entry, wanted ?? scrollY);
  entry = currentEntry();
  wanted = positions.get(entry) ?? 0;
});

/** Call it when the view that the address names has been drawn. */
export function restoreScroll() {
  if (wanted !== null) scrollTo(0, wanted);
  wanted = null;
}
