/** What `--on-hang kill` did about a finding, and the evidence that it saved first. */

import { formatDuration, formatMoment, nameRanks, plural } from "../format.js";
import { icon } from "../icons.js";
import { download } from "../job/download.js";
import { useTask } from "../shell/task.js";
import { WriteFailure } from "../shell/token.js";
import { html } from "../ui.js";

/** @import { Finding, Health } from "../types.js" */

const MAX_NAMED_RANKS = 64;

/** @param {{health: Health, finding: Finding}} props */
export function KillNote({ health, finding }) {
  const { busy, failed, run } = useTask();
  const { kill } = finding.evidence;
  if (!kill) return null;
  const { ranks, stacks, dumps } = kill;
  const who = ranks.length > MAX_NAMED_RANKS ? plural(ranks.length, "rank") : nameRanks(ranks);
  const save = () => run((options) => download(health, { format: "dumps" }, "zip", options));
  return html`<section class="killed" aria-label="What was done">
      <p>
        <strong>Killed ${who}</strong> at ${formatMoment(kill.at_us)}, once the job had been hung
        for ${formatDuration(kill.after_s)}.${" "}
        <span class="muted">
          Saved first: ${plural(stacks, "stack")} and ${plural(dumps, "Flight Recorder dump")}.
        </span>
      </p>
      <button aria-disabled=${busy} onClick=${save}>${icon("download")}Stacks and dumps</button>
    </section>
    ${failed && html`<${WriteFailure} outcome="Nothing was saved" ...${failed} />`}`;
}
