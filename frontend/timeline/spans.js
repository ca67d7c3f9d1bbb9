/** What a span is, how it is drawn, and which one lies under the pointer. */

/** @import { Finding, Span } from "../types.js" */
/** @typedef {{label: string, colour: string, hatch?: string, band: [number, number]}} Look */

// Bands are parts of a rank's row, which runs from -0.5 at its top to 0.5.
/** @type {[number, number]} */
const MAIN_BAND = [-0.26, 0.36];
/** @type {[number, number]} */
const MARK_BAND = [-0.42, -0.3];

/** @param {string} label @param {string} colour a CSS variable @param {Partial<Look>} [rest] */
const look = (label, colour, rest) => ({ label, colour, band: MAIN_BAND, ...rest });

/** In the order of drawing. Trouble is hatched, so that it is not told by colour alone. */
export const LOOKS = {
  connecting: look("connecting or teardown", "--op-grey"),
  span: look("span", "--op-violet", { band: MARK_BAND }),
  gc: look("garbage collection", "--op-orange", { band: MARK_BAND }),
  step: look("step", "--muted", { band: MARK_BAND }),
  recv: look("recv", "--op-sand"),
  send: look("send", "--op-violet"),
  barrier: look("barrier", "--op-yellow"),
  other: look("other collectives", "--op-olive"),
  all_reduce: look("all_reduce", "--op-blue"),
  all_gather: look("all_gather", "--op-green"),
  reduce_scatter: look("reduce_scatter", "--op-sky"),
  all_to_all: look("all_to_all", "--op-orange"),
  broadcast: look("broadcast", "--op-pink"),
  failed: look("failed", "--bad", { hatch: "x" }),
  hung: look("stuck", "--bad", { hatch: "/" }),
};

const MARKS = ["span", "gc", "step"];
const LIFECYCLE = ["rendezvous", "create_group", "destroy_group"];

/** @param {Span} span */
export const isMark = (span) => MARKS.includes(span.op);

/** @param {Span} span */
export const isLifecycle = (span) => LIFECYCLE.includes(span.op);

/** Findings about ranks that cannot go on. @param {Finding[]} findings */
export function blocking(findings) {
  return findings.filter(({ open, kind }) => open && kind !== "leak" && kind !== "straggler");
}

/** An operation in flight on a job that still moves is younger than this. */
const STUCK_AFTER_US = 1e6;

/**
 * @param {Finding[]} findings
 * @returns {(span: Span) => Look}
 */
export function chooseLooks(findings) {
  const involved = new Set(blocking(findings).flatMap((one) => one.waiting.concat(one.culprits)));
  const doomed = blocking(findings).some(({ kind }) => kind === "dead_rank");
  return (span) => {
    if (!isMark(span)) {
      const stuck = doomed || span.end_us - span.start_us >= STUCK_AFTER_US;
      if (span.open && stuck && involved.has(span.rank)) return LOOKS.hung;
      if (span.state === "failed") return LOOKS.failed;
    }
    if (isLifecycle(span)) return LOOKS.connecting;
    if (span.op === "monitored_barrier") return LOOKS.barrier;
    return /** @type {Record<string, Look>} */ (LOOKS)[span.op] ?? LOOKS.other;
  };
}

/** A step is drawn as a tick at its start. @param {Span} span */
export const drawnEndUs = (span) => (span.op === "step" ? span.start_us : span.end_us);

/**
 * The nearest span within `reachUs`, and the shortest of several that overlap.
 * @param {Span[]} spans
 * @param {{row: number, atUs: number, reachUs: number}} pointer
 */
export function spanAt(spans, { row, atUs, reachUs }) {
  const rank = Math.round(row);
  const onMarks = row - rank < MAIN_BAND[0];
  /** @param {Span} span */
  const awayUs = (span) => Math.max(0, span.start_us - atUs, atUs - drawnEndUs(span));
  return spans
    .filter((span) => span.rank === rank && isMark(span) === onMarks && awayUs(span) <= reachUs)
    .sort((a, b) => awayUs(a) - awayUs(b) || a.end_us - a.start_us - (b.end_us - b.start_us))
    .at(0);
}
