/** The panels of a finding's evidence. Each kind of finding has some of them. */

import {
  formatCount,
  formatDuration,
  formatRanks,
  formatShare,
  nameRanks,
  plural,
  spaced,
} from "../format.js";
import { code, Fields, html, meter, rankLink, Table, wrappable } from "../ui.js";
import { useMemo } from "../vendor/hooks.js";
import { compareCalls } from "./calls.js";
import { HardwareTable } from "./hardware.js";
import { WaitPicture } from "./picture.js";
import { Exception, Stack, stackCaption, Threads } from "./stack.js";
import { waitGraph } from "./waits.js";

/** @import { Call, Culprit, Finding, Lateness, Leak, LogLine, SharedStack, Split } from "../types.js" */

/** A picture with more columns than this takes the card's whole width. */
const NARROW_COLUMNS = 3;

/** @param {string} title @param {unknown} body @param {{note?: string, wide?: boolean}} [how] */
function panel(title, body, { note, wide } = {}) {
  return html`<section key=${title} class="panel ${wide ? "wide" : ""}" aria-label=${title}>
    <header><h3>${title}</h3><span class="caption">${note}</span></header>
    ${body}
  </section>`;
}

/** @param {Culprit} culprit */
function culpritPanel({ rank, site, stack, stack_source, error, thread, threads, omitted_threads }) {
  const frames = !error?.traceback && stack?.length ? stack : null;
  return panel(
    `${error ? "Exception" : "Stack"} of rank ${rank}`,
    html`${error && html`<${Exception} error=${error} />`}
    ${frames && html`<${Threads} ...${{ frames, site, thread, threads, omitted_threads }} />`}`,
    { note: frames ? stackCaption(stack_source) : "" },
  );
}

/** @param {LogLine[]} lines */
function linesPanel(lines) {
  /** @param {LogLine} one */
  const row = ({ file, line, text }) =>
    html`<div class="cited"><span class="muted">${file}:${line}</span>${text}</div>`;
  const body = html`<div class="stack">${lines.map(row)}</div>`;
  return panel("The lines that show it", body, { wide: true });
}

/** @param {Culprit[]} ranks */
function ranksPanel(ranks) {
  /** @param {Culprit} one */
  const cells = (one) => [rankLink(one.rank), one.host, one.state, code(one.site)];
  const headings = ["Rank", "Host", "State", "Line"];
  const table = { label: "Ranks involved", headings, rows: ranks, cells, limit: 4 };
  return panel("Ranks involved", html`<${Table} ...${table} />`);
}

/** The sides in columns, with the fields on which they differ marked. @param {Call[]} calls @param {number[]} culprits */
function callsPanel(calls, culprits) {
  const blamed = new Set(culprits);
  const guilty = calls.map((call) => call.ranks.every((rank) => blamed.has(rank)));
  const fields = compareCalls(calls);
  /** @param {(typeof fields)[number]} field */
  const cells = ({ name, values, differ }) => [
    differ
      ? html`<strong class="unbroken">${name} ≠</strong>`
      : html`<span class="muted">${name}</span>`,
    ...values.map((value, at) =>
      differ ? html`<mark class=${guilty[at] ? "bad" : "good"}>${wrappable(value)}</mark>` : wrappable(value),
    ),
  ];
  const headings = ["", ...calls.map((call) => nameRanks(call.ranks))];
  const table = html`<${Table} label="Calls" rows=${fields} ...${{ headings, cells }} />`;
  const title = calls.length > 1 ? "The calls, side by side" : "The call";
  return panel(title, table, { wide: calls.length > 3 });
}

/** @param {SharedStack[]} stacks */
function stacksFold(stacks) {
  /** @param {SharedStack} one */
  const group = ({ ranks, site, frames }) =>
    panel(nameRanks(ranks), html`<${Stack} frames=${frames} site=${site} />`);
  return html`<details class="fold">
    <summary>All ranks by stack (${plural(stacks.length, "stack")})</summary>
    <div class="evidence">${stacks.map(group)}</div>
  </details>`;
}

