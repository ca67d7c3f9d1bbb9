/** A finding: what happened, what to do, and the evidence. */

import { formatDuration, formatMoment, nameCall, nameRanks, spaced } from "../format.js";
import { Facts, html } from "../ui.js";
import { Evidence } from "./evidence.js";

/** @import { Finding } from "../types.js" */

/** The kinds that slow a job without stopping it. */
const MILD_KINDS = ["busy", "straggler", "leak"];

/** @param {Finding} finding @returns {[string, unknown][]} */
function factsOf(finding) {
  const { culprits, waiting, open } = finding;
  const { stuck_s, timeout_in_s } = finding.evidence;
  return [
    [culprits.length > 1 ? "Culprits" : "Culprit", culprits.length ? nameRanks(culprits) : null],
    ["Waiting", waiting.length ? nameRanks(waiting) : null],
    ["Operation", nameCall(finding)],
    ["Group", finding.group],
    ["Stuck for", stuck_s ? formatDuration(stuck_s) : null],
    ["Timeout in", open && timeout_in_s && timeout_in_s > 0 ? formatDuration(timeout_in_s) : null],
  ];
}

/** @param {{finding: Finding}} props */
function Explanation({ finding }) {
  return html`
    <p class="advice"><strong>What to do.</strong> ${finding.advice}</p>
    <${Facts} pairs=${factsOf(finding)} />
    <${Evidence} evidence=${finding.evidence} culprits=${finding.culprits} />
  `;
}

/** @param {{finding: Finding}} props */
export function OpenFinding({ finding }) {
  const tone = MILD_KINDS.includes(finding.kind) ? "warn" : "bad";
  return html`<article class="card verdict ${tone}" data-kind=${finding.kind}>
    <p class="kicker">
      <span class="kind">${spaced(finding.kind)}</span>
      <span class="muted">found ${formatMoment(finding.opened_us)}</span>
    </p>
    <h2>${finding.summary}</h2>
    <${Explanation} finding=${finding} />
  </article>`;
}

/** @param {{finding: Finding}} props */
function ClosedFinding({ finding }) {
  const openS = ((finding.closed_us ?? finding.opened_us) - finding.opened_us) / 1e6;
  return html`<details class="closed">
    <summary>
      <span class="kind">${spaced(finding.kind)}</span> ${finding.summary}${" "}
      <span class="muted unbroken">
        ${formatMoment(finding.opened_us)}, open for ${formatDuration(openS)}
      </span>
    </summary>
    <${Explanation} finding=${finding} />
  </details>`;
}

/** @param {{findings: Finding[]}} props */
export function ClosedFindings({ findings }) {
  if (findings.length === 0) return null;
  const newestFirst = [...findings].sort((a, b) => b.opened_us - a.opened_us);
  return html`<section class="card" aria-label="Closed findings">
    <header><h2>Closed findings</h2></header>
    ${newestFirst.map((finding) => html`<${ClosedFinding} key=${finding.id} finding=${finding} />`)}
  </section>`;
}
