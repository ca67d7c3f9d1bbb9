/** The collective that is selected, as the address holds it. */

import { changedUrl } from "../address.js";
import { isLifecycle, isMark, isMessage } from "./spans.js";

/** @typedef {{op: string, seq: number, rank: number, peer: number | null, near_us: number, group: string}} Selection */
/** @typedef {Pick<import("../types.js").Span, "op" | "seq" | "rank" | "peer" | "group" | "start_us" | "end_us">} Picked */

/** @param {Selection} selection */
export const writeSelection = ({ op, seq, rank, peer, near_us, group }) =>
  [op, seq, rank, peer, near_us, group].join(",");

/** @param {URLSearchParams} query @returns {Selection | null} */
export function selectionOf(query) {
  const match = /^(\w+),(\d+),(\d+),(\d*),(\d+),(.*)$/s.exec(query.get("call") ?? "");
  if (!match) return null;
  const [seq, rank, peer, near_us] = match.slice(2, 6).map(Number);
  return { op: match[1], seq, rank, peer: match[4] ? peer : null, near_us, group: match[6] };
}

/** The `call` parameter that selects a span; null for what has no members. @param {Picked} span */
export function selecting(span) {
  const { op, seq, rank, peer, group, end_us } = span;
  if (!seq || group === null || isMark(span) || isLifecycle(span)) return null;
  return writeSelection({
    op,
    seq,
    rank,
    peer: isMessage(span) ? peer : null,
    near_us: end_us,
    group,
  });
}

/** The timeline, zoomed to a call and with it selected. @param {Picked} span */
export function callUrl(span) {
  const call = selecting(span);
  const marginUs = Math.max(1000, Math.round((span.end_us - span.start_us) / 2));
  const around = { from: span.start_us - marginUs, to: span.end_us + marginUs };
  const view = { view: "timeline", rank: null, ranks: null, op: null, group: span.group };
  return call && changedUrl({ ...view, ...around, call });
}

/** @param {Picked} span @param {Selection} selection */
export function isSelected(span, { op, seq, group, rank, peer }) {
  if (span.seq !== seq || span.group !== group || isMark(span) || isLifecycle(span)) return false;
  if (!isMessage({ op })) return !isMessage(span);
  const [from, to] = span.op === op ? [rank, peer] : [peer, rank];
  return isMessage(span) && span.rank === from && span.peer === to;
}
