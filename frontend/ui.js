/** Preact with htm's templates, and the small pieces that every page uses. */

import htm from "./vendor/htm.js";
import { useEffect } from "./vendor/hooks.js";
import { h } from "./vendor/preact.js";

/** Values put into a template become text or attributes, never markup. */
export const html = htm.bind(h);

/** @param {string} title */
export function useTitle(title) {
  useEffect(() => {
    document.title = `${title} · rankwatch`;
  }, [title]);
}

/** @typedef {"bad" | "warn" | "good" | "calm"} Tone */

/**
 * Each status has a sign and a word besides its colour. The order is that of the jobs list.
 * @type {Record<import("./types.js").Status, {tone: Tone, sign: string}>}
 */
export const STATUSES = {
  hung: { tone: "bad", sign: "■" },
  failed: { tone: "bad", sign: "✕" },
  degraded: { tone: "warn", sign: "▲" },
  unknown: { tone: "calm", sign: "?" },
  starting: { tone: "calm", sign: "○" },
  healthy: { tone: "good", sign: "●" },
  finished: { tone: "calm", sign: "✓" },
};

/** @param {{status: import("./types.js").Status}} props */
export function StatusBadge({ status }) {
  const { tone, sign } = STATUSES[status];
  return html`<span class="badge ${tone}" data-status=${status}>
    <span aria-hidden="true">${sign}</span>${status}
  </span>`;
}

/** @param {{headings: string[], rows: unknown[][], label: string}} props */
export function Table({ headings, rows, label }) {
  return html`<div class="scroll">
    <table aria-label=${label}>
      <thead>
        <tr>${headings.map((heading) => html`<th scope="col">${heading}</th>`)}</tr>
      </thead>
      <tbody>
        ${rows.map((row) => html`<tr>${row.map((cell) => html`<td>${cell}</td>`)}</tr>`)}
      </tbody>
    </table>
  </div>`;
}

/**
 * Named values in a list. Those that are not known are left out.
 * @param {{pairs: [string, unknown][]}} props
 */
export function Facts({ pairs }) {
  const known = pairs.filter(([, value]) => value != null && value !== "");
  return html`<dl class="facts">
    ${known.map(([name, value]) => html`<div><dt>${name}</dt><dd>${value}</dd></div>`)}
  </dl>`;
}

/** @param {string | null | undefined} text */
export function code(text) {
  return text ? html`<code>${text}</code>` : null;
}

/**
 * Says that what is on the page has stopped updating.
 * @param {{failure: import("./api.js").Failure | null, what?: string}} props
 */
export function FailureNotice({ failure, what }) {
  if (!failure) return null;
  return html`<p class="notice warn" role="alert">
    ${
      failure.status === 0
        ? html`<strong>The connection to the server is lost.</strong> What you see may be out of date.`
        : html`<strong>The server could not give ${what ?? "an answer"}:</strong> ${failure.message}.`
    }
    ${" "}Trying again every second.
  </p>`;
}
