/** Files that are dropped on the page or chosen, and logs that are pasted, become a job. */

import { attemptUrl, go } from "../address.js";
import { Failure, upload } from "../api.js";
import { formatBytes, plural } from "../format.js";
import { icon } from "../icons.js";
import { Shared } from "../store.js";
import { html } from "../ui.js";
import { useLayoutEffect, useState } from "../vendor/hooks.js";
import { Dialog } from "./dialog.js";
import { asGiven, chooseFiles, droppedFiles, folderOf } from "./files.js";
import { useTask } from "./task.js";
import { WriteFailure } from "./token.js";

/** @import { Given } from "./files.js" */

const MAX_NAME_CHARS = 200;

/** The files of the import under way. A dropped folder takes a while to list. */
const given = new Shared(/** @type {{id: number, listing: Promise<Given[]>} | null} */ (null));
const asking = new Shared(false);
// What was typed outlives a failed import and the token's form, so that it can be added to.
const pasted = new Shared("");
const name = new Shared("");
/** The server's note, if it stored the latest import under another name than the given one. */
export const renamedImport = new Shared(/** @type {{job: string, team: string | null, note: string} | null} */ (null));

export const openImport = () => asking.set(true);

/** @param {Given[] | Promise<Given[]>} files */
const give = (files) => given.set({ id: performance.now(), listing: Promise.resolve(files) });

/** @param {Shared<string>} text @returns {(event: {currentTarget: {value: string}}) => void} */
const typeInto = (text) => (event) => text.set(event.currentTarget.value);

function NameField() {
  return html`<label class="field named">
    Name
    <input value=${name.use()} onInput=${typeInto(name)} maxlength=${MAX_NAME_CHARS} spellcheck=${false}
      autocapitalize="off" placeholder="By default, after the files" />
  </label>`;
}

/** @param {{listing: Promise<Given[]>}} props */
function Upload({ listing }) {
  const [what, setWhat] = useState("the files");
  const [sentShare, setSentShare] = useState(0);
  const { busy, failed, run } = useTask();

  /** @param {import("./task.js").TaskOptions} options */
  async function send(options) {
    setSentShare(0);
    const files = await listing.catch((error) => {
      throw new Failure(0, `the browser could not read them (${error.name})`);
    });
    if (files.length === 0) throw new Failure(0, "there are no files in what was given");
    const bytes = files.reduce((sum, { file }) => sum + file.size, 0);
    setWhat(`${plural(files.length, "file")} (${formatBytes(bytes)})`);
    const form = new FormData();
    for (const { path, file } of files) form.append("files", file, path);
    const job = name.value.trim();
    const stored = await upload("/imports", { job, name_hint: folderOf(files) }, form, { ...options, onSent: setSentShare });
    const note = `The name ${job} is in use, so this import is stored as ${stored.job}.`;
    renamedImport.set(job && job !== stored.job ? { job: stored.job, team: stored.team, note } : null);
    for (const text of [pasted, name]) text.set("");
    asking.set(false);
    given.set(null);
    go(attemptUrl(stored));
  }
  useLayoutEffect(() => void run(send), []);

  const close = () => given.set(null);
  const mayPass = failed && [0, 422, 503].includes(failed.failure.status);
  return html`<${Dialog} title="Import" onClose=${close}>
    ${failed && html`<${WriteFailure} outcome="Nothing was imported" ...${failed} />`}
    ${failed?.failure.status === 422 && html`<${NameField} />`}
    ${
      (busy || !failed) &&
      html`<p role="status">${sentShare < 1 ? "Sending" : "Reading"} ${what}…</p>
        ${sentShare < 1 ? html`<progress key="sent" value=${sentShare} />` : html`<progress />`}`
    }
    <div class="tools">
      <button onClick=${close}>Cancel</button>
      ${mayPass && html`<button class="primary" aria-disabled=${busy} onClick=${() => failed.onRetry()}>Try again</button>`}
    </div>
  <//>`;
}

function Ask() {
  const text = pasted.use();
  /** @param {SubmitEvent} event */
  function submit(event) {
    event.preventDefault();
    give([asGiven(new File([text], "pasted.log"))]);
  }
  return html`<${Dialog} title="Diagnose a dead job" onClose=${() => asking.set(false)}>
    <form class="column" onSubmit=${submit}>
      <${NameField} />
      <label class="muted" for="pasted">
        Paste its output. Add what dmesg, kubectl describe pod or ncclras print, if you have it.
      </label>
      <textarea id="pasted" autofocus wrap="off" spellcheck=${false} value=${text} onInput=${typeInto(pasted)} />
      <div class="choices">
        <button type="button" onClick=${() => chooseFiles("multiple", give)}>${icon("upload")}Choose files</button>
        <button type="button" class="mouse-only" onClick=${() => chooseFiles("webkitdirectory", give)}>Choose a folder</button>
        <span class="muted mouse-only">or drop them here</span>
        <button class="primary" disabled=${!text.trim()}>Diagnose</button>
      </div>
    </form>
  <//>`;
}

export function Importing() {
  const [files, isAsking] = [given.use(), asking.use()];
  const [hovering, setHovering] = useState(false);
  useLayoutEffect(() => {
    const listening = new AbortController();
    /** @param {DragEvent} event */
    function drag(event) {
      if (!event.dataTransfer?.types.includes("Files")) return;
      event.preventDefault();
      setHovering(event.type === "dragover" || event.relatedTarget !== null);
      if (event.type !== "drop") return;
      if (!asking.value) name.set(""); // a name that is out of sight must not apply
      give(droppedFiles(event.dataTransfer));
    }
    for (const type of /** @type {const} */ (["dragover", "dragleave", "drop"])) {
      addEventListener(type, drag, { signal: listening.signal });
    }
    return () => {
      listening.abort();
      given.set(null); // or it would be sent again once a token is given
    };
  }, []);
  return html`
    ${
      hovering &&
      html`<div class="dropping">
        ${icon("upload")}
        <h1>Drop to diagnose</h1>
        <p class="muted">Job logs, kernel logs, Flight Recorder dumps, profiler traces or recordings: files, folders or archives</p>
      </div>`
    }
    ${files && html`<${Upload} key=${files.id} listing=${files.listing} />`}
    ${isAsking && !files && html`<${Ask} />`}
  `;
}
