// Asking before an action, and saying what came of it.

import { Refusal } from "./api.js";
import { h, patch } from "./dom.js";
import { prose } from "./parts.js";
import { refresh } from "./place.js";

let fading;

export function toast(text, isBad = false) {
  const box = document.getElementById("toast");
  patch(box, h("p", { class: isBad && "bad" }, prose(text)));
  clearTimeout(fading);
  fading = setTimeout(() => patch(box), isBad ? 12_000 : 5000);
}

/** `action` may return a sentence that says what it did. */
export async function attempt(action, onRefusal = (message) => toast(message, true)) {
  try {
    const said = await action();
    if (said) toast(said);
    return true;
  } catch (error) {
    if (!(error instanceof Refusal)) throw error;
    onRefusal(error.message);
    return false;
  } finally {
    refresh();
  }
}

/** A form whose `action` gets its fields by name. A refusal is shown in it, so nothing typed is lost. */
export function ask({ title, content, confirm, action, isDanger = false, dismiss = "Close" }) {
  const dialog = document.body.appendChild(document.createElement("dialog"));
  let isBusy = false;

  async function onsubmit(event) {
    event.preventDefault();
    if (isBusy) return;
    isBusy = true;
    if (await attempt(() => action(Object.fromEntries(new FormData(event.target))), draw)) dialog.close();
    isBusy = false;
  }

  function draw(problem) {
    const buttons = [
      h("button", { type: "button", onclick: () => dialog.close() }, dismiss),
      confirm && h("button", { class: isDanger ? "danger" : "primary" }, confirm),
    ];
    const alert = problem && h("p.problem", { role: "alert" }, prose(problem));
    patch(dialog, h("form", { onsubmit }, h("h2", title), content, alert, h("footer", buttons)));
  }

  dialog.setAttribute("aria-label", title);
  dialog.onclose = () => dialog.remove();
  draw();
  dialog.showModal();
}

export const field = (label, control) => h("label.field", h("span", label), control);

export function select(name, options, value) {
  const each = options.map(([key, text]) => h("option", { value: key, selected: key === value }, text));
  return h("select", { name }, each);
}
