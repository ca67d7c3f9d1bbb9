/** Reads the REST API, once or every second, with the token that the person gave. */

import { useEffect, useRef, useState } from "./vendor/hooks.js";

const POLL_MS = 1000;
const TIMEOUT_MS = 15_000;
const TOKEN_KEY = "rankwatch.token";

/** Tells the application, by a "refused" event, that the server wants another token. */
export const access = new EventTarget();

/** A request that gave no document. `status` is 0 when the server did not answer. */
export class Failure extends Error {
  /** @param {number} status @param {string} message */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

let token = "";
try {
  token = localStorage.getItem(TOKEN_KEY) ?? "";
} catch {
  // Storage may be switched off; the token then lasts as long as the page.
}

/** @param {string} given */
export function rememberToken(given) {
  token = given;
  try {
    localStorage.setItem(TOKEN_KEY, given);
  } catch {
    // As above.
  }
}

/**
 * @param {string} path below /api/v1
 * @param {Record<string, string | number | null>} [query]
 * @returns {Promise<any>}
 */
export async function getJson(path, query = {}) {
  const url = new URL(`/api/v1${path}`, location.origin);
  for (const [name, value] of Object.entries(query)) {
    if (value !== null) url.searchParams.set(name, String(value));
  }
  const sent = token;
  let response, text;
  try {
    response = await fetch(url, {
      headers: sent ? { Authorization: `Bearer ${sent}` } : {},
      cache: "no-store",
      signal: AbortSignal.timeout(TIMEOUT_MS),
    });
    text = await response.text();
  } catch {
    throw new Failure(0, "no answer");
  }
  if (response.status === 401 && sent === token) {
    access.dispatchEvent(new CustomEvent("refused", { detail: { hadToken: sent !== "" } }));
  }
  let body;
  try {
    body = JSON.parse(text);
  } catch {
    // A proxy answers with a page of its own when the server behind it is away.
    throw new Failure(response.status, `HTTP ${response.status}`);
  }
  if (response.ok) return body;
  const detail = typeof body?.detail === "string" ? body.detail : `HTTP ${response.status}`;
  throw new Failure(response.status, detail.replace(/\.$/, ""));
}

/** @param {string} job */
export function jobPath(job) {
  return `/jobs/${encodeURIComponent(job)}`;
}

/**
 * The newest answer of `load`, asked for every second, and at once when `inputs` change.
 * The last good answer stays through a failure.
 * @template T
 * @param {() => Promise<T>} load
 * @param {unknown[]} inputs
 * @returns {{data: T | null, failure: Failure | null}}
 */
export function usePoll(load, inputs) {
  const [data, setData] = useState(/** @type {T | null} */ (null));
  const [failure, setFailure] = useState(/** @type {Failure | null} */ (null));
  const newestLoad = useRef(load);
  newestLoad.current = load;

  useEffect(() => {
    let stopped = false;
    let timer = 0;
    let shownJson = "";
    async function poll() {
      const beganMs = performance.now();
      try {
        const answer = await newestLoad.current();
        if (stopped) return;
        const json = JSON.stringify(answer);
        if (json !== shownJson) setData(answer); // an ended job is not drawn again and again
        shownJson = json;
        setFailure(null);
      } catch (error) {
        if (stopped) return;
        if (!(error instanceof Failure)) throw error;
        setFailure(error);
      }
      // A slow answer earns the server a rest as long as itself.
      const tookMs = performance.now() - beganMs;
      timer = setTimeout(poll, Math.max(POLL_MS - tookMs, Math.min(tookMs, 5 * POLL_MS)));
    }
    poll();
    return () => {
      stopped = true;
      clearTimeout(timer);
    };
  }, inputs);

  return { data, failure };
}
