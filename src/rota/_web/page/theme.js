// Light or dark follows the system until it is chosen here. Each person keeps one colour throughout.

import { refresh } from "./place.js";

const THEME = "rota-theme";
const PEOPLE = "rota-people";
const COLOURS = 8;
const system = matchMedia("(prefers-color-scheme: dark)");
let people;

export const isDark = () => (localStorage.getItem(THEME) ?? (system.matches ? "dark" : "light")) === "dark";

function apply() {
  document.documentElement.dataset.theme = localStorage.getItem(THEME) ?? "";
  people = JSON.parse(localStorage.getItem(PEOPLE) ?? "[]");
}

export function toggleTheme() {
  if (isDark() === system.matches) localStorage.setItem(THEME, isDark() ? "light" : "dark");
  else localStorage.removeItem(THEME);
  apply();
  refresh();
}

/** The first people that this browser sees get a colour each. Later ones share them. */
export function colourOf(name) {
  if (!people.includes(name) && people.length < COLOURS)
    localStorage.setItem(PEOPLE, JSON.stringify((people = [...people, name])));
  const byLetters = () => [...name].reduce((sum, letter) => (sum * 31 + letter.codePointAt(0)) % 9973, 0) % COLOURS;
  return `var(--person-${people.includes(name) ? people.indexOf(name) : byLetters()})`;
}

system.addEventListener("change", refresh);
addEventListener("storage", apply);
apply();
