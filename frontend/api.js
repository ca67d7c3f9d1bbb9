/** Calls the REST API, once or again and again, with the token that the person gave. */

import { ROOT, urlOf } from "./address.js";
import { recall, remember, Shared } from "./store.js";
import { useLayoutEffect, useRef, useState } from "./vendor/hooks.js";

/** @import { Changes, JobName } from "./address.js" */

const POLL_MS = 1000;
const OVERDUE_MS = 2500;
const TIMEOUT_MS = 15_000;
const START_TIMEOUT_MS = 30_000;
/** What a proxy answers when the server behind it is away. */
const GATEWAY_STATUSES = [502, 503, 504];
/** Several servers may share one origin behind a proxy. */
const TOKEN_KEY = `token ${new URL(ROOT).pathname}`;

/** Set while the server wants a token, or another one. */
export const refusal = new Shared(/** @type {{hadToken: boolean} | null} */ (null));
/** Since when the server has not answered, in epoch microseconds. */
export const lostSinceUs = new Shared(/** @type {number | null} */ (null));
/** Whether the server's answer is overdue, although the connection has not failed. */
export const isOverdue = new Shared(false);

/** A request that gave no document. `status` is 0 when the server did not answer. */
export class Failure extends Error {
  /** @param {number} status @param {string} message */
  constructor(status, message) {
    super(message);
    this.status = status;
    /** Whether a poll has had no answer at all since its inputs changed. */
    this.isUnanswered = false;
  }
}

let token = recall(TOKEN_KEY);
let skewMs = 0;

export const hasToken = () => token !== "";

/** @param {string} given */
export function rememberToken(given) {
  token = given;
  remember(TOKEN_KEY, given);
  refusal.set(null);
}

/** The time by the server's clock, which a laptop's need not agree with. */
export const nowUs = () => (Date.now() + skewMs) * 1000;

/** @param {string} sent */
const headersWith = (sent) => new Headers(sent ? { Authorization: `Bearer ${sent}` } : {});

/** @param {number} status @param {any} body @param {string} sent the token of that request */
function failureOf(status, body, sent) {
  if (status === 401 && sent === token) refusal.set({ hadToken: sent !== "" });
  if (typeof body?.detail === "string") return new Failure(status, body.detail.replace(/\.$/, ""));
  if (status === 0 || GATEWAY_STATUSES.includes(status)) return new Failure(0, "no answer came");
  return new Failure(status, `HTTP ${status}`);
}

/**
 * @param {string} path below /api/v1
 * @param {Changes} [query]
 * @param {RequestInit & {token?: string}} [options] `token` is tried in place of the kept one
 */
export async function request(path, query = {}, { token: sent = token, ...options } = {}) {
  const all = { headers: headersWith(sent), cache: /** @type {const} */ ("no-store"), ...options };
  // Only the wait for the answer's start is limited, since an export takes as long as it takes.
  const overdue = new AbortController();
  const timer = setTimeout(() => overdue.abort(), START_TIMEOUT_MS);
  const signal = AbortSignal.any([overdue.signal, ...(all.signal ? [all.signal] : [])]);
  const response = await fetch(urlOf(`api/v1${path}`, query), { ...all, signal })
    .catch(() => {
      throw failureOf(0, null, sent);
    })
    .finally(() => clearTimeout(timer));
  // The header counts whole seconds, so only a clear difference is believed.
  const aheadMs = Date.parse(response.headers.get("Date") ?? "") - Date.now();
  skewMs = Math.abs(aheadMs) > 5000 ? aheadMs : 0;
  if (response.ok) return response;
  throw failureOf(response.status, await response.json().catch(() => null), sent);
}

/**
 * Posts a form. Unlike `fetch`, it tells what share has been sent.
 * @param {string} path @param {Changes} query @param {FormData} form
 * @param {{onSent: (share: number) => void, signal: AbortSignal, token?: string}} how
 * @returns {Promise<any>}
 */
export function upload(path, query, form, { onSent, signal, token: sent = token }) {
  signal.throwIfAborted();
  const call = new XMLHttpRequest();
  call.open("POST", urlOf(`api/v1${path}`, query));
  call.responseType = "json";
  headersWith(sent).forEach((value, name) => call.setRequestHeader(name, value));
  call.upload.onprogress = ({ loaded, total }) => onSent(loaded / total);
  signal.onabort = () => call.abort();
  return new Promise((resolve, reject) => {
    call.onloadend = () => {
      if (call.status === 201) resolve(call.response);
      else reject(failureOf(call.status, call.response, sent));
    };
    call.send(form);
  });
}

/** @param {string} path @param {Changes} [query] @returns {Promise<any>} */
export async function getJson(path, query) {
  const response = await request(path, query, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  return response.json().catch(() => {
    throw new Failure(0, "the answer was cut off");
  });
}

/** @param {string} job */
export const jobPath = (job) => `/jobs/${encodeURIComponent(job)}`;

/**
 * One of an attempt's documents.
 * @param {JobName & {attempt: number}} health @param {string} part @param {Changes} [query]
 */
export const getPart = ({ job, team, attempt }, part, query) =>
  getJson(`${jobPath(job)}/${part}`, { team: team ?? "", attempt, ...query });

/**
 * The newest answer of `load`, asked for again and again, and at once when `inputs` change.
 * The last good answer stays through a failure.
 * @template T
 * @param {() => Promise<T>} load
 * @param {unknown[]} inputs
 * @param {{everyMs?: number, vital?: boolean}} [how] A page's one `vital` poll goes on in a hidden
 *   tab, and tells whether the server is there.
 * @returns {{data: T | null, failure: Failure | null}}
 */
export function usePoll(load, inputs, { everyMs = POLL_MS, vital = false } = {}) {
  const [data, setData] = useState(/** @type {T | null} */ (null));
  const [failure, setFailure] = useState(/** @type {Failure | null} */ (null));
  const newest = useRef({ load, everyMs });
  newest.current = { load, everyMs };

  useLayoutEffect(() => {
    let stopped = false;
    let timer = 0;
    let shownJson = "";
    async function poll() {
      if (document.hidden && !vital && shownJson) {
        timer = setTimeout(poll, POLL_MS / 2);
        return;
      }
      const beganMs = performance.now();
      const askedUs = nowUs();
      if (vital) timer = setTimeout(() => isOverdue.set(true), OVERDUE_MS);
      let failed = null;
      try {
        const answer = await newest.current.load();
        if (stopped) return;
        const json = JSON.stringify(answer);
        if (json !== shownJson) setData(answer); // an ended job is not drawn again and again
        shownJson = json;
      } catch (error) {
        if (stopped) return;
        if (!(error instanceof Failure)) throw error;
        failed = Object.assign(error, { isUnanswered: !shownJson });
      }
      setFailure(failed);
      clearTimeout(timer);
      if (vital) isOverdue.set(false);
      if (vital) lostSinceUs.set(failed?.status === 0 ? (lostSinceUs.value ?? askedUs) : null);
      // A slow answer earns the server a rest of twice its length.
      const tookMs = performance.now() - beganMs;
      const periodMs = failed ? POLL_MS : newest.current.everyMs;
      timer = setTimeout(poll, Math.max(periodMs - tookMs, Math.min(2 * tookMs, 5 * POLL_MS)));
    }
    poll();
    return () => {
      stopped = true;
      clearTimeout(timer);
    };
  }, inputs);

  return { data, failure };
}
