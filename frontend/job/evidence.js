/** The panels of a finding's evidence. Each kind of finding has some of them. */

import {
  formatCount,
  formatDuration,
  formatRanks,
  formatShare,
  nameCall,
  nameRanks,
  plural,
  spaced,
} from "../format.js";
import { code, Facts, html, Table } from "../ui.js";

/** @import { Call, Culprit, Evidence, Wait } from "../types.js" */

const INNERMOST_FRAMES = 8;
const CULPRITS_UNFOLDED = 2;
const LIBRARY_FOLDER = /^.*\/(?:site-packages|dist-packages|lib\/python[\d.]+t?)\//;

/** @param {string} title @param {unknown} body */
function panel(title, body) {
  return html`<section class="panel" aria-label=${title}><h3>${title}</h3>${body}</section>`;
}

/**
 * Outermost first, like a traceback. Frames far above the user's own line are folded.
 * @param {{frames: string[], site: string | null}} props
 */
function Stack({ frames, site }) {
  const own = site ? frames.findLastIndex((frame) => frame.endsWith(site)) : -1;
  const cut = Math.max(0, Math.min(frames.length - INNERMOST_FRAMES, own < 0 ? Infinity : own));
  const lines = frames.map(
    (frame, at) =>
      html`<div class=${at === own && "own"} title=${frame}>${frame.replace(LIBRARY_FOLDER, "")}</div>`,
  );
  return html`<div class="stack">
    ${
      cut > 0 &&
      html`<details><summary>${plural(cut, "outer frame")}</summary>${lines.slice(0, cut)}</details>`
    }
    ${lines.slice(cut)}
  </div>`;
}

/** @param {Culprit} culprit */
function culpritPanel({ rank, host, pid, state, site, step, stack, stack_source, error }) {
  const pairs = [
    ["Host", host],
    ["PID", pid || null],
    ["State", state && spaced(state)],
    ["Step", step || null],
    ["Line", code(site || error?.site)],
  ];
  const source = stack_source === "inside" ? "from inside the process" : `by ${stack_source}`;
  return panel(
    `Rank ${rank}`,
    html`<${Facts} pairs=${pairs} />
      ${
        error &&
        html`<p class="exception">${error.type}: ${error.message}</p>
        ${error.traceback && html`<div class="stack traceback"><pre>${error.traceback}</pre></div>`}`
      }
      ${
        !error?.traceback &&
        !!stack?.length &&
        html`<${Stack} frames=${stack} site=${site} />
        <p class="caption">Innermost call last${stack_source && `, taken ${source}`}.</p>`
      }`,
  );
}

/** @type {[string, (call: Call) => string | number | null][]} */
const CALL_FIELDS = [
  ["Operation", (call) => call.op],
  ["Group", (call) => call.group],
  ["Number", (call) => call.seq],
  ["Type", (call) => call.dtype],
  ["Elements", (call) => (call.count == null ? null : formatCount(call.count))],
  ["Shape", (call) => (call.shape?.length ? `[${call.shape.join(", ")}]` : null)],
  ["Reduction", (call) => call.reduction],
  ["Root or peer", (call) => call.peer],
  ["Call site", (call) => call.site || null],
];

/** The sides in columns, with the fields on which they differ marked. @param {Call[]} calls */
function callsPanel(calls) {
  const rows = CALL_FIELDS.flatMap(([name, read]) => {
    const values = calls.map((call) => read(call) ?? "–");
    const differ = new Set(values).size > 1;
    if (!differ && values[0] === "–") return [];
    const cells = values.map((value) => (differ ? html`<mark>${value}</mark>` : value));
    return [[differ ? html`<strong class="unbroken">${name} ≠</strong>` : name, ...cells]];
  });
  const headings = ["", ...calls.map((call) => nameRanks(call.ranks))];
  return panel("The calls", html`<${Table} label="Calls" ...${{ headings, rows }} />`);
}

/** @param {Wait[]} chain @param {number[]} culprits */
function chainPanel(chain, culprits) {
  const guilty = new Set(culprits);
  /** @param {number[]} ranks */
  const chip = (ranks) =>
    html`<span class="chip ${ranks.every((rank) => guilty.has(rank)) ? "bad" : "calm"}">
      ${nameRanks(ranks)}
    </span>`;
  const links = chain.map(
    (wait) => html`<li>
      ${chip(wait.ranks)} ${wait.ranks.length === 1 ? " waits" : " wait"}
      ${wait.waits_for?.length > 0 && html` for ${chip(wait.waits_for)}`}
      <div class="muted">
        in ${nameCall(wait)}${wait.group && ` of group ${wait.group}`}
        ${wait.site && html`, at ${code(wait.site)}`}
      </div>
    </li>`,
  );
  return panel("Who waits for whom", html`<ol class="chain">${links}</ol>`);
}

/** @param {NonNullable<Evidence["stacks"]>} stacks */
function stacksPanel(stacks) {
  const groups = stacks.map(
    ({ ranks, site, frames }) => html`<details>
      <summary>${nameRanks(ranks)}${site && html` at ${code(site)}`}</summary>
      <${Stack} frames=${frames} site=${site} />
    </details>`,
  );
  return panel("Ranks by stack", groups);
}

/** @param {NonNullable<Evidence["leaks"]>} leaks */
function leaksPanel(leaks) {
  const headings = ["Ranks", "What", "Made at", "Count", "Growth a minute"];
  const rows = leaks.map((leak) => [
    formatRanks(leak.ranks),
    spaced(leak.what),
    code(leak.site),
    formatCount(leak.count),
    formatCount(leak.per_minute),
  ]);
  return panel("What leaks", html`<${Table} label="Leaks" ...${{ headings, rows }} />`);
}

/** @param {NonNullable<Evidence["lateness"]>} lateness */
function latenessPanel(lateness) {
  const headings = ["Rank", "Group", "Late by", "Share of the job's time", "In garbage collection"];
  const rows = lateness.map((late) => [
    late.rank,
    late.group,
    formatDuration(late.late_ms / 1e3),
    formatShare(late.share),
    formatShare(late.gc_share),
  ]);
  return panel("Who is late", html`<${Table} label="Lateness" ...${{ headings, rows }} />`);
}

/** @param {{evidence: Evidence, culprits: number[]}} props */
export function Evidence({ evidence, culprits }) {
  const { ranks = [], calls = [], chain = [], stacks = [], leaks = [], lateness = [] } = evidence;
  const settings = Object.entries(evidence.settings ?? {});
  const folded = ranks.slice(CULPRITS_UNFOLDED);
  const culpritColumn = [
    ...ranks.slice(0, CULPRITS_UNFOLDED).map(culpritPanel),
    folded.length > 0 &&
      html`<details>
        <summary>${plural(folded.length, "more rank")}</summary>
        <div class="column">${folded.map(culpritPanel)}</div>
      </details>`,
  ];
  const jobColumn = [
    calls.length > 0 && callsPanel(calls),
    leaks.length > 0 && leaksPanel(leaks),
    lateness.length > 0 && latenessPanel(lateness),
    chain.length > 0 && chainPanel(chain, culprits),
    stacks.length > 0 && stacksPanel(stacks),
    settings.length > 0 && panel("Settings", html`<${Facts} pairs=${settings} />`),
  ];
  const columns = [culpritColumn, jobColumn].filter((column) => column.some(Boolean));
  if (columns.length === 0) return null;
  return html`<div class="evidence">
    ${columns.map((column) => html`<div class="column">${column}</div>`)}
  </div>`;
}
