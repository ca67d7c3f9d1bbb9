/** A time axis that leaves out the long stretches in which nobody connects. */

/** @import { Connection } from "../types.js" */

const BREAK_SHARE = 0.025;
const MAX_STRETCHES = 6;
const MIN_STRETCH_SHARE = 0.08;

/** @param {Connection} connection */
const endUsOf = ({ started_us, duration_ms }) => started_us + duration_ms * 1e3;

/** The stretches in which any of them is under way. @param {Connection[]} connections */
export function busyStretches(connections) {
  /** @type {{startUs: number, endUs: number}[]} */
  const busy = [];
  for (const one of connections.toSorted((a, b) => a.started_us - b.started_us)) {
    const last = busy.at(-1);
    if (last && one.started_us <= last.endUs) last.endUs = Math.max(last.endUs, endUsOf(one));
    else busy.push({ startUs: one.started_us, endUs: endUsOf(one) });
  }
  return busy;
}

/** @param {Connection[]} connections at least one */
export function brokenAxis(connections) {
  const busy = busyStretches(connections);
  const busyUs = busy.reduce((sum, { startUs, endUs }) => sum + endUs - startUs, 0);
  const gapsUs = busy.slice(1).map(({ startUs }, at) => startUs - busy[at].endUs);
  const keptUs = Math.max(busyUs / 2, gapsUs.toSorted((a, b) => b - a)[MAX_STRETCHES - 1] ?? 0);
  const joined = [busy[0]];
  gapsUs.forEach((gapUs, at) => {
    if (gapUs > keptUs) joined.push(busy[at + 1]);
    else joined[joined.length - 1].endUs = busy[at + 1].endUs;
  });

  // A short stretch is given idle time at its end, so that its label has room at the same scale.
  const leastUs = Math.max(1, MIN_STRETCH_SHARE * busyUs);
  const lengthsUs = joined.map(({ startUs, endUs }) => Math.max(leastUs, endUs - startUs));
  const perUs = (1 - BREAK_SHARE * (joined.length - 1)) / lengthsUs.reduce((sum, us) => sum + us);
  let next = 0;
  const stretches = joined.map(({ startUs }, at) => {
    const [left, width] = [next, lengthsUs[at] * perUs];
    next += width + BREAK_SHARE;
    return { startUs, left, width };
  });
  return {
    stretches,
    endUs: joined[joined.length - 1].endUs,
    /** The share of the width that a microsecond takes. */
    perUs,
    /** @param {number} us */
    shareAt(us) {
      const { startUs, left } = stretches.findLast((one) => one.startUs <= us) ?? stretches[0];
      return left + (us - startUs) * perUs;
    },
  };
}
