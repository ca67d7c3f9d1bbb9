/** Asks for the server's token, and for a better one when a write is refused. */

import { hasToken, rememberToken } from "../api.js";
import { icon } from "../icons.js";
import { html, useTitle } from "../ui.js";
import { useLayoutEffect, useRef } from "../vendor/hooks.js";

/** @param {{action: string, onGiven: (token: string) => void}} props */
function TokenField({ action, onGiven }) {
  const input = useRef(/** @type {HTMLInputElement | null} */ (null));
  useLayoutEffect(() => input.current?.focus(), []);
  /** @param {SubmitEvent} event */
  function submit(event) {
    event.preventDefault();
    onGiven(input.current?.value.trim() ?? "");
  }
  return html`<form class="field" onSubmit=${submit}>
    <input ref=${input} type="password" aria-label="Token" placeholder="Token" required
      pattern="[ -~]+" title="Letters, digits and ASCII punctuation" />
    <button class="primary">${action}</button>
  </form>`;
}

/** @param {{hadToken: boolean}} props */
export function TokenPage({ hadToken }) {
  useTitle("Token");
  return html`<section class="card lone">
    <h1>${icon("lock")} This server needs a token</h1>
    <p class="muted">
      It is the one given to <code>rankwatch serve --token</code>, or the read-only one. This
      browser will remember it.
    </p>
    ${hadToken && html`<p class="notice bad" role="alert">The server refused that token.</p>`}
    <${TokenField} action="Continue" onGiven=${rememberToken} />
  </section>`;
}

/**
 * Why a write failed. A read-only token can be replaced on the spot.
 * @param {{failure: import("../api.js").Failure, outcome: string, onRetry: () => void}} props
 */
export function WriteFailure({ failure, outcome, onRetry }) {
  /** @param {string} token */
  function retry(token) {
    rememberToken(token);
    onRetry();
  }
  return html`<p class="notice bad" role="alert"><strong>${outcome}:</strong> ${failure.message}.</p>
    ${failure.status === 403 && hasToken() && html`<${TokenField} action="Use this token" onGiven=${retry} />`}`;
}
