/** Which stretch of a job the timeline shows, and fetching it. */

import { getJson, jobPath } from "../api.js";
import { blocking, isLifecycle, isMark } from "./spans.js";

/** @import { Health, Timeline } from "../types.js" */
/** @typedef {{startUs: number, endUs: number}} Stretch */
/** @typedef {{label: string, lastS?: number}} Preset */
/** @typedef {{timeline: Timeline, stretch: Stretch, stoppedUs: number | null}} Loaded */

/** Follows the job, and stays where it stopped if it stops. @type {Preset} */
export const LIVE = { label: "Live" };
/** @type {Preset} */
const WHOLE_JOB = { label: "All" };
export const PRESETS = [
  LIVE,
  { label: "1 s", lastS: 1 },
  { label: "1 min", lastS: 60 },
  { label: "10 min", lastS: 600 },
  WHOLE_JOB,
];

const LIVE_S = 10;
const BEFORE_STOP_US = 5e6;
const AFTER_STOP_US = 10e6;

/**
 * When a job in trouble began its last operation, or null if there is no such moment to stay at.
 * @param {Health} health @param {Timeline} recent
 */
function findStopUs({ findings, status }, { spans, heatmap }) {
  const [cause] = blocking(findings);
  if (!cause) return null;
  const calls = spans.filter((span) => !isMark(span) && (span.open || !isLifecycle(span)));
  if (calls.length) return calls.reduce((last, span) => Math.max(last, span.start_us), 0);
  // The survivors of a failure may linger for long without communicating.
  return status === "failed" && !heatmap ? cause.opened_us : null;
}

/**
 * @param {Health} health
 * @param {Preset | Stretch} view
 * @param {Loaded | null} previous
 * @returns {Promise<Loaded>}
 */
export async function loadTimeline(health, view, previous) {
  /** @param {Record<string, number>} query @returns {Promise<Timeline>} */
  const ask = (query) =>
    getJson(`${jobPath(health.job)}/timeline`, { attempt: health.attempt, ...query });
  /** @param {Timeline} timeline @param {number | null} [stoppedUs] */
  const fitted = (timeline, stoppedUs = null) => {
    const startUs = Math.max(timeline.start_us, Math.min(timeline.first_us, timeline.end_us - 1e5));
    return { timeline, stretch: { startUs, endUs: timeline.end_us }, stoppedUs };
  };

  if ("startUs" in view) {
    const timeline = await ask({ start_us: view.startUs, end_us: view.endUs });
    return { timeline, stretch: view, stoppedUs: null };
  }
  if (view === WHOLE_JOB) {
    const { first_us, now_us } = previous?.timeline ?? (await ask({ last_s: 1 }));
    return fitted(await ask({ start_us: Math.min(first_us, now_us - 1e5) }));
  }

  const recent = await ask({ last_s: view.lastS ?? LIVE_S });
  const stoppedUs = view === LIVE ? findStopUs(health, recent) : null;
  if (stoppedUs === null || stoppedUs - BEFORE_STOP_US >= recent.start_us) return fitted(recent);
  // Following the clock would push the last steps off the page, and leave only the wait.
  const endUs = Math.min(recent.now_us, stoppedUs + AFTER_STOP_US);
  return fitted(await ask({ start_us: stoppedUs - BEFORE_STOP_US, end_us: endUs }), stoppedUs);
}
