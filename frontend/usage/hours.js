/** Rank-hours run and lost: the totals, and a table with a row for each job or attempt. */

import { formatCount, formatFigure, formatShare, spaced } from "../format.js";
import { Card, Fields, html, meter, Table } from "../ui.js";

/** @import { JobUsage } from "../types.js" */
/** @typedef {Omit<JobUsage, "job" | "team" | "attempts">} Hours */

const CAUSES = /** @type {const} */ (["hangs", "restarts", "stragglers"]);

/** @param {number} hours */
const formatHours = (hours) => (hours >= 100 ? formatCount(hours) : formatFigure(hours));

/** @param {Hours} hours */
const lostShare = ({ rank_hours, lost_rank_hours }) => lost_rank_hours / (rank_hours || 1);

/** @param {{hours: Hours}} props */
export function Totals({ hours }) {
  const lost = html`${formatHours(hours.lost_rank_hours)} <small>${formatShare(lostShare(hours))}</small>`;
  /** @type {[string, unknown][]} */
  const pairs = [
    ["Rank-hours run", formatHours(hours.rank_hours)],
    ["Lost", lost],
  ];
  for (const cause of CAUSES) pairs.push([`To ${cause}`, formatHours(hours.by_cause[cause] ?? 0)]);
  const kinds = Object.entries(hours.by_kind);
  /** @param {[string, number]} row */
  const cells = ([kind, each]) => [
    spaced(kind),
    formatHours(each),
    meter(each / hours.lost_rank_hours),
  ];
  return html`<${Fields} layout="tiles" pairs=${pairs} />
    ${
      kinds.length > 0 &&
      html`<${Card} title="Lost by kind">
        <${Table} label="Kinds" headings=${["Kind", "#Rank-hours", "#Of all lost"]} rows=${kinds} cells=${cells} />
      <//>`
    }`;
}

/**
 * @template {Hours} Row
 * @param {{label: string, heading: string, rows: Row[], nameOf: (row: Row) => unknown}} props
 */
export function HoursTable({ label, heading, rows, nameOf }) {
  /** @param {Row} row */
  const cells = (row) => [
    nameOf(row),
    formatHours(row.rank_hours),
    formatHours(row.lost_rank_hours),
    formatShare(lostShare(row)),
    ...CAUSES.map((cause) => (row.by_cause[cause] ? formatHours(row.by_cause[cause]) : null)),
  ];
  const headings = [heading, "#Run", "#Lost", "#Share", "#Hangs", "#Restarts", "#Stragglers"];
  return html`<div class="hours"><${Table} ...${{ label, headings, rows, cells }} /></div>`;
}

export const Definitions = () =>
  html`<p class="caption">
    A hang costs all ranks from its start. A restart costs them from the failed attempt's end to the
    next one's first step, and a straggler its share of their time. Steps that are repeated since
    the last checkpoint are not counted.
  </p>`;
