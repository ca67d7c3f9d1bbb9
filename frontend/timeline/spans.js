/** What a span is, how it is drawn, and which one lies under the pointer. */

/** @import { Finding, Span } from "../types.js" */
/** @typedef {{label: string, colour: string, hatch?: string, band: [number, number]}} Look */

// Bands are parts of a rank's row, which runs from -0.5 at its top to 0.5.
/** @type {[number, number]} */
export const MAIN_BAND = [-0.24, 0.38];
/** @type {[number, number]} */
const MARK_BAND = [-0.42, -0.3];

/** @param {string} label @param {string} colour a CSS variable @param {Partial<Look>} [rest] */
const look = (label, colour, rest) => ({ label, colour, band: MAIN_BAND, ...rest });

/** In the order of drawing. Waiting is thinner and trouble is hatched, so that colour alone tells neither. */
export const LOOKS = {
  connecting: look("connecting or teardown", "--op-grey"),
  pipeline: look("pipeline run", "--line-strong", { band: MARK_BAND }),
  span: look("span", "--op-violet", { band: MARK_BAND }),
  micro_step: look("micro-step", "--op-green", { band: MARK_BAND }),
  gc: look("garbage collection", "--op-orange", { band: MARK_BAND }),
  queued: look("queued on its device", "--op-grey", { band: [0.02, 0.12] }),
  waiting: look("waiting for peers", "--waiting", { band: [-0.1, 0.24] }),
  recv: look("recv", "--op-sand"),
  send: look("send", "--op-violet"),
  barrier: look("barrier", "--muted"),
  other: look("other collectives", "--op-olive"),
  all_reduce: look("all_reduce", "--op-blue"),
  all_gather: look("all_gather", "--op-green"),
  reduce_scatter: look("reduce_scatter", "--op-sky"),
  all_to_all: look("all_to_all", "--op-orange"),
  broadcast: look("broadcast", "--op-pink"),
  leaked: look("leaked", "--warn", { hatch: "|", band: [0.2, 0.48] }),
  failed: look("failed", "--bad", { hatch: "x" }),
  hung: look("hung", "--bad", { hatch: "/" }),
};

const MARKS = ["span", "gc", "step", "micro_step", "pipeline"];
const LIFECYCLE = ["rendezvous", "create_group", "destroy_group"];
export const OPERATIONS = [
  "all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "reduce", "gather",
  "scatter", "barrier", "monitored_barrier", "send", "recv", "other",
]; // prettier-ignore

/** @param {{op: string}} span */
export const isMark = ({ op }) => MARKS.includes(op);

/** @param {{op: string}} span */
export const isLifecycle = ({ op }) => LIFECYCLE.includes(op);

/** @param {{op: string}} span */
export const isMessage = ({ op }) => op === "send" || op === "recv";

/** Whether its host has made the call, and its device has yet to reach it. @param {Span} span */
export const isQueued = ({ state, waiting_us }) => state === "enqueued" && waiting_us === null;

/** Findings about ranks that cannot go on. @param {Finding[]} findings */
export function blocking(findings) {
  return findings.filter(({ open, category }) => open && category !== "trend");
}

/** @param {string} op @returns {Look} */
export function lookOfOp(op) {
  if (isLifecycle({ op })) return LOOKS.connecting;
  if (op === "monitored_barrier") return LOOKS.barrier;
  return /** @type {Record<string, Look>} */ (LOOKS)[op] ?? LOOKS.other;
}

/** The stretches that a span is drawn as. @param {Span} span @returns {[Look, number, number][]} */
export function piecesOf(span) {
  const { start_us, end_us, waiting_us, trouble } = span;
  if (span.op === "step") return []; // steps are marked above all rows
  if (trouble) return [[LOOKS[trouble], start_us, end_us]];
  if (span.state === "failed" && !isMark(span)) return [[LOOKS.failed, start_us, end_us]];
  if (isQueued(span)) return [[LOOKS.queued, start_us, end_us]];
  if (!waiting_us) return [[lookOfOp(span.op), start_us, end_us]];
  const metUs = Math.min(end_us, start_us + waiting_us);
  if (span.open && metUs === end_us) return [[LOOKS.waiting, start_us, end_us]];
  return [
    [LOOKS.waiting, start_us, metUs],
    [lookOfOp(span.op), metUs, end_us],
  ];
}

/**
 * The nearest span within `reachUs`, and the shortest of several that overlap.
 * @param {Span[]} spans
 * @param {{rank: number, onMarks: boolean, atUs: number, reachUs: number}} pointer
 */
export function spanAt(spans, { rank, onMarks, atUs, reachUs }) {
  /** @param {Span} span */
  const awayUs = (span) => Math.max(0, span.start_us - atUs, atUs - span.end_us);
  const near = spans
    .filter((span) => span.rank === rank && span.op !== "step" && awayUs(span) <= reachUs)
    .sort((a, b) => awayUs(a) - awayUs(b) || a.end_us - a.start_us - (b.end_us - b.start_us));
  return near.find((span) => isMark(span) === onMarks) ?? near.at(0);
}
