/** A finding: what happened, where, what to do, and the evidence. */

import {
  formatCount,
  formatDuration,
  formatMoment,
  formatRanks,
  plural,
  spaced,
} from "../format.js";
import { CopyButton, hasEnded, html, rankLink, wrappable } from "../ui.js";
import { answersOf, toneOf } from "./answers.js";
import { Evidence } from "./evidence.js";
import { KillNote } from "./kill.js";
import { reportOf } from "./report.js";

/** @import { Finding, Health } from "../types.js" */
/** @typedef {{health: Health, finding: Finding, hostOf: (rank: number) => string | null}} Props */

/** @param {string} name @param {unknown} value @param {unknown} [detail] */
const answer = (name, value, detail) =>
  html`<div data-answer=${name}>
    <dt>${name}</dt>
    <dd>${value}${detail && html` <small>${detail}</small>`}</dd>
  </div>`;

/** @param {string[]} all */
const others = (all) =>
  all.length > 1 &&
  (all.length === 2 ? `and ${all[1]}` : `and ${formatCount(all.length - 1)} more`);

/** Whether the ranks are expected to go on. @param {Finding} finding */
const isPause = ({ category, halts }) => category === "pause" && !halts;

/** @param {Omit<Props, "health">} props */
export function Answers({ finding, hostOf }) {
  const { culprits } = finding;
  const { hosts, sites, only, runsOn } = answersOf(finding, hostOf);
  const [, line, within] = /^(.*?)(?: (in .*))?$/s.exec(sites[0] ?? "") ?? [];
  const who = isPause(finding) ? "Busy rank" : "Culprit";
  const several =
    culprits.length > 4 ? plural(culprits.length, "rank") : `ranks ${formatRanks(culprits)}`;
  return html`<dl class="answers">
    ${culprits.length === 0 && answer("Culprit", "No single rank")}
    ${culprits.length === 1 && answer(who, rankLink(culprits[0]), !runsOn && only?.state)}
    ${culprits.length > 1 && answer(`${who}s`, several, culprits.length > 4 && formatRanks(culprits))}
    ${hosts.length > 0 && answer("Host", hosts[0], only?.pid ? `pid ${only.pid}` : others(hosts))}
    ${line && answer("Line", wrappable(line), [within, others(sites)].filter(Boolean).join(", "))}
    <div class="advice">
      <dt>What to do</dt>
      <dd>${finding.advice}</dd>
    </div>
  </dl>`;
}

/** @param {Props} props */
function circumstances({ health, finding }) {
  const { open, began_us, lasted_s, waiting } = finding;
  const { stuck_s, timeout_in_s, cut_short } = finding.evidence;
  const running = open && !hasEnded(health);
  return [
    !health.imported && `began ${formatMoment(began_us)}`,
    lasted_s && `${cut_short ? "lasted" : "recovered after"} ${formatDuration(lasted_s)}`,
    cut_short && `still open when ${cut_short}`,
    open && stuck_s && `${isPause(finding) ? "paused" : "stuck"} for ${formatDuration(stuck_s)}`,
    waiting.length && `${plural(waiting.length, "rank")} held up`,
    running && timeout_in_s && `the framework times out in ${formatDuration(timeout_in_s)}`,
  ].filter(Boolean);
}

/** @param {Props} props */
export function FindingCard(props) {
  const { health, finding, hostOf } = props;
  const tone = finding.open ? toneOf(finding) : "calm";
  return html`<article class="card verdict ${tone}" data-kind=${finding.kind}>
    <header>
      <span class="tag">${spaced(finding.kind)}</span>
      <span class="muted">${circumstances(props).join(" · ")}</span>
      <div class="tools">
        <${CopyButton} label="Copy report" text=${() => reportOf(health, finding, hostOf)} />
      </div>
    </header>
    <h2>${finding.summary}</h2>
    <${Answers} ...${props} />
    <${KillNote} health=${health} finding=${finding} />
    <${Evidence} finding=${finding} />
  </article>`;
}
