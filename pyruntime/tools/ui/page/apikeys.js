// The keys of restricted APIs. They stay in this tab, and go only to the page's own server.

import { byId } from "./dom.js";

const [form, name, value, note] = ["key", "key-name", "key-value", "key-note"].map(byId);
// As every key is. With other text `fetch` may throw, and then the server could never refuse it.
const PRINTABLE_ASCII = /^[ -~]+$/;
const keys = new Map(JSON.parse(sessionStorage.getItem("keys") ?? "[]"));

export const keyHeaders = () => [...keys];

/** Resolves once the operator has given a value. */
export function askForKey(header) {
  name.textContent = header;
  note.textContent = keys.has(header) ? "That value was refused." : "It stays in this tab.";
  form.reset();
  form.hidden = false;
  value.focus();
  return new Promise((resolve) => {
    form.onsubmit = (event) => {
      event.preventDefault();
      if (!PRINTABLE_ASCII.test(value.value)) {
        note.textContent = "That cannot be a key: a key has only printable ASCII characters.";
        form.reset();
        return;
      }
      keys.set(header, value.value);
      sessionStorage.setItem("keys", JSON.stringify([...keys]));
      form.hidden = true;
      resolve();
    };
  });
}
