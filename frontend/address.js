/** The address is the page's whole state: the job, the view, the zoom and what is selected. */

import { Shared } from "./store.js";

/** The server's root as this browser reaches it, which a proxy may have put under a sub-path. */
export const ROOT = document.baseURI;

// Beside a <base>, Plotly writes the page's address into its clip paths, and ours changes.
document.querySelector("link[rel=icon]")?.setAttribute("href", `${ROOT}static/icon.svg`);
document.querySelector("base")?.remove();

/** @typedef {Record<string, string | number | null | undefined>} Changes */
/** @typedef {{job: string, team: string | null}} JobName Names are per team. */
/** @typedef {ReturnType<typeof read>} Address */

function read() {
  const below = location.pathname.slice(new URL(ROOT).pathname.length);
  let job = /^jobs\/(.+)/.exec(below)?.[1] ?? null;
  try {
    job &&= decodeURIComponent(job);
  } catch {
    // Typed by hand, with a bare percent sign.
  }
  return { job, page: job === null ? below : "", query: new URLSearchParams(location.search) };
}

export const address = new Shared(read());
addEventListener("popstate", () => address.set(read()));

/**
 * @param {string} path below the root
 * @param {Changes} query Empty values are left out, but not an empty `team`, which means no team.
 */
export function urlOf(path, query = {}) {
  const url = new URL(path, ROOT);
  for (const [name, value] of Object.entries(query)) {
    if (value != null && (value !== "" || name === "team")) url.searchParams.set(name, String(value));
  }
  url.search = url.search.replaceAll("%2C", ",").replaceAll("%3A", ":");
  return url.href;
}

/** @param {string} job @param {Changes} query with the job's `team` */
export const jobUrl = (job, query) => urlOf(`jobs/${encodeURIComponent(job)}`, query);

/**
 * The page of one attempt. The latest has no number, so that its page follows a restart.
 * @param {JobName & {attempt: number, attempts: number, imported: boolean}} attempt
 * @param {Changes} [query]
 */
export function attemptUrl({ job, team, attempt, attempts, imported }, query) {
  const isDefault = attempt === attempts && !(imported && attempt > 1);
  return jobUrl(job, { team, attempt: isDefault ? null : attempt, ...query });
}

/**
 * A page that shows one finding, also after it has closed or the job has restarted.
 * @param {JobName & {attempt: number}} health @param {{id: number}} finding
 */
export const findingUrl = ({ job, team, attempt }, { id }) =>
  jobUrl(job, { team, attempt, finding: id });

/** The present address, with some of its parameters changed. @param {Changes} changes */
export function changedUrl(changes) {
  const { job, page, query } = address.value;
  // `unzoomed` holds the ranks from before a zoom narrowed them. Choosing ranks outdates it.
  const outdated = "ranks" in changes && { unzoomed: null };
  const merged = { ...Object.fromEntries(query), ...outdated, ...changes };
  return job === null ? urlOf(`./${page}`, merged) : jobUrl(job, merged);
}

/** @param {number} rank */
export const rankUrl = (rank) => changedUrl({ view: "ranks", rank });

/** Whether two addresses differ only in zoom, filters or selection. @param {Address} one @param {Address} other */
export const isSameView = (one, other) =>
  one.job === other.job &&
  one.page === other.page &&
  ["team", "view", "rank"].every((name) => one.query.get(name) === other.query.get(name));

/**
 * @param {string} url
 * @param {{replace?: boolean, series?: string}} [how] `replace` leaves no step for Back. Changes
 *   of one `series` in a row, such as the letters of a search, leave one step together.
 */
export function go(url, { replace = false, series } = {}) {
  if (url === location.href) return;
  const continues = series !== undefined && history.state?.series === series;
  history[replace || continues ? "replaceState" : "pushState"]({ series }, "", url);
  const after = read();
  if (!isSameView(address.value, after)) scrollTo(0, 0);
  address.set(after);
}

/** @param {Changes} changes @param {Parameters<typeof go>[1]} [how] */
export const change = (changes, how) => go(changedUrl(changes), how);

/** A parameter that is a whole number, or null. @param {URLSearchParams} query @param {string} name */
export function wholeNumber(query, name) {
  const text = query.get(name) ?? "";
  return /^\d{1,16}$/.test(text) ? Number(text) : null;
}

// Links within the dashboard change the address without loading the page again.
addEventListener("click", (event) => {
  const link = /** @type {Element} */ (event.target).closest?.("a");
  const modified = event.ctrlKey || event.metaKey || event.shiftKey || event.altKey;
  if (!link || link.target || link.download || modified || event.defaultPrevented) return;
  if (!link.getAttribute("href")?.startsWith(ROOT)) return;
  event.preventDefault();
  go(link.href);
});
