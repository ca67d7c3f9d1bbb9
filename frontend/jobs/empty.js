/** What an empty server shows: how to connect a job. */

import { ROOT } from "../address.js";
import { hasToken } from "../api.js";
import { icon } from "../icons.js";
import { mayWrite, ownTeam } from "../shell/caller.js";
import { openImport } from "../shell/importing.js";
import { CopyButton, html } from "../ui.js";

/** @param {string} text */
const command = (text) =>
  html`<div class="command"><pre>${text}</pre><${CopyButton} label="Copy" text=${() => text} /></div>`;

export function NoJobs() {
  const [team, writes] = [ownTeam.use(), mayWrite.use()];
  const server = `--server ${ROOT.replace(/\/$/, "")}${hasToken() ? ' --token "$TOKEN"' : ""}`;
  return html`<section class="card lone welcome">
    <h1>No jobs yet</h1>
    <h2>Watch a job</h2>
    <p class="muted">
      Put <code>rankwatch run</code> in front of the command that starts it. The script needs no
      change, and the job appears here as soon as a rank starts.
    </p>
    ${command(`rankwatch run ${server} -- torchrun --nproc-per-node 4 train.py`)}
    ${team && html`<p class="muted">The token is a <code>report</code> token of team ${team}.</p>`}
    ${
      writes &&
      html`<h2>Diagnose one that has already died</h2>
        <button class="dropzone" onClick=${openImport}>
          ${icon("upload")}Paste its log, or drop logs, Flight Recorder dumps or profiler traces here
        </button>
        <h2>See a hang being found</h2>
        ${command(`rankwatch demo ${server}`)}`
    }
  </section>`;
}
