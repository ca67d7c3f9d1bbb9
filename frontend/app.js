/** The frame of every page: the top bar, the page that the address names, or the token's form. */

import { access, rememberToken } from "./api.js";
import { JobPage } from "./job/page.js";
import { JobsPage } from "./jobs.js";
import { html, useTitle } from "./ui.js";
import { useLayoutEffect, useState } from "./vendor/hooks.js";
import { render } from "./vendor/preact.js";

/** The job that the address names, or null for the list. */
function addressedJob() {
  const name = /^\/jobs\/(.+)/.exec(location.pathname)?.[1];
  if (name === undefined) return null;
  try {
    return decodeURIComponent(name);
  } catch {
    return name; // typed by hand, with a bare percent sign
  }
}

/** @param {{hadToken: boolean, onGiven: () => void}} props */
function TokenForm({ hadToken, onGiven }) {
  useTitle("Token");
  /** @param {SubmitEvent & {currentTarget: HTMLFormElement}} event */
  function submit(event) {
    event.preventDefault();
    rememberToken(String(new FormData(event.currentTarget).get("token")).trim());
    onGiven();
  }
  return html`<form class="card lone" onSubmit=${submit}>
    <h1>This server needs a token</h1>
    <p class="muted">
      It is the one given to <code>rankwatch serve --token</code>. This browser will remember it.
    </p>
    ${hadToken && html`<p class="notice bad" role="alert">The server refused that token.</p>`}
    <div class="field">
      <input name="token" type="password" aria-label="Token" required autofocus
        pattern="[ -~]+" title="Letters, digits and ASCII punctuation" />
      <button class="primary">Continue</button>
    </div>
  </form>`;
}

function App() {
  const [refusal, setRefusal] = useState(/** @type {{hadToken: boolean} | null} */ (null));
  useLayoutEffect(() => {
    access.addEventListener("refused", (event) => {
      setRefusal(/** @type {CustomEvent} */ (event).detail);
    });
  }, []);

  const job = addressedJob();
  const attempt = new URLSearchParams(location.search).get("attempt") || null;
  const page = job === null ? html`<${JobsPage} />` : html`<${JobPage} ...${{ job, attempt }} />`;
  return html`
    <header class="bar">
      <nav>
        <a class="brand" href="/"><img src="/static/icon.svg" alt="" />rankwatch</a>
        <a href="/">All jobs</a>
      </nav>
    </header>
    <main>
      ${refusal ? html`<${TokenForm} ...${refusal} onGiven=${() => setRefusal(null)} />` : page}
    </main>
  `;
}

render(html`<${App} />`, /** @type {HTMLElement} */ (document.getElementById("app")));
