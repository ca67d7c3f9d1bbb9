/** The stretch of time that the address asks for. The timeline and performance share it. */

import { change, wholeNumber } from "./address.js";
import { html, Segments } from "./ui.js";

/** @typedef {{zoom: import("./plot.js").Stretch | null, lastS: number | null, all: boolean}} Period */

/** @param {URLSearchParams} query @returns {Period} */
export function periodOf(query) {
  const [startUs, endUs] = [wholeNumber(query, "from"), wholeNumber(query, "to")];
  const zoomed = startUs !== null && endUs !== null && startUs < endUs;
  return {
    zoom: zoomed ? { startUs, endUs } : null,
    lastS: wholeNumber(query, "last") || null,
    all: query.get("last") === "all",
  };
}

/** @param {{query: URLSearchParams, choices: [string, string][], otherwise: string}} props */
export function PeriodPicker({ query, choices, otherwise }) {
  const value = periodOf(query).zoom ? null : (query.get("last") ?? otherwise);
  /** @param {string} key */
  const choose = (key) => change({ last: key === otherwise ? null : key, from: null, to: null });
  return html`<${Segments} label="Window" choices=${choices} value=${value} onChoose=${choose} />`;
}
