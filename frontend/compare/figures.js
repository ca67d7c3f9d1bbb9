/** The charts that compare two runs, as Plotly's traces and layouts. */

import { formatCount, formatDuration, formatShare } from "../format.js";
import { durationAxis, HOVER, MARGIN, PART_NAMES, PARTS } from "../performance/figures.js";
import { axis } from "../plot.js";
import { colourOf } from "../theme.js";

/** @import { Comparison } from "../types.js" */

export const SIDES = /** @type {const} */ ([
  { key: "base", label: "base", colour: "--muted" },
  { key: "run", label: "this run", colour: "--op-blue" },
]);
/** The step chart's height, over the longest typical step. A compilation would flatten the rest. */
const HEADROOM = 2;

/** Those that either run has. @param {Comparison} comparison */
export const partsOf = ({ base, run }) =>
  PART_NAMES.filter((part) => part !== "untimed" || base.parts_ms?.untimed || run.parts_ms?.untimed);

/** A bar for each run's step. @param {Comparison} comparison */
export function partsFigure(comparison) {
  const runs = SIDES.map(({ key }) => comparison[key]);
  const { perMs, yaxis } = durationAxis(Math.max(...runs.map((run) => run.step_ms ?? 0)));
  return {
    data: partsOf(comparison).map((part) => ({
      ...HOVER,
      type: "bar",
      name: part,
      x: SIDES.map(({ label }) => label),
      y: runs.map((run) => (run.parts_ms?.[part] ?? 0) * perMs),
      hovertext: runs.map(({ parts_ms, step_ms }) => {
        const ms = parts_ms?.[part] ?? 0;
        return `${PARTS[part].label}: ${formatDuration(ms / 1e3)}, ${formatShare(ms / (step_ms || 1))}`;
      }),
      marker: { color: colourOf(PARTS[part].colour), line: { width: 0 } },
    })),
    layout: {
      margin: MARGIN,
      barmode: "stack",
      bargap: 0.45,
      hovermode: "closest",
      xaxis: axis({ showgrid: false }),
      yaxis,
    },
  };
}

/** Both runs' step times, by the number of the step. @param {Comparison} comparison */
export function stepsFigure(comparison) {
  const runs = SIDES.map(({ key }) => comparison[key]);
  const longestMs = Math.max(...runs.flatMap(({ steps }) => steps.mean_ms));
  const topMs = Math.min(1.08 * longestMs, HEADROOM * Math.max(...runs.map((run) => run.step_ms ?? 0)));
  const { perMs, yaxis } = durationAxis(topMs);
  return {
    data: SIDES.map(({ key, label, colour }) => {
      const { step, mean_ms } = comparison[key].steps;
      return {
        ...HOVER,
        name: label,
        mode: "lines",
        x: step,
        y: mean_ms.map((ms) => ms * perMs),
        hovertext: step.map(
          (first, at) => `<b>${label}</b><br>step ${formatCount(first)}: ${formatDuration(mean_ms[at] / 1e3)}`,
        ),
        line: { width: 1.75, color: colourOf(colour) },
      };
    }),
    layout: {
      margin: MARGIN,
      hovermode: "closest",
      hoverdistance: -1,
      xaxis: axis({ showgrid: false, tickprefix: "step ", nticks: 5 }),
      yaxis: { ...yaxis, range: [0, topMs * perMs] },
    },
  };
}
