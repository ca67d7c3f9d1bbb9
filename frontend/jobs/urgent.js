/** The verdict of the job that most needs a person, so that the first page answers with no click. */

import { attemptUrl } from "../address.js";
import { getPart, nowUs, usePoll } from "../api.js";
import { spaced } from "../format.js";
import { html } from "../ui.js";
import { Answers } from "../verdict/finding.js";

/** @import { Health, JobSummary } from "../types.js" */

/** An older verdict stays in the list, and no longer stands above it. */
const RECENT_US = 12 * 3600e6;

/** @param {JobSummary} job */
export const isUrgent = ({ status, kind, in_trouble, updated_us }) =>
  in_trouble && (status === "hung" || status === "failed") && !!kind && nowUs() - updated_us < RECENT_US;

/** @param {{job: JobSummary}} props */
export function Urgent({ job }) {
  const { data: health } = usePoll(
    /** @returns {Promise<Health>} */
    () => getPart(job, "health"),
    [job.kind],
    { everyMs: 2000 },
  );
  const finding = health?.findings.find(({ open }) => open);
  if (!health || !finding) return null;
  return html`<article class="card verdict bad" aria-label="Most urgent">
    <header>
      <span class="tag">${spaced(finding.kind)}</span>
      <h2>${job.job}${job.team && ` of team ${job.team}`} ${health.status === "hung" ? "is hung" : "has failed"}</h2>
      <div class="tools"><a class="button" href=${attemptUrl(job)}>See the evidence</a></div>
    </header>
    <${Answers} finding=${finding} hostOf=${() => null} />
  </article>`;
}
