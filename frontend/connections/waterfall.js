/** Each rank's phases of connecting, on one axis of time. */

import { formatClock, formatDuration } from "../format.js";
import { html, More, rankLink } from "../ui.js";
import { useState } from "../vendor/hooks.js";
import { brokenAxis, busyStretches } from "./axis.js";
import { PHASES } from "./phases.js";

/** @import { Connection } from "../types.js" */
/** @typedef {{rank: number, own: Connection[], totalMs: number, trouble: string}} Row */

export const ROWS_SHOWN = 24;
const MAX_BARS_A_ROW = 200;
/** A narrower bar has no label. The style sheet hides those that still do not fit. */
const LABELLED_SHARE = 0.02;
/** @type {Record<string, string>} */
const TROUBLES = { failed: "failed", started: "unfinished", unknown: "never finished" };

/** @param {number} share */
const percent = (share) => `${100 * share}%`;

/** Phases can enclose each other, and that time counts once. @param {Connection[]} own */
const coveredMs = (own) =>
  busyStretches(own).reduce((sum, one) => sum + one.endUs - one.startUs, 0) / 1e3;

/** @param {Connection[]} connections @param {number[]} absent @returns {Row[]} */
function rowsOf(connections, absent) {
  const byRank = Map.groupBy(connections, (one) => one.rank);
  const missing = new Set(absent);
  return [...new Set([...absent, ...byRank.keys()])].map((rank) => {
    const own = byRank.get(rank) ?? [];
    const state = Object.keys(TROUBLES).find((name) => own.some((one) => one.state === name));
    const trouble = missing.has(rank) ? "not arrived" : TROUBLES[state ?? ""];
    return { rank, own, trouble, totalMs: coveredMs(own) };
  });
}

/** @param {Connection} one */
function describe({ phase, group, state, started_us, duration_ms, error }) {
  const what = `${PHASES[phase].label}${group === null ? "" : ` of group ${group}`}`;
  const took = `${formatDuration(duration_ms / 1e3)} from ${formatClock(started_us, 3)}`;
  return [what, took, TROUBLES[state], error].filter(Boolean).join("\n");
}

/** @param {{connections: Connection[], absent: number[], last: number[], hostOf: (rank: number) => string | null}} props */
export function Waterfall({ connections, absent, last, hostOf }) {
  const [limit, setLimit] = useState(ROWS_SHOWN);
  // A finger cannot hover, so a tap on a bar writes its description below the row.
  const [chosen, setChosen] = useState({ rank: -1, text: "" });
  const rows = rowsOf(connections, absent);
  const slowest = rows.reduce((most, row) => (row.totalMs > most.totalMs ? row : most));
  /** @param {Row} row */
  const urgency = ({ rank, trouble }) =>
    ({ "not arrived": 4, failed: 3 })[trouble] ?? (trouble ? 2 : Number(last.includes(rank)));
  const many = rows.length > ROWS_SHOWN;
  rows.sort((a, b) => (many ? urgency(b) - urgency(a) || b.totalMs - a.totalMs : a.rank - b.rank));
  const { stretches, endUs, perUs, shareAt } = brokenAxis(connections);

  /** @param {Connection} one */
  function bar(one) {
    const width = one.duration_ms * 1e3 * perUs;
    const named = one.group !== null && html`<span>group ${one.group} · </span>`;
    const style = `left:${percent(shareAt(one.started_us))}; width:${percent(width)}; --phase:var(${PHASES[one.phase].colour})`;
    return html`<i class=${one.state === "completed" ? "" : "hatched"} data-phase=${one.phase} style=${style} title=${describe(one)}
      onClick=${() => setChosen({ rank: one.rank, text: describe(one) })}>
      ${width > LABELLED_SHARE && html`<span>${named}${formatDuration(one.duration_ms / 1e3)}</span>`}
    </i>`;
  }
  const bands = stretches.map(
    ({ left, width }) => html`<b style="left:${percent(left)}; width:${percent(width)}" />`,
  );

  /** @param {Row} row */
  function line(row) {
    const { rank, own, totalMs, trouble } = row;
    const remark =
      rows.length > 1 && (row === slowest ? "slowest" : last.includes(rank) && "came last");
    const bars = own.toSorted((a, b) => b.duration_ms - a.duration_ms).slice(0, MAX_BARS_A_ROW);
    return html`<li key=${rank} data-rank=${rank}>
      ${rankLink(rank)}
      <span class="muted clipped">${own[0]?.host ?? hostOf(rank)}</span>
      <div class="track">${bands}${bars.map(bar)}</div>
      <span class="number">${own.length ? formatDuration(totalMs / 1e3) : "–"}</span>
      <span>
        ${trouble ? html`<span class="tag bad">${trouble}</span>` : remark && html`<span class="tag warn">${remark}</span>`}
      </span>
      ${chosen.rank === rank && html`<p class="caption">${chosen.text.replaceAll("\n", " · ")}</p>`}
    </li>`;
  }
  return html`
    <ol class="waterfall">
      <li class="ruler" aria-hidden="true">
        <div class="track">
          ${stretches.map(({ startUs, left, width }) => html`<span style="left:${percent(left)}; width:${percent(width)}"><time>${formatClock(startUs, width > 0.1 ? 3 : 0)}</time></span>`)}
          ${stretches[stretches.length - 1].width > 0.25 && html`<span class="end">${formatClock(endUs, 3)}</span>`}
        </div>
        <span class="number">Total</span>
      </li>
      ${rows.slice(0, limit).map(line)}
    </ol>
    <${More} left=${rows.length - limit} onClick=${() => setLimit(2 * limit + 100)} />
  `;
}
