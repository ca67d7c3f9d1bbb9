/** Which stretch of a job the timeline shows, and fetching it. */

import { getPart } from "../api.js";
import { hasEnded } from "../ui.js";
import { blocking, isLifecycle, isMark } from "./spans.js";

/** @import { Health, Timeline } from "../types.js" */
/** @import { Stretch } from "../plot.js" */
/** @typedef {{ranks: string, group: string, op: string}} Filters */
/** @typedef {{timeline: Timeline, filters: Filters, stretch: Stretch, stoppedUs: number | null}} Loaded */

const LIVE_CHOICES_S = [10, 30, 60, 300, 1800];
const LIVE_STEPS = 4;
const MIN_STRETCH_US = 1000;
const LARGE_WORLD = 2048;

/** Long enough to hold a few steps, and not so exact that it changes with each. @param {Health} health */
function liveS({ last_steps_per_s }) {
  const wantedS = last_steps_per_s ? LIVE_STEPS / last_steps_per_s : 0;
  return LIVE_CHOICES_S.find((seconds) => seconds >= wantedS) ?? 3600;
}

/**
 * When a job in trouble began its last operation, or null if there is no such moment to stay at.
 * @param {Health} health @param {Timeline} timeline
 */
function findStopUs({ findings, status }, { spans, heatmap }) {
  const [cause] = blocking(findings);
  if (!cause || (cause.category === "error" && !cause.halts && status !== "failed")) return null;
  const calls = spans.filter((span) => !isMark(span) && (span.open || !isLifecycle(span)));
  if (calls.length) return calls.reduce((last, span) => Math.max(last, span.start_us), 0);
  // A job that has stalled as a whole, or the survivors of a failure, may not communicate for long.
  return heatmap ? null : cause.began_us;
}

/**
 * @param {Health} health
 * @param {import("../period.js").Period} period
 * @param {Filters} filters
 * @param {Loaded | null} previous
 * @returns {Promise<Loaded>}
 */
export async function loadTimeline(health, { zoom, lastS, all }, filters, previous) {
  /** @param {Record<string, number>} query @returns {Promise<Timeline>} */
  const ask = (query) => getPart(health, "timeline", { ...filters, ...query });
  /** @param {Timeline} timeline @param {number | null} [stoppedUs] */
  const fitted = (timeline, stoppedUs = null) => {
    const { start_us, first_us, end_us: endUs } = timeline;
    const startUs = Math.max(start_us, Math.min(first_us, endUs - MIN_STRETCH_US));
    return { timeline, filters, stretch: { startUs, endUs }, stoppedUs };
  };

  if (zoom) {
    const timeline = await ask({ start_us: zoom.startUs, end_us: zoom.endUs });
    return { timeline, filters, stretch: zoom, stoppedUs: null };
  }
  if (lastS) return fitted(await ask({ last_s: lastS }));
  const troubled = blocking(health.findings).length > 0;
  if (all || (hasEnded(health) && (!troubled || health.status === "finished"))) {
    const { first_us, now_us } = previous?.timeline ?? (await ask({ last_s: 0.001 }));
    return fitted(
      await ask({ start_us: Math.max(0, Math.min(first_us, now_us - MIN_STRETCH_US)) }),
    );
  }

  // Following the clock would push the last steps off the page, and leave only the wait.
  const lengthUs = liveS(health) * 1e6;
  /** @param {number} stoppedUs */
  const around = (stoppedUs) =>
    ask({
      start_us: Math.max(0, stoppedUs - 0.7 * lengthUs),
      end_us: Math.max(stoppedUs + 1, Math.min(health.updated_us, stoppedUs + 1.3 * lengthUs)),
    });
  if (troubled && previous?.stoppedUs) {
    const timeline = await around(previous.stoppedUs);
    const sinceUs = findStopUs(health, timeline);
    if (sinceUs !== null && sinceUs <= previous.stoppedUs)
      return fitted(timeline, previous.stoppedUs);
  }
  // A large job's answers are slow, so the first asks where the job most likely stopped.
  const [cause] = blocking(health.findings);
  const isLongHang = cause?.halts && health.updated_us - cause.began_us > 0.5 * lengthUs;
  if (!previous && isLongHang && health.world_size > LARGE_WORLD) {
    const timeline = await around(cause.began_us);
    const sinceUs = findStopUs(health, timeline);
    if (sinceUs !== null && Math.abs(sinceUs - cause.began_us) < 0.2 * lengthUs)
      return fitted(timeline, sinceUs);
  }
  const recent = await ask({ last_s: lengthUs / 1e6 });
  const stoppedUs = findStopUs(health, recent);
  if (stoppedUs === null || recent.now_us - stoppedUs < 0.3 * lengthUs) return fitted(recent);
  return fitted(await around(stoppedUs), stoppedUs);
}
