/** Preact with htm's templates, and the small pieces that every view uses. */

import { change, rankUrl } from "./address.js";
import { focusOn } from "./focus.js";
import { formatCount, formatShare } from "./format.js";
import { icon } from "./icons.js";
import { useEffect, useLayoutEffect, useRef, useState } from "./vendor/hooks.js";
import htm from "./vendor/htm.js";
import { h } from "./vendor/preact.js";

/** @import { Status } from "./types.js" */
/** @typedef {"bad" | "warn" | "good" | "calm"} Tone */

const MAX_NARROW_COLUMNS = 3;

/** Values put into a template become text or attributes, never markup. */
export const html = htm.bind(h);

/** @param {string} title */
export function useTitle(title) {
  useLayoutEffect(() => {
    document.title = `${title} · rankwatch`;
  }, [title]);
}

/** A reference to give an element, and that element's width, which is 0 until it is measured. */
export function useWidth() {
  const holder = useRef(/** @type {HTMLElement | null} */ (null));
  const [widthPx, setWidthPx] = useState(0);
  useLayoutEffect(() => {
    const element = /** @type {HTMLElement} */ (holder.current);
    const observer = new ResizeObserver(() => setWidthPx(element.clientWidth));
    observer.observe(element);
    setWidthPx(element.clientWidth);
    return () => observer.disconnect();
  }, []);
  return /** @type {const} */ ([holder, widthPx]);
}

/**
 * Each status has a sign and a word besides its colour. The order is that of the jobs list.
 * @type {Record<Status, {tone: Tone, sign: import("./icons.js").IconName}>}
 */
export const STATUSES = {
  hung: { tone: "bad", sign: "pause" },
  failed: { tone: "bad", sign: "close" },
  degraded: { tone: "warn", sign: "warning" },
  unknown: { tone: "calm", sign: "help" },
  starting: { tone: "calm", sign: "ring" },
  healthy: { tone: "good", sign: "dot" },
  finished: { tone: "calm", sign: "check" },
};

/** @param {{status: Status, imported: boolean}} job */
export const hasEnded = ({ status, imported }) =>
  imported || status === "finished" || status === "failed";

/** @param {{status: Status}} props */
export function StatusBadge({ status }) {
  const { tone, sign } = STATUSES[status];
  return html`<span class="badge ${tone}" data-status=${status}>${icon(sign)}${status}</span>`;
}

/** @param {{title: string, note?: unknown, tools?: unknown, children?: unknown}} props */
export function Card({ title, note, tools, children }) {
  return html`<section class="card" aria-label=${title}>
    <header>
      <h2>${title}</h2>
      <span class="muted note">${note}</span>
      ${tools && html`<div class="tools">${tools}</div>`}
    </header>
    ${children}
  </section>`;
}

/**
 * A heading that begins with "#" is that of a column of numbers. Rows past `limit` come on request.
 * On a phone, each row of a table with many columns becomes a block of labelled values.
 * @template Row
 * @param {{label: string, headings: string[], rows: Row[], cells: (row: Row) => unknown[],
 *   limit?: number, classOf?: (row: Row) => string}} props
 */
