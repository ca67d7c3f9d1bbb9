/** What all jobs ran and lost in a period. */

import { change, jobUrl, wholeNumber } from "../address.js";
import { getJson, nowUs, usePoll } from "../api.js";
import { plural } from "../format.js";
import { Card, Empty, html, Progress, Segments, useTitle } from "../ui.js";
import { Definitions, HoursTable, Totals } from "./hours.js";

/** @import { JobHours, Usage } from "../types.js" */

const DAY_US = 86_400e6;
/** @type {[string, string][]} */
const PERIODS = [
  ["1", "24 h"],
  ["7", "7 days"],
  ["30", "30 days"],
  ["365", "Year"],
];

/** @param {JobHours} row */
function nameOf({ job, team, attempts }) {
  const name = job === null ? "Deleted jobs" : html`<a href=${jobUrl(job, { team, view: "usage" })}>${job}</a>`;
  const remarks = [team, attempts > 1 && plural(attempts, "attempt")].filter(Boolean);
  return html`${name}<small>${remarks.join(" · ")}</small>`;
}

/** @param {{query: URLSearchParams}} props */
export function UsagePage({ query }) {
  const days = wholeNumber(query, "days") || 7;
  const { data, failure } = usePoll(
    /** @returns {Promise<Usage>} */
    () => getJson("/usage", { since_us: Math.max(0, Math.round(nowUs() - days * DAY_US)) }),
    [days],
    { everyMs: 5000, vital: true },
  );
  useTitle("Usage");
  const cut = data && data.total_jobs > data.jobs.length ? `; the ${data.jobs.length} that lost most` : "";
  return html`
    <div class="title">
      <h1>Usage</h1>
      <span class="muted">The last ${days === 1 ? "24 hours" : plural(days, "day")}</span>
      <div class="tools">
        <${Segments} label="Period" choices=${PERIODS} value=${String(days)}
          onChoose=${(/** @type {string} */ chosen) => change({ days: chosen })} />
      </div>
    </div>
    <${Progress} ...${{ data, failure }} what="the usage" />
    ${data?.total_jobs === 0 && html`<${Card} title="Jobs"><${Empty}>No job ran in this period.<//><//>`}
    ${
      data?.total_jobs
        ? html`<${Totals} hours=${data} />
            <${Card} title="Jobs" note="Rank-hours of ${plural(data.total_jobs, "job")}${cut}">
              <${HoursTable} label="Jobs' usage" heading="Job" rows=${data.jobs} nameOf=${nameOf} />
            <//>
            <${Definitions} />`
        : null
    }
  `;
}
