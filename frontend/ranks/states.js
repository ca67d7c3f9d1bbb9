/** How a rank's state looks. Besides its colour each has a word, and the rare ones a shape. */

import { spaced } from "../format.js";
import { html } from "../ui.js";

/** @import { Host, RankState } from "../types.js" */
/** @typedef {{rank: number, host: string | null, state: RankState, activity: string, step: number}} RankRow */

/** Trouble first. @type {Record<RankState, {colour: string, label: string, shape?: "cross" | "hollow"}>} */
export const STATES = {
  culprit: { colour: "--bad", label: "culprit", shape: "cross" },
  failed: { colour: "--op-violet", label: "failed", shape: "cross" },
  silent: { colour: "--text", label: "silent", shape: "hollow" },
  unknown: { colour: "--idle", label: "unknown", shape: "hollow" },
  busy: { colour: "--op-green", label: "busy" },
  waiting: { colour: "--waiting", label: "waiting" },
  starting: { colour: "--running", label: "starting", shape: "hollow" },
  running: { colour: "--running", label: "running" },
  finished: { colour: "--idle", label: "finished" },
};

/** @param {RankState} state */
export function stateMark(state) {
  const { colour, shape = "" } = STATES[state];
  return html`<i class="swatch ${shape}" style=${{ color: `var(${colour})` }} />`;
}

/** @param {string} activity */
export function nameActivity(activity) {
  if (activity === "unknown") return null;
  return { holding_gil: "holding the GIL", doing_io: "doing I/O" }[activity] ?? spaced(activity);
}

/** @param {Host} host @returns {RankRow[]} */
export const rowsOf = ({ host, ranks, states, activities, steps }) =>
  ranks.map((rank, at) => ({
    rank,
    host,
    state: states[at],
    activity: activities[at],
    step: steps[at],
  }));

/** @param {string | null} host */
export const nameHost = (host) => (host === null ? "not heard from" : host || "unknown host");
