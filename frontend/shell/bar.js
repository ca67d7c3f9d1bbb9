/** The top bar: where one is, whether the server answers, and what every page offers. */

import { address, go, ROOT, urlOf } from "../address.js";
import { isOverdue, lostSinceUs } from "../api.js";
import { formatClock } from "../format.js";
import { icon } from "../icons.js";
import { useKeys } from "../keys.js";
import { switchTheme, theme } from "../theme.js";
import { html } from "../ui.js";
import { useState } from "../vendor/hooks.js";
import { mayWrite } from "./caller.js";
import { Help } from "./help.js";
import { openImport } from "./importing.js";

const PAGES = { "": "Jobs", hosts: "Hosts", usage: "Usage" };

/** @param {{job: string | null, locked: boolean}} props */
export function Bar({ job, locked }) {
  const [helping, setHelping] = useState(false);
  const writes = mayWrite.use();
  const lostUs = lostSinceUs.use();
  const overdue = isOverdue.use();
  const [tone, liveness] = lostUs ? ["bad", "Offline"] : overdue ? ["warn", "No answer"] : ["good", "Live"];
  const dark = theme.use() === "dark";
  useKeys({
    "?": () => setHelping(!locked),
    "/": () => /** @type {HTMLElement | null} */ (document.querySelector("[type=search]"))?.focus(),
    g: () => go(ROOT),
    t: switchTheme,
  });
  const current = job === null && address.value.page;
  /** @param {[string, string]} entry */
  const link = ([page, label]) =>
    html`<a href=${urlOf(`./${page}`)} aria-current=${page === current ? "page" : undefined}>${label}</a>`;
  const themeLabel = dark ? "Light theme" : "Dark theme";
  return html`<header class="bar">
    <nav aria-label="Site">
      <a class="brand" href=${ROOT}><img src=${urlOf("static/icon.svg")} alt="" /><span class="worded">rankwatch</span></a>
      ${Object.entries(PAGES).map(link)}
      ${job !== null && html`<span class="crumb clipped">${job}</span>`}
      <div class="tools">
        ${
          !locked &&
          html`<span class="liveness ${tone}">${liveness}</span>
            ${writes && html`<button class="quiet" onClick=${openImport}>${icon("upload")}<span class="worded">Import</span></button>`}`
        }
        <a class="button quiet wide-only" href=${urlOf("docs")} target="_blank">API</a>
        <button class="quiet" aria-label=${themeLabel} title=${themeLabel} onClick=${switchTheme}>
          ${icon(dark ? "sun" : "moon")}
        </button>
        ${
          !locked &&
          html`<button class="quiet" aria-label="Help" title="Keys and settings (?)" onClick=${() => setHelping(true)}>
            ${icon("help")}
          </button>`
        }
      </div>
    </nav>
    ${
      lostUs &&
      html`<p class="lost" role="alert">
        <strong>The connection to the server is lost.</strong> What you see is from before
        ${" "}${formatClock(lostUs)}. Trying again every second.
      </p>`
    }
    ${helping && html`<${Help} onClose=${() => setHelping(false)} />`}
  </header>`;
}