export function Table({ label, headings, rows, cells, limit = 50, classOf }) {
  const [extra, setExtra] = useState(0);
  const classes = headings.map((heading) => (heading.startsWith("#") ? "number" : undefined));
  const labels = headings.map((heading) => heading.replace(/^#/, ""));
  const shown = rows.slice(0, limit + extra);
  /** @param {Row} row */
  const line = (row) =>
    html`<tr class=${classOf?.(row)}>
      ${cells(row).map((cell, at) => html`<td class=${classes[at]} data-label=${labels[at]} data-blank=${cell == null || undefined}>${cell ?? "–"}</td>`)}
    </tr>`;
  return html`<div class="scroll">
    <table aria-label=${label} class=${headings.length > MAX_NARROW_COLUMNS ? "stacking" : undefined}>
      <thead>
        <tr>
          ${labels.map((text, at) => html`<th scope="col" class=${classes[at]}>${text}</th>`)}
        </tr>
      </thead>
      <tbody>
        ${shown.map(line)}
      </tbody>
    </table>
    <${More} left=${rows.length - shown.length} onClick=${() => setExtra(2 * extra + 100)} />
  </div>`;
}

/** @param {{left: number, onClick: () => void}} props */
export function More({ left, onClick }) {
  if (left <= 0) return null;
  /** Tab goes on into the new rows. @param {{currentTarget: HTMLElement}} event */
  function press({ currentTarget }) {
    const rows = currentTarget.previousElementSibling?.querySelectorAll("tr, li") ?? [];
    if (rows.length) focusOn(/** @type {HTMLElement} */ (rows[rows.length - 1]));
    onClick();
  }
  return html`<button class="more" onClick=${press}>Show more (${formatCount(left)} left)</button>`;
}

/**
 * Named values. Those that are not known are left out.
 * @param {{pairs: [string, unknown][], layout?: "row" | "list" | "tiles"}} props
 */
export function Fields({ pairs, layout = "row" }) {
  const known = pairs.filter(([, value]) => value != null && value !== "" && value !== false);
  if (known.length === 0) return null;
  return html`<dl class="fields ${layout}">
    ${known.map(([name, value]) => html`<div><dt>${name}</dt><dd>${value}</dd></div>`)}
  </dl>`;
}

/** Lets a long path or name wrap after a separator, and not inside a word. @param {string} text */
export const wrappable = (text) =>
  text.length < 20 ? text : text.split(/(?<=[/_,=])/).flatMap((part) => [part, h("wbr", null)]);

/** @param {string | null | undefined} text */
export const code = (text) => (text ? html`<code>${wrappable(text)}</code>` : null);

/** @param {number} rank */
export const rankLink = (rank) => html`<a class="unbroken" href=${rankUrl(rank)}>rank ${rank}</a>`;

/** @param {number} share from 0 to 1 */
export const meter = (share) =>
  html`<span class="meter"><i><b style=${{ width: `${Math.min(1, share) * 100}%` }} /></i>
    ${formatShare(share)}</span>`;

/** A legend's entry. @param {string} colour a variable of theme.css @param {unknown} label */
export const swatch = (colour, label) =>
  html`<span><i class="swatch" style=${{ color: `var(${colour})` }} />${label}</span>`;

/**
 * @param {{label: string, choices: [string, string][], value: string | null,
 *   onChoose: (value: string) => void}} props
 */
export function Segments({ label, choices, value, onChoose }) {
  return html`<div class="segments" role="group" aria-label=${label}>
    ${choices.map(
      ([key, text]) =>
        html`<button aria-pressed=${key === value} onClick=${() => onChoose(key)}>${text}</button>`,
    )}
  </div>`;
}

/**
 * A list of choices whose first, `all`, is the empty value.
 * @param {{label: string, all: string, choices: [string, string][], value: string,
 *   onChoose: (value: string) => void}} props
 */
export function Choice({ label, all, choices, value, onChoose }) {
  const listed = !value || choices.some(([key]) => key === value);
  const options = [["", all], ...(listed ? [] : [[value, value]]), ...choices];
  /** @param {{currentTarget: HTMLSelectElement}} event */
  const choose = (event) => onChoose(event.currentTarget.value);
  return html`<select aria-label=${label} class=${value && "set"} value=${value} onChange=${choose}>
    ${options.map(([key, text]) => html`<option key=${key} value=${key}>${text}</option>`)}
  </select>`;
}

/** The field that "/" goes to. It writes the address's `search`. @param {{label: string, value: string}} props */
export function Search({ label, value }) {
  /** @param {{currentTarget: HTMLInputElement}} event */
  const type = (event) => change({ search: event.currentTarget.value }, { series: "search" });
  return html`<label class="search">
    ${icon("search")}
    <input type="search" aria-label=${label} placeholder=${label} value=${value} onInput=${type}
      autocapitalize="off" spellcheck=${false} />
    <kbd>/</kbd>
  </label>`;
}

/** @param {string} text */
async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // Browsers keep that API from pages served by plain HTTP, as most on a cluster are.
    /** @param {ClipboardEvent} event */
    const fill = (event) => {
      event.clipboardData?.setData("text/plain", text);
      event.preventDefault();
    };
    document.addEventListener("copy", fill);
    const copied = document.execCommand("copy");
    document.removeEventListener("copy", fill);
    return copied;
  }
}

/** @param {{label: string, text: () => string}} props */
export function CopyButton({ label, text }) {
  const [outcome, setOutcome] = useState("");
  useEffect(() => {
    const timer = setTimeout(() => setOutcome(""), 2500);
    return () => clearTimeout(timer);
  }, [outcome]);
  const press = async () => setOutcome((await copy(text())) ? "Copied" : "The browser refused");
  return html`<button class="copy" aria-live="polite" onClick=${press}>
    ${icon(outcome === "Copied" ? "check" : "copy")}${outcome || label}
  </button>`;
}

/** @param {{children?: unknown}} props */
export const Empty = ({ children }) => html`<p class="empty">${children}</p>`;

/** Takes filters out of the address. @param {{names: string[]}} props */
export function ClearFilters({ names }) {
  const clear = () => change(Object.fromEntries(names.map((name) => [name, null])));
  return html`<button onClick=${clear}>Clear the filters</button>`;
}

/**
 * Stands in for a document that has not come, or says why it has stopped updating. A lost
 * connection is left to the top bar, unless what was asked for has never come.
 * @param {{data: unknown, failure: import("./api.js").Failure | null, what: string}} props
 */
export function Progress({ data, failure, what }) {
  if (failure?.status) {
    return html`<p class="notice warn" role="alert">
      <strong>The server could not give ${what}:</strong> ${failure.message}.
    </p>`;
  }
  if (failure?.isUnanswered) {
    return html`<p class="notice warn" role="status">
      <strong>Waiting for the server to give ${what}.</strong>
      ${!!data && " What you see is from before your last change."}
    </p>`;
  }
  return data ? null : html`<div class="skeleton" role="status" aria-label="Loading ${what}" />`;
}