/** @param {Split[]} rows */
function splitsPanel(rows) {
  const headings = ["From rank", "To rank", "#Sent", "#Expected", "#Difference"];
  /** @param {Split} split */
  const cells = ({ sender, receiver, sent, expected, surplus }) => [
    rankLink(sender),
    rankLink(receiver),
    ...[sent, expected].map((elements) => (elements == null ? "–" : formatCount(elements))),
    (surplus > 0 ? "+" : "−") + formatCount(Math.abs(surplus)),
  ];
  const table = html`<${Table} label="Splits" ...${{ headings, rows, cells }} />`;
  return panel("Splits that disagree", table, { note: "In elements" });
}

/** @param {Leak[]} rows */
function leaksPanel(rows) {
  const headings = ["Ranks", "What", "Made at", "#Count", "#Growth a minute"];
  /** @param {Leak} leak */
  const cells = (leak) => [
    formatRanks(leak.ranks),
    spaced(leak.what),
    code(leak.site),
    formatCount(leak.count),
    leak.per_minute === null ? null : formatCount(leak.per_minute),
  ];
  return panel("What leaks", html`<${Table} label="Leaks" ...${{ headings, rows, cells }} />`);
}

/** @param {Lateness[]} rows */
function latenessPanel(rows) {
  const headings = [
    "Rank",
    "Group",
    "#Late by",
    "#Share of the job's time",
    "#In garbage collection",
  ];
  /** @param {Lateness} late */
  const cells = (late) => [
    rankLink(late.rank),
    late.group,
    formatDuration(late.late_ms / 1e3),
    meter(late.share),
    formatShare(late.gc_share),
  ];
  return panel("Who is late", html`<${Table} label="Lateness" ...${{ headings, rows, cells }} />`);
}

/** @param {string} title @param {Record<string, string>} [values] */
function pairsPanel(title, values = {}) {
  const pairs = Object.entries(values).map(([name, value]) => [name, code(value)]);
  return pairs.length > 0 && panel(title, html`<${Fields} layout="list" pairs=${pairs} />`);
}

/** @param {{finding: Finding}} props */
export function Evidence({ finding }) {
  const { evidence, culprits } = finding;
  const { ranks = [], calls = [], stacks = [], leaks = [], lateness = [] } = evidence;
  const graph = useMemo(() => waitGraph(finding), [finding]);
  const cycle = graph.arrows.some((arrow) => arrow.inCycle);
  const told = ranks.find((one) => one.error) ?? ranks.find((one) => one.stack?.length);
  const panels = [
    evidence.hardware?.length &&
      panel("What the hosts reported", html`<${HardwareTable} entries=${evidence.hardware} />`, {
        wide: true,
      }),
    evidence.lines?.length && linesPanel(evidence.lines),
    evidence.splits?.length && splitsPanel(evidence.splits),
    // Uneven calls rightly differ in their totals.
    calls.length > 0 && !evidence.splits && callsPanel(calls, culprits),
    leaks.length > 0 && leaksPanel(leaks),
    lateness.length > 0 && latenessPanel(lateness),
    told && culpritPanel(told),
    graph.arrows.length > 0 &&
      panel("Who waits for whom", html`<${WaitPicture} graph=${graph} />`, {
        note: cycle ? "A cycle: none of them can go on" : "",
        wide: graph.columns.length > NARROW_COLUMNS,
      }),
    new Set(ranks.map(({ host, state, site }) => [host, state, site].join())).size > 1 &&
      ranksPanel(ranks),
    evidence.ras &&
      panel(
        "What NCCL's RAS says",
        evidence.ras.map((line) => html`<div>${code(line)}</div>`),
      ),
    pairsPanel("Settings", evidence.settings),
    pairsPanel("What the hosts' names resolve to", evidence.addresses),
  ].filter(Boolean);
  return html`${panels.length > 0 && html`<div class="evidence">${panels}</div>`}
  ${stacks.length > 0 && stacksFold(stacks)}`;
}
