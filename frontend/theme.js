/** Light or dark: the system's choice, until the person makes one. */

import { remember, Shared } from "./store.js";

const systemIsDark = matchMedia("(prefers-color-scheme: dark)");
const chosen = () =>
  document.documentElement.dataset.theme || (systemIsDark.matches ? "dark" : "light");

export const theme = new Shared(chosen());
systemIsDark.addEventListener("change", () => theme.set(chosen()));

export function switchTheme() {
  const other = theme.value === "dark" ? "light" : "dark";
  // Back at the system's choice, the page follows the system again.
  const own = (other === "dark") === systemIsDark.matches ? "" : other;
  document.documentElement.dataset.theme = own;
  remember("theme", own);
  theme.set(other);
}

/** @type {Map<string, string>} */
const resolved = new Map();

/** A colour of theme.css, for Plotly and canvases, which know no variables. @param {string} name */
export function colourOf(name) {
  const key = theme.value + name;
  let colour = resolved.get(key);
  if (!colour) {
    const probe = document.body.appendChild(document.createElement("i"));
    probe.style.color = `var(${name})`;
    colour = getComputedStyle(probe).color;
    probe.remove();
    resolved.set(key, colour);
  }
  return colour;
}

/** @param {string} name @param {number} opacity */
export function fadedColourOf(name, opacity) {
  return colourOf(name).replace("rgb(", "rgba(").replace(")", `, ${opacity})`);
}
