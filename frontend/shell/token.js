/** Asks for a token: when the server wants one, when a write is refused, or to change it. */

import { hasToken, request } from "../api.js";
import { icon } from "../icons.js";
import { html, useTitle } from "../ui.js";
import { useLayoutEffect, useRef } from "../vendor/hooks.js";
import { useTask } from "./task.js";

/** @import { Failure } from "../api.js" */

const REFUSED = "The server refused that token.";

/** @param {{action: string, focused?: boolean, onGiven: (token: string) => void}} props */
function TokenField({ action, focused = true, onGiven }) {
  const input = useRef(/** @type {HTMLInputElement | null} */ (null));
  useLayoutEffect(() => void (focused && input.current?.focus()), []);
  /** @param {SubmitEvent} event */
  function submit(event) {
    event.preventDefault();
    onGiven(input.current?.value.trim() ?? "");
  }
  return html`<form class="field" onSubmit=${submit}>
    <input ref=${input} type="password" aria-label="Token" placeholder="Token" required
      pattern=" *[!-~]+ *" title="Letters, digits and ASCII punctuation, without spaces" />
    <button class="primary">${action}</button>
  </form>`;
}

/** @param {Failure} failure */
const whyUnusable = ({ status, message }) =>
  status === 401 ? REFUSED : `That token was not kept: ${message}.`;

/**
 * Takes a token, and keeps it only once the server has listed the jobs for it.
 * @param {{action: string, focused?: boolean, problem?: string, onKept?: () => void}} props
 */
export function TokenForm({ action, focused, problem, onKept }) {
  const { failed, run } = useTask();
  /** @param {string} token */
  const check = (token) =>
    run(async (options) => {
      await request("/jobs", { limit: 1 }, options);
      if (onKept) setTimeout(onKept); // after it has been kept
    }, token);
  const message = failed ? whyUnusable(failed.failure) : problem;
  return html`${message && html`<p class="notice bad" role="alert">${message}</p>`}
    <${TokenField} key="field" ...${{ action, focused }} onGiven=${check} />`;
}

/** @param {{hadToken: boolean}} props */
export function TokenPage({ hadToken }) {
  useTitle("Token");
  return html`<section class="card lone">
    <h1>${icon("lock")} This server needs a token</h1>
    <p class="muted">
      Give your team's <code>read</code> or <code>admin</code> token, or one that
      ${" "}<code>rankwatch serve</code> was started with. This browser will remember it.
    </p>
    <${TokenForm} action="Continue" problem=${hadToken ? "The server no longer takes the token that this browser kept." : ""} />
  </section>`;
}

/**
 * Why a dialog's request failed. If the token may not do this, another can be tried on the spot.
 * @param {import("./task.js").FailedTask & {outcome: string}} props
 */
export function WriteFailure({ failure, outcome, onRetry }) {
  const wantsToken = [401, 403].includes(failure.status) && hasToken();
  return html`<p class="notice bad" role="alert"><strong>${outcome}:</strong> ${failure.message}.</p>
    ${wantsToken && html`<${TokenField} action="Use this token" onGiven=${onRetry} />`}`;
}
