/** Chooses the run to compare with: another attempt of this job, or another job of its team. */

import { change, jobUrl, wholeNumber } from "../address.js";
import { getJson, jobPath, usePoll } from "../api.js";
import { formatMoment, plural } from "../format.js";
import { html } from "../ui.js";

/** @import { ComparedRun, Health, JobSummary } from "../types.js" */
/** @typedef {{job: string, attempt: number | null}} Base */

/**
 * The run that the address names; or else the previous attempt, if there is one.
 * @param {Health} health @param {URLSearchParams} query @returns {Base | null}
 */
export function baseOf(health, query) {
  const [job, attempt] = [query.get("base") || health.job, wholeNumber(query, "base_attempt")];
  if (job !== health.job || attempt !== null) return { job, attempt };
  return health.attempt > 1 ? { job, attempt: health.attempt - 1 } : null;
}

/** @param {string} path @param {Health} health @returns {JobSummary[] | null} */
function useJobs(path, { team }) {
  const { data } = usePoll(
    /** @returns {Promise<{path: string, jobs: JobSummary[]}>} */
    async () => ({ path, jobs: (await getJson(path, { team: team ?? "" })).jobs }),
    [path],
    { everyMs: 30_000 },
  );
  return data?.path === path ? data.jobs.filter((one) => one.team === team) : null;
}

/** @param {JobSummary} one */
const particulars = ({ world_size, status, started_us }) =>
  `${plural(world_size, "rank")}, ${status}, ${formatMoment(started_us)}`;

/** @param {{health: Health, base: Base | null, compared: ComparedRun | null}} props */
export function Picker({ health, base, compared }) {
  const others = (useJobs("/jobs", health) ?? []).filter(({ job }) => job !== health.job);
  const names = new Map(others.map((one) => [one.job, `${one.job} (${particulars(one)})`]));
  const attempts = (useJobs(`${jobPath(compared?.job ?? health.job)}/attempts`, health) ?? []).filter(
    ({ job, attempt }) => job !== health.job || attempt !== health.attempt,
  );
  const choices = [
    ...(health.attempts > 1 ? [[health.job, "Another attempt of this job"]] : []),
    ...(base && base.job !== health.job && !names.has(base.job) ? [[base.job, base.job]] : []),
    ...names,
  ];
  /** @param {{currentTarget: HTMLSelectElement}} event */
  function chooseJob({ currentTarget: { value } }) {
    const isOwn = value === health.job;
    const attempt = health.attempt > 1 ? health.attempt - 1 : health.attempts;
    change({ base: isOwn ? null : value, base_attempt: isOwn ? attempt : null });
  }
  /** @param {{currentTarget: HTMLSelectElement}} event */
  const chooseAttempt = (event) => change({ base_attempt: event.currentTarget.value });
  const swapped =
    compared &&
    jobUrl(compared.job, {
      team: health.team,
      attempt: compared.attempt,
      view: "compare",
      base: health.job,
      base_attempt: health.attempt,
    });
  const narrow = { maxWidth: "min(100%, 420px)" };
  return html`<div class="title">
    <span class="muted">Compare with</span>
    <select aria-label="Job to compare with" style=${narrow} value=${base?.job ?? ""} onChange=${chooseJob}>
      ${!base && html`<option value="">${choices.length ? "Choose a job" : "No other job yet"}</option>`}
      ${choices.map(([job, text]) => html`<option key=${job} value=${job}>${text}</option>`)}
    </select>
    ${
      compared &&
      (attempts.length > 1 || compared.job === health.job) &&
      html`<select aria-label="Attempt to compare with" style=${narrow} value=${compared.attempt} onChange=${chooseAttempt}>
        ${attempts.map((one) => html`<option key=${one.attempt} value=${one.attempt}>${`Attempt ${one.attempt} (${particulars(one)})`}</option>`)}
      </select>`
    }
    ${swapped && html`<a href=${swapped}>Swap the two</a>`}
  </div>`;
}
