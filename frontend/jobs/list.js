/** The list of jobs, trouble first. */

import { attemptUrl, change } from "../address.js";
import { getJson, nowUs, usePoll } from "../api.js";
import { formatAge, formatCount, formatMoment, formatStepRate, plural, spaced } from "../format.js";
import { useServer } from "../shell/help.js";
import {
  Choice,
  ClearFilters,
  Empty,
  hasEnded,
  html,
  More,
  Progress,
  Search,
  StatusBadge,
  STATUSES,
  Table,
  useTitle,
  wrappable,
} from "../ui.js";
import { describeFailures } from "../usage/failures.js";
import { useState } from "../vendor/hooks.js";
import { toneOf } from "../verdict/answers.js";
import { NoJobs } from "./empty.js";
import { isUrgent, Urgent } from "./urgent.js";

/** @import { JobSummary } from "../types.js" */
/** @typedef {{jobs: JobSummary[], total: number, filtered: boolean, nowS: number}} Listing */

const PAGE_JOBS = 100;
const HEADINGS = ["Status", "Job", "Top finding", "#Ranks", "#Step rate", "#Age"];

/** @param {JobSummary} job */
const toneOfJob = (job) => (job.in_trouble ? toneOf(job) : "calm");

/** @param {JobSummary} job */
function cellsOf(job) {
  const { team, kind, summary, attempt, attempts, imported } = job;
  const { step, steps_per_s, started_us, updated_us } = job;
  const remarks = [team && `team ${team}`, attempts > 1 && `attempt ${attempt}`, imported && "imported"];
  const setbacks = describeFailures(job);
  const quietS = (nowUs() - updated_us) / 1e6;
  return [
    html`<${StatusBadge} status=${job.status} />`,
    html`<a class="name" href=${attemptUrl(job)}>${wrappable(job.job)}</a><small>${remarks.filter(Boolean).join(" · ")}</small>
      ${setbacks && html`<small class="setbacks">${setbacks}</small>`}`,
    kind
      ? html`<span class="clamped"><span class="tag ${toneOf(job)}">${spaced(kind)}</span>${summary}</span>`
      : html`<span class="muted">None</span>`,
    formatCount(job.world_size),
    html`${!hasEnded(job) && steps_per_s !== null ? formatStepRate(steps_per_s) : "–"}
      <small>${step ? `step ${formatCount(step)}` : ""}</small>`,
    html`${formatAge((nowUs() - started_us) / 1e6)}
      <small>${quietS > 15 ? `last heard ${formatAge(quietS)} ago` : `since ${formatMoment(started_us)}`}</small>`,
  ];
}

/** @param {Record<string, string>} filters @param {number} pages @returns {Promise<Listing>} */
async function loadJobs(filters, pages) {
  /** @type {JobSummary[]} */
  const jobs = [];
  let page = { jobs: [], total: 0, next_cursor: "" };
  for (let read = 0; read < pages && page.next_cursor !== null; read++) {
    const query = { ...filters, order: "trouble", limit: PAGE_JOBS, cursor: page.next_cursor };
    page = await getJson("/jobs", query);
    jobs.push(...page.jobs);
  }
  const filtered = Object.values(filters).some(Boolean);
  return { jobs, total: page.total, filtered, nowS: Math.floor(nowUs() / 1e6) }; // ages move on
}

function Retention() {
  const { data: server } = useServer();
  return server && html`<p class="caption">${server.retention.summary}</p>`;
}

/** @param {{query: URLSearchParams}} props */
export function JobsPage({ query }) {
  const [search, status] = ["search", "status"].map((name) => query.get(name) ?? "");
  const [pages, setPages] = useState(1);
  const load = () => loadJobs({ search, status }, pages);
  const { data, failure } = usePoll(load, [search, status, pages], { vital: true });
  const troubled = data?.jobs.filter((job) => job.in_trouble).length;
  useTitle(troubled ? `${troubled} in trouble · Jobs` : "Jobs");

  const progress = html`<${Progress} ...${{ data, failure }} what="the jobs" />`;
  if (data?.total === 0 && !data.filtered) return html`${progress}<${NoJobs} />`;
  const urgent = data && !data.filtered && data.jobs.find(isUrgent);
  const atLeast = data && data.total > data.jobs.length && troubled === data.jobs.length;
  return html`
    <div class="title">
      <h1>Jobs</h1>
      <span class="muted">
        ${data && `${plural(data.total, "job")}, ${atLeast ? "at least " : ""}${troubled || "none"} in trouble`}
      </span>
      <div class="tools">
        <${Search} label="Search jobs" value=${search} />
        <${Choice} label="Status" all="Any status" value=${status}
          choices=${Object.keys(STATUSES).map((name) => [name, name])}
          onChoose=${(/** @type {string} */ name) => change({ status: name })} />
      </div>
    </div>
    ${progress}
    ${urgent && html`<${Urgent} key="${urgent.attempt} ${urgent.team} ${urgent.job}" job=${urgent} />`}
    ${
      data &&
      html`<section class="card jobs">
          ${
            data.total
              ? html`<${Table} label="Jobs" headings=${HEADINGS} rows=${data.jobs} cells=${cellsOf}
                  limit=${Infinity} classOf=${toneOfJob} />`
              : html`<${Empty}>No job matches. The search reads names, teams, statuses and top findings. <${ClearFilters} names=${["search", "status"]} /><//>`
          }
          <${More} left=${data.total - data.jobs.length} onClick=${() => setPages(pages + 1)} />
        </section>
        <${Retention} />`
    }
  `;
}
