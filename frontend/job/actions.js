/** Exporting and deleting a job. */

import { go, jobUrl, ROOT } from "../address.js";
import { jobPath, request } from "../api.js";
import { formatClock, formatDuration } from "../format.js";
import { icon } from "../icons.js";
import { periodOf } from "../period.js";
import { mayWrite } from "../shell/caller.js";
import { Dialog } from "../shell/dialog.js";
import { useServer } from "../shell/help.js";
import { useTask } from "../shell/task.js";
import { WriteFailure } from "../shell/token.js";
import { html } from "../ui.js";
import { useState } from "../vendor/hooks.js";
import { download } from "./download.js";

/** @typedef {{health: import("../types.js").Health, query: URLSearchParams, onClose: () => void}} Props */

/** @param {Props} props */
function DeleteDialog({ health: { job, team, attempt, attempts }, onClose }) {
  const { busy, failed, run } = useTask();
  const { data: server } = useServer();
  /** @param {number | null} only */
  const remove = (only) =>
    run(async (options) => {
      const wanted = { team: team ?? "", attempt: only };
      await request(jobPath(job), wanted, { ...options, method: "DELETE" });
      onClose();
      go(only !== null && only < attempts ? jobUrl(job, { team }) : ROOT, { replace: true });
    });
  return html`<${Dialog} title="Delete ${job}${team ? ` of team ${team}` : ""}?" onClose=${onClose}>
    <p>Its events, findings and stacks are removed from this server for good.</p>
    ${server && html`<p class="muted">Otherwise: ${server.retention.summary}</p>`}
    ${failed && html`<${WriteFailure} outcome=${failed.failure.status ? "Nothing was deleted" : "It may not have been deleted"} ...${failed} />`}
    <div class="tools">
      <button onClick=${onClose}>Cancel</button>
      ${attempts > 1 && html`<button aria-disabled=${busy} onClick=${() => remove(attempt)}>Delete attempt ${attempt}</button>`}
      <button class="danger" aria-disabled=${busy} onClick=${() => remove(null)}>
        ${attempts > 1 ? "Delete all attempts" : "Delete the job"}
      </button>
    </div>
  <//>`;
}

/** @param {Props} props */
function ExportDialog({ health, query, onClose }) {
  const { busy, failed, run } = useTask();
  const { zoom } = periodOf(query);
  /** @param {string} format @param {string} suffix */
  const save = (format, suffix) =>
    run(async (options) => {
      const what = { format, start_us: zoom?.startUs, end_us: zoom?.endUs };
      await download(health, what, suffix, options);
      onClose();
    });
  const scope = zoom
    ? `The ${formatDuration((zoom.endUs - zoom.startUs) / 1e6)} from ${formatClock(zoom.startUs)} that the timeline is zoomed to.`
    : "All stored events of this attempt. To export less, zoom the timeline first.";
  return html`<${Dialog} title="Export ${health.job}" onClose=${onClose}>
    <p>${scope}</p>
    ${busy && html`<progress />`}
    ${failed && html`<${WriteFailure} outcome="Nothing was exported" ...${failed} />`}
    <div class="tools">
      <button aria-disabled=${busy} onClick=${() => save("csv", "csv")}>CSV</button>
      <button class="primary" aria-disabled=${busy} onClick=${() => save("perfetto", "json")}>Trace for Perfetto</button>
    </div>
  <//>`;
}

/** @param {Omit<Props, "onClose">} props */
export function Actions(props) {
  const [open, setOpen] = useState("");
  const onClose = () => setOpen("");
  const writes = mayWrite.use();
  return html`
    <button class="quiet" onClick=${() => setOpen("export")}>${icon("download")}Export</button>
    ${writes && html`<button class="quiet" onClick=${() => setOpen("delete")}>${icon("trash")}Delete</button>`}
    ${open === "export" && html`<${ExportDialog} ...${props} onClose=${onClose} />`}
    ${open === "delete" && html`<${DeleteDialog} ...${props} onClose=${onClose} />`}
  `;
}
