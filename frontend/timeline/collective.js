/** The selected collective on every member: when each arrived, how long it took, and what it passed. */

import { change } from "../address.js";
import { getPart, usePoll } from "../api.js";
import {
  formatBandwidth,
  formatData,
  formatDuration,
  nameCall,
  nameRanks,
  plural,
} from "../format.js";
import { icon } from "../icons.js";
import { useKeys } from "../keys.js";
import { parseRanks } from "../rank_sets.js";
import { Card, code, Empty, Fields, html, Progress, rankLink, Table } from "../ui.js";
import { useLayoutEffect, useRef } from "../vendor/hooks.js";
import { writeSelection } from "./selection.js";
import { isMessage, lookOfOp } from "./spans.js";

/** @import { Collective, Health, Member } from "../types.js" */

const MEMBERS_SHOWN = 16;
/** @type {Record<string, string>} */
const STATES = { started: "so far", enqueued: "queued" };
const CLOCKS = {
  shared: null,
  ends: "Hosts' clocks are set so that the members end together",
  estimated: "Arrivals on different hosts are only as exact as their clocks",
};
const HEADINGS = [
  "Rank",
  "Host",
  "Waiting and transfer",
  "#Arrived",
  "#Waited",
  "#Took",
  "Arguments",
  "Call site",
];

/** @param {number | null} us */
const duration = (us) => (us === null ? null : formatDuration(us / 1e6));

/** @param {Omit<Collective["variants"][number], "ranks" | "size">} call @param {string} usualOp */
function argumentsOf(call, usualOp) {
  const { op, shape, reduction, peer } = call;
  const other = peer !== null && `${isMessage({ op: op ?? "" }) ? "peer" : "root"} ${peer}`;
  const data =
    shape && shape.length > 1 ? `[${shape.join(", ")}] × ${call.dtype}` : formatData(call);
  return [op !== usualOp && op, data, reduction, other].filter(Boolean).join(", ");
}

/** @param {{collective: Collective, worldSize: number}} props */
function Members({ collective, worldSize }) {
  const { members, variants, op, size, last_rank } = collective;
  const [absent, unseen, queued] = [collective.absent, collective.unseen, collective.queued].map(
    (set) => parseRanks(set, worldSize) ?? [],
  );
  const wholeUs = Math.max(1, ...members.map((one) => one.arrival_us === null ? 0 : one.arrival_us + one.duration_us));
  /** @param {number} us */
  const percent = (us) => `${(100 * us) / wholeUs}%`;
  const usual = variants.length > 1 && !isMessage({ op }) ? variants[0] : null;
  /** @param {unknown} text @param {boolean} odd */
  const marked = (text, odd) => (odd ? html`<mark class="warn">${text}</mark>` : text);

  /** @param {Member} one */
  function cells(one) {
    const done = one.state === "completed";
    const waitingUs = one.waiting_us ?? 0;
    const { arrival_us: arrivalUs } = one;
    const given = argumentsOf({ ...one, ...{ bytes: 0 } }, op);
    return [
      rankLink(one.rank),
      one.host,
      arrivalUs !== null &&
        html`<span class="arrival">
        <i class="waited" style="margin-left:${percent(arrivalUs)}; width:${percent(waitingUs)}" />
        <i class=${done ? "" : "hatched"}
          style="width:${percent(one.duration_us - waitingUs)}; color:var(${lookOfOp(one.op).colour})" />
      </span>`,
      arrivalUs === null ? "not yet" : arrivalUs ? `+${duration(arrivalUs)}` : "first",
      duration(one.waiting_us),
      html`${duration(one.duration_us)}${!done && html` <span class="muted">${STATES[one.state] ?? one.state}</span>`}`,
      marked(given, usual !== null && given !== argumentsOf(usual, op)),
      marked(code(one.site), usual !== null && one.site !== usual.site),
    ];
  }
  const { algorithm_gb_per_s: algorithm, bus_gb_per_s: bus } = collective;
  const pairs = [
    [
      "Not entered",
      absent.length > 0 &&
        html`<span class="bad toned">${absent.length === 1 ? rankLink(absent[0]) : nameRanks(absent)}</span>`,
    ],
    ["Device has not reached it", queued.length > 0 && nameRanks(queued)],
    ["Members", plural(size, "rank")],
    [
      absent.length + queued.length ? "Last so far" : "Last to arrive",
      members.length - queued.length > 1 &&
        html`${rankLink(last_rank)} <small>${duration(collective.spread_us)} after the first</small>`,
    ],
    ["Data", members.length > 0 && !usual && formatData(members[0])],
    ["Transfer", duration(collective.transfer_us)],
    ["Algorithm bandwidth", algorithm ? formatBandwidth(algorithm) : null],
    ["Bus bandwidth", bus ? formatBandwidth(bus) : null],
    ["Entered, but no event is stored", unseen.length > 0 && nameRanks(unseen)],
  ];
  const differing = variants.map((variant) => [
    nameRanks(parseRanks(variant.ranks, worldSize) ?? []),
    html`${argumentsOf(variant, "")} ${variant.site && html`at ${code(variant.site)}`}`,
  ]);
  const rows = size > MEMBERS_SHOWN ? members : members.toSorted((a, b) => a.rank - b.rank);
  return html`
    <${Fields} pairs=${pairs} />
    ${usual && size > MEMBERS_SHOWN && html`<${Fields} layout="list" pairs=${differing} />`}
    <${Table} label="Members" headings=${HEADINGS} limit=${MEMBERS_SHOWN} ...${{ rows, cells }} />
  `;
}

/**
 * @param {{health: Health, selection: import("./selection.js").Selection}
 *   & ReturnType<typeof import("./stepping.js").useStepping>} props
 */
export function CollectiveCard({ health, selection, step, obstacle }) {
  const { op, seq, group, rank, peer, near_us } = selection;
  const wanted = {
    group,
    seq,
    rank,
    near_us,
    order: "late",
    ...(isMessage({ op }) && { op, peer }),
  };
  const { data, failure } = usePoll(
    /** @returns {Promise<Collective>} */
    () => getPart(health, "collective", wanted),
    [writeSelection(selection)],
    { everyMs: 2000 },
  );
  const missing = failure?.status === 404;
  const holder = useRef(/** @type {HTMLElement | null} */ (null));
  useLayoutEffect(
    () => holder.current?.querySelector("header")?.scrollIntoView({ block: "nearest" }),
    [],
  );

  const close = () => change({ call: null });
  useKeys({ Escape: close });
  const tools = html`
    <strong role="status">${obstacle}</strong>
    <button class="quiet" aria-label="Previous collective" onClick=${() => step(-1, "group")}>${icon("left")}</button>
    <button class="quiet" aria-label="Next collective" onClick=${() => step(1, "group")}>${icon("right")}</button>
    <button class="quiet" aria-label="Clear the selection" onClick=${close}>${icon("close")}</button>
  `;
  const title = `${nameCall(data && !missing ? data : selection)} of group ${group}`;
  const note = [
    (data?.size ?? 0) > MEMBERS_SHOWN && "The latest to arrive come first",
    data && !missing && CLOCKS[data.clock],
  ]
    .filter(Boolean)
    .join(". ");
  return html`<div class="collective" ref=${holder}>
    <${Card} ...${{ title, note, tools }}>
      ${missing ? html`<${Empty}>No event of it is stored.<//>` : html`<${Progress} ...${{ data, failure }} what="this collective" />`}
      ${data && !missing && html`<${Members} collective=${data} worldSize=${health.world_size} />`}
    <//>
  </div>`;
}
