/** Moves the selection by keys and buttons. The chart follows, and it stops at the last collective. */

import { address, change, isSameView } from "../address.js";
import { Failure, getPart } from "../api.js";
import { periodOf } from "../period.js";
import { useRef, useState } from "../vendor/hooks.js";
import { selecting, selectionOf, writeSelection } from "./selection.js";
import { isMessage } from "./spans.js";
import { shifted } from "./zoom.js";

/** @import { Stretch } from "../plot.js" */
/** @import { Collective, Health, Span, Timeline } from "../types.js" */
/** @import { Scene } from "./scene.js" */
/** @import { Picked, Selection } from "./selection.js" */

const FIRST_SEARCH_US = 1e6;
const MAX_SEARCHES = 24;
/** So that the selection stops soon after a held key is let go. */
const MAX_WAITING_STEPS = 8;
/** A call nearer than this share to the chart's edge is not in sight. */
const EDGE_SHARE = 0.02;

/** Selects a call, and pans to it if it is out of sight. @param {Picked} span @param {Stretch} stretch */
function show(span, stretch) {
  const { startUs, endUs } = stretch;
  const lengthUs = endUs - startUs;
  const edgeUs = EDGE_SHARE * lengthUs;
  const inSight = span.end_us > startUs + edgeUs && span.start_us < endUs - edgeUs;
  const middleUs = span.start_us + Math.min(span.end_us - span.start_us, 0.8 * lengthUs) / 2;
  const panned = !inSight && shifted(stretch, middleUs - startUs - lengthUs / 2);
  change({ call: selecting(span), ...panned }, { series: "selection" });
}

/**
 * The collective whose number is next, even if the selected rank has not entered it.
 * @param {Health} health @param {Selection} selection @param {number} by
 * @returns {Promise<Picked | null>}
 */
async function neighbourOf(health, { op, seq, group, rank, peer, near_us }, by) {
  if (seq + by < 1) return null;
  const wanted = { group, seq: seq + by, rank, near_us, ...(isMessage({ op }) && { op, peer }) };
  try {
    /** @type {Collective} */
    const found = await getPart(health, "collective", { ...wanted, order: "late", limit: 1 });
    const [{ started_us, enqueued_us, duration_us }] = found.members;
    const start_us = started_us ?? enqueued_us;
    const times = { start_us, end_us: start_us + duration_us };
    return { op: isMessage({ op }) ? op : found.op, seq: found.seq, rank, peer, group, ...times };
  } catch (error) {
    if (error instanceof Failure && error.status === 404) return null;
    throw error;
  }
}

/**
 * The nearest call after a time, or before it. It looks through ever longer windows.
 * @param {Health} health @param {Record<string, string | number | null>} filters
 * @param {{fromUs: number, by: number, isWanted: (span: Span) => boolean}} search
 */
async function searchFrom(health, filters, { fromUs, by, isWanted }) {
  let lengthUs = FIRST_SEARCH_US;
  for (let tries = 0; tries < MAX_SEARCHES; tries++) {
    const [start_us, end_us] = [fromUs, Math.max(0, fromUs + by * lengthUs)].sort((a, b) => a - b);
    /** @type {Timeline} */
    const timeline = await getPart(health, "timeline", { ...filters, start_us, end_us });
    const found = timeline.spans.filter((span) => selecting(span) && isWanted(span));
    if (timeline.heatmap) {
      if (start_us < (timeline.expired_us ?? 0) && lengthUs <= FIRST_SEARCH_US) return null;
      lengthUs = Math.ceil(lengthUs / 8);
      continue;
    }
    if (found.length) return found.sort((a, b) => by * (a.start_us - b.start_us))[0];
    if (by > 0 ? end_us >= timeline.now_us : start_us <= timeline.first_us) return null;
    fromUs += by * lengthUs;
    lengthUs *= 8;
  }
  return null;
}

/** The next call of the selection's group that the chart's filter lets through. @param {Health} health @param {Selection} selection @param {number} by */
async function nextOf(health, selection, by) {
  const op = address.value.query.get("op");
  const neighbour = await neighbourOf(health, selection, by);
  if (neighbour && (!op || neighbour.op === op)) return neighbour;
  // Events may have been dropped in between.
  const { group, rank, peer, seq, near_us } = selection;
  /** @param {Span} span */
  const isWanted = (span) =>
    by * (span.seq ?? 0) > by * seq &&
    (isMessage(selection) ? span.op === selection.op && span.peer === peer : !isMessage(span));
  return searchFrom(health, { group, op, ranks: rank }, { fromUs: near_us, by, isWanted });
}

