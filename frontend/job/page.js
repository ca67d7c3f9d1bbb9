/** A job's page: its verdict, then the timeline, the connections and what it has recovered from. */

import { getJson, jobPath, usePoll } from "../api.js";
import { formatCount, formatMoment, plural, spaced } from "../format.js";
import { TimelineSection } from "../timeline/section.js";
import { FailureNotice, html, StatusBadge, STATUSES, useTitle } from "../ui.js";
import { ConnectionsSection } from "./connections.js";
import { ClosedFindings, OpenFinding } from "./finding.js";

/** @import { Health, Status } from "../types.js" */

/** What to say when there is no open finding. @type {Partial<Record<Status, string>>} */
const PLAIN_VERDICTS = {
  starting: "The ranks are starting and connecting.",
  healthy: "No hang, mismatch, straggler or leak.",
  finished: "The job has ended, with no open finding.",
  failed: "The job has failed.",
  unknown: "There is too little data for a verdict.",
};

/** @param {{health: Health}} props */
function Attempts({ health }) {
  if (health.attempts < 2) return null;
  /** @param {{currentTarget: HTMLSelectElement}} event */
  function open({ currentTarget: { value } }) {
    // The newest has no number in its address, so that its page follows a restart.
    const query = Number(value) === health.attempts ? "" : `?attempt=${value}`;
    location.assign(jobPath(health.job) + query);
  }
  const numbers = Array.from({ length: health.attempts }, (_, index) => health.attempts - index);
  return html`<select aria-label="Attempt" value=${health.attempt} onChange=${open}>
    ${numbers.map((n) => html`<option value=${n}>${`Attempt ${n} of ${health.attempts}`}</option>`)}
  </select>`;
}

/** What limits the verdict. @param {{health: Health}} props */
function Caveats({ health }) {
  const reasons = Object.entries(health.dropped_by_reason)
    .filter(([, count]) => count > 0)
    .map(([reason, count]) => `${spaced(reason)}: ${formatCount(count)}`);
  return html`
    ${
      health.attempt < health.attempts &&
      html`<p class="notice calm">
      This is an earlier attempt. <a href=${jobPath(health.job)}>Go to the latest</a>.
    </p>`
    }
    ${health.note && html`<p class="notice calm">${health.note}</p>`}
    ${
      health.dropped_events > 0 &&
      html`<p class="notice warn">
      <strong>${plural(health.dropped_events, "event")} dropped</strong>
      ${reasons.length > 0 && ` (${reasons.join(", ")})`}. The timeline has gaps.
    </p>`
    }
  `;
}

/** @param {{health: Health}} props */
function Attempt({ health }) {
  const open = health.findings.filter((finding) => finding.open);
  const plainVerdict = open.length === 0 && PLAIN_VERDICTS[health.status];
  return html`
    <div class="title">
      <h1>${health.job}</h1>
      <${StatusBadge} status=${health.status} />
      <span class="muted last">
        ${plural(health.world_size, "rank")} · started ${formatMoment(health.started_us)} · last
        report ${formatMoment(health.updated_us)}
      </span>
      <${Attempts} health=${health} />
    </div>
    <${Caveats} health=${health} />
    ${
      plainVerdict &&
      html`<p class="card verdict plain ${STATUSES[health.status].tone}">${plainVerdict}</p>`
    }
    ${open.map((finding) => html`<${OpenFinding} key=${finding.id} finding=${finding} />`)}
    <${TimelineSection} health=${health} />
    <${ConnectionsSection} health=${health} />
    <${ClosedFindings} findings=${health.findings.filter((finding) => !finding.open)} />
  `;
}

/** @param {{job: string, attempt: string | null}} props */
export function JobPage({ job, attempt }) {
  const { data: health, failure } = usePoll(
    () => /** @type {Promise<Health>} */ (getJson(`${jobPath(job)}/health`, { attempt })),
    [job, attempt],
  );
  useTitle(health ? `${health.status} · ${job}` : job);
  if (failure?.status === 404) {
    return html`<section class="card lone">
      <h1>Waiting for ${attempt && `attempt ${attempt} of `}${job}</h1>
      <p>The server has not heard of it yet. This page opens by itself once a rank reports.</p>
      <p><a href="/">See the jobs that it knows</a></p>
    </section>`;
  }
  return html`
    <div class="pinned"><${FailureNotice} failure=${failure} what="the verdict" /></div>
    ${health && html`<${Attempt} key=${health.attempt} health=${health} />`}
  `;
}
