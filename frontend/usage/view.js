/** What one job ran and lost, over all its attempts and in each. */

import { changedUrl } from "../address.js";
import { getPart, usePoll } from "../api.js";
import { plural } from "../format.js";
import { Card, Empty, html, Progress } from "../ui.js";
import { Definitions, HoursTable, Totals } from "./hours.js";

/** @import { AttemptHours, JobUsage } from "../types.js" */

/** @param {AttemptHours} row */
const nameOf = ({ attempt }) =>
  html`<a href=${changedUrl({ attempt, view: "findings" })}>Attempt ${attempt}</a>`;

/** @param {import("../job/page.js").ViewProps} props */
export function UsageView({ health }) {
  const { data, failure } = usePoll(
    /** @returns {Promise<JobUsage>} */
    () => getPart(health, "usage"),
    [],
    { everyMs: 5000 },
  );
  if (!data) return html`<${Progress} ...${{ data, failure }} what="the usage" />`;
  if (data.attempts.length === 0) {
    return html`<${Card} title="Usage"><${Empty}>Imported files do not tell how long a job ran.<//><//>`;
  }
  return html`
    <${Totals} hours=${data} />
    <${Card} title="Attempts" note="Rank-hours of ${plural(data.attempts.length, "attempt")}">
      <${HoursTable} label="Attempts' usage" heading="Attempt" rows=${data.attempts} nameOf=${nameOf} />
    <//>
    <${Definitions} />
  `;
}