/** What can be selected among the rows. @param {Scene} scene */
const callsOf = ({ timeline, rowOf, stretch }) =>
  timeline.spans
    .filter((span) => selecting(span) && rowOf.has(span.rank))
    .filter((span) => span.end_us >= stretch.startUs && span.start_us <= stretch.endUs)
    .sort((a, b) => a.start_us - b.start_us);

/** Where to begin: at a hung call, or else at the chart's first or last. @param {Health} health @param {Scene} scene @param {number} by */
async function firstOf(health, scene, by) {
  const calls = callsOf(scene);
  const drawn = calls.find((span) => span.trouble === "hung") ?? calls.at(by > 0 ? 0 : -1);
  if (drawn || !scene.heat) return drawn;
  const { query } = address.value;
  const filters = { group: query.get("group"), op: query.get("op"), ranks: scene.ranks[0] };
  const fromUs = by > 0 ? scene.stretch.startUs : scene.stretch.endUs;
  return searchFrom(health, filters, { fromUs, by, isWanted: () => true });
}

/** The call that is nearest in time on the next row that has any. @param {Scene} scene @param {Selection} selection @param {number} by */
function acrossRows(scene, { rank, near_us, group, seq }, by) {
  /** @param {Span} span */
  const rowsAway = (span) => by * (span.rank - rank);
  /** @param {Span} span */
  const awayUs = (span) =>
    span.group === group && span.seq === seq ? -1 : Math.abs(span.end_us - near_us);
  return callsOf(scene)
    .filter((span) => rowsAway(span) > 0)
    .sort((a, b) => rowsAway(a) - rowsAway(b) || awayUs(a) - awayUs(b))
    .at(0);
}

/** The rank's next call, in any group. @param {Health} health @param {Selection} selection @param {number} by */
function alongRow(health, { rank, near_us, group, seq, op }, by) {
  const { query } = address.value;
  const filters = { group: query.get("group"), op: query.get("op"), ranks: rank };
  /** @param {Span} span */
  const isWanted = (span) =>
    span.group === group && span.op === op && !isMessage(span)
      ? by * (span.seq ?? 0) > by * seq
      : by * span.end_us > by * near_us;
  return searchFrom(health, filters, { fromUs: near_us, by, isWanted });
}

/**
 * `step` moves the selection, and `obstacle` says why the last step went nowhere.
 * @param {Health} health @param {Scene | null} scene
 */
export function useStepping(health, scene) {
  const [stop, setStop] = useState({ call: /** @type {string | null} */ (null), why: "" });
  const newest = useRef({ health, scene, queue: Promise.resolve(), waiting: 0 });
  Object.assign(newest.current, { health, scene });

  /** @param {number} by @param {"group" | "row" | "column"} along */
  async function move(by, along) {
    const { health, scene } = newest.current;
    const before = address.value;
    const selection = selectionOf(before.query);
    const call = selection && writeSelection(selection);
    if (!scene) return;
    try {
      const found = await (!selection
        ? firstOf(health, scene, by)
        : along === "column"
          ? acrossRows(scene, selection, by)
          : (along === "row" ? alongRow : nextOf)(health, selection, by));
      const { query } = address.value;
      if (!isSameView(before, address.value) || query.get("call") !== before.query.get("call")) return;
      if (found) show(found, periodOf(query).zoom ?? scene.stretch);
      const why = `No ${by > 0 ? "later" : "earlier"} one is stored.`;
      setStop({ call, why: found || along === "column" ? "" : why });
    } catch (error) {
      if (!(error instanceof Failure)) throw error;
      setStop({ call, why: `The next one could not be loaded: ${error.message}.` });
    }
  }

  /** Steps wait for each other, so that each starts where the last ended. @type {typeof move} */
  function step(by, along) {
    const state = newest.current;
    if (state.waiting >= MAX_WAITING_STEPS) return state.queue;
    state.waiting++;
    state.queue = state.queue.then(() => move(by, along)).finally(() => state.waiting--);
    return state.queue;
  }
  return { step, obstacle: stop.call === address.value.query.get("call") ? stop.why : "" };
}
