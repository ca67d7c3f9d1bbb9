/** The list of jobs, trouble first. */

import { getJson, jobPath, usePoll } from "./api.js";
import { formatCount, formatMoment, plural } from "./format.js";
import { FailureNotice, html, StatusBadge, STATUSES, Table, useTitle } from "./ui.js";

/** @import { Job } from "./types.js" */

const URGENCY = Object.keys(STATUSES);

/** @param {Job} a @param {Job} b */
function troubleFirst(a, b) {
  return URGENCY.indexOf(a.status) - URGENCY.indexOf(b.status) || b.started_us - a.started_us;
}

function NoJobs() {
  const command = `rankwatch run --server ${location.origin} -- torchrun --nproc-per-node 4 train.py`;
  return html`<section class="card lone">
    <h1>No jobs yet</h1>
    <p>Put <code>rankwatch run</code> in front of the command that starts your job:</p>
    <pre class="command">${command}</pre>
    <p class="muted">The script needs no change. The job appears here as soon as a rank starts.</p>
  </section>`;
}

/** @param {Job} job */
function cellsOf(job) {
  return [
    html`<${StatusBadge} status=${job.status} />`,
    html`<a href=${jobPath(job.job)}>${job.job}</a>
      ${job.attempt > 1 && html` <span class="muted unbroken">attempt ${job.attempt}</span>`}`,
    formatCount(job.world_size),
    job.summary ?? html`<span class="muted">None</span>`,
    formatMoment(job.started_us),
    formatMoment(job.updated_us),
  ];
}

/** @param {{jobs: Job[]}} props */
function JobList({ jobs }) {
  const troubled = jobs.filter((job) => ["bad", "warn"].includes(STATUSES[job.status].tone));
  return html`
    <div class="title">
      <h1>Jobs</h1>
      <span class="muted">${plural(jobs.length, "job")}, ${troubled.length || "none"} in trouble</span>
    </div>
    <section class="card jobs">
      <${Table}
        label="Jobs"
        headings=${["Status", "Job", "Ranks", "Finding", "Started", "Last report"]}
        rows=${[...jobs].sort(troubleFirst).map(cellsOf)}
      />
    </section>
  `;
}

export function JobsPage() {
  useTitle("Jobs");
  const { data: jobs, failure } = usePoll(
    async () => /** @type {Job[]} */ ((await getJson("/jobs")).jobs),
    [],
  );
  return html`
    <${FailureNotice} failure=${failure} what="the jobs" />
    ${jobs && (jobs.length ? html`<${JobList} jobs=${jobs} />` : html`<${NoJobs} />`)}
  `;
}
