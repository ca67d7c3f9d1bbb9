/** The performance view's charts, as Plotly's traces and layouts. */

import {
  formatBandwidth,
  formatBytes,
  formatClock,
  formatCount,
  formatDuration,
  formatShare,
  plural,
} from "../format.js";
import { axis, escapeLabel, timeTicks } from "../plot.js";
import { colourOf, fadedColourOf } from "../theme.js";
import { lookOfOp } from "../timeline/spans.js";

/** @import { Bandwidth, Part, Performance } from "../types.js" */

export const MARGIN = { l: 62, r: 10, t: 8, b: 26 };
/** More ranks than this share columns, since bars would be thinner than a pixel. */
const MAX_COLUMNS = 128;
export const HOVER = { hovertemplate: "%{hovertext}<extra></extra>" };
/** Plotly's markers, each with the character that stands for it in the legend. */
const SYMBOLS = Object.entries({ circle: "●", square: "■", diamond: "◆", "triangle-up": "▲", x: "✖" });
const TICK_LABEL_PX = 72;

/** How many labels an axis has room for. @param {number} widthPx the chart's */
const tickCount = (widthPx) => Math.min(8, Math.max(2, Math.floor((widthPx - MARGIN.l) / TICK_LABEL_PX)));

/** @type {Record<Part, {label: string, colour: string}>} */
export const PARTS = {
  transfer: { label: "transfer", colour: "--op-blue" },
  waiting: { label: "waiting for peers", colour: "--waiting" },
  untimed: { label: "not timed", colour: "--op-violet" },
  compute: { label: "compute", colour: "--compute" },
};
export const PART_NAMES = /** @type {Part[]} */ (Object.keys(PARTS));

/** Most jobs have no time that is not timed. @param {Performance} performance */
export const partsOf = ({ shares }) =>
  PART_NAMES.filter((part) => part !== "untimed" || shares?.untimed);

/** An axis of milliseconds, in a unit that suits the largest. @param {number} mostMs */
export function durationAxis(mostMs) {
  const [perMs, unit] = mostMs >= 2000 ? [1e-3, "s"] : mostMs >= 2 ? [1, "ms"] : [1e3, "µs"];
  return { perMs, yaxis: axis({ rangemode: "tozero", ticksuffix: ` ${unit}`, nticks: 6 }) };
}

/** @param {Performance} performance @param {number} widthPx */
export function stepFigure({ steps: { step, at_us, count, mean_ms, max_ms } }, widthPx) {
  const stretch = { startUs: at_us[0], endUs: Math.max(at_us[0] + 1e3, at_us[at_us.length - 1]) };
  const { perMs, yaxis } = durationAxis(Math.max(...max_ms));
  const x = at_us.map((us) => (us - at_us[0]) / 1e6);
  const hovertext = step.map((first, at) => {
    const [mean, most] = [mean_ms[at], max_ms[at]].map((ms) => formatDuration(ms / 1e3));
    const took = count[at] > 1 ? `${count[at]} steps: mean ${mean}, longest ${most}` : mean;
    return `<b>step ${formatCount(first)}</b> at ${formatClock(at_us[at])}<br>${took}`;
  });
  const longest = { x, y: max_ms.map((ms) => ms * perMs), mode: "lines", hoverinfo: "skip" };
  const mean = {
    x,
    y: mean_ms.map((ms) => ms * perMs),
    mode: x.length < 40 ? "lines+markers" : "lines",
  };
  return {
    data: [
      { ...longest, name: "longest", line: { width: 1, color: fadedColourOf("--op-blue", 0.35) } },
      {
        ...mean,
        ...HOVER,
        name: "step time",
        hovertext,
        cliponaxis: false,
        fill: "tozeroy",
        fillcolor: fadedColourOf("--op-blue", 0.1),
        line: { width: 1.75, color: colourOf("--op-blue") },
      },
    ],
    layout: {
      margin: MARGIN,
      hovermode: "closest",
      hoverdistance: -1,
      yaxis,
      xaxis: axis({ ...timeTicks(stretch, at_us[0], widthPx), showgrid: false }),
    },
  };
}

/** Ranks in at most MAX_COLUMNS columns, each a list of indices. @param {number[]} ranks @param {number} widthPx */
function columnsOf(ranks, widthPx) {
  const size = Math.ceil(ranks.length / MAX_COLUMNS);
  const columns = Array.from({ length: Math.ceil(ranks.length / size) }, (_, at) =>
    ranks.slice(at * size, (at + 1) * size).map((_, within) => at * size + within),
  );
  const stride = 2 ** Math.max(0, Math.ceil(Math.log2(columns.length / tickCount(widthPx))));
  const ticked = columns.map((_, at) => at).filter((at) => at % stride === 0);
  const xaxis = axis({
    tickvals: ticked,
    ticktext: ticked.map((at) => `rank ${ranks[columns[at][0]]}`),
    ticklabeloverflow: "allow",
    range: [-0.6, columns.length - 0.4],
    showgrid: false,
  });
  const layout = {
    margin: MARGIN,
    xaxis,
    bargap: columns.length > 32 ? 0.12 : 0.4,
    hovermode: "closest",
  };
  return { columns, layout };
}

/** @param {Performance} performance @param {number} widthPx */
export function shareFigure(performance, widthPx) {
  const [{ ranks }, parts] = [performance, partsOf(performance)];
  const { columns, layout } = columnsOf(ranks.rank, widthPx);
  /** @param {Part} part @param {number[]} column */
  const mean = (part, column) =>
    column.reduce((sum, at) => sum + ranks[part][at], 0) / column.length;
  const hovertext = columns.map((column) => {
    const [first, last] = [column[0], column[column.length - 1]].map((at) => ranks.rank[at]);
    const lines = parts.toReversed().map(
      (part) => `${formatShare(mean(part, column))} ${PARTS[part].label}`,
    );
    return [`<b>${first === last ? `rank ${first}` : `ranks ${first}–${last}`}</b>`, ...lines].join(
      "<br>",
    );
  });
  return {
    data: parts.map((part) => ({
      ...HOVER,
      type: "bar",
      name: part,
      y: columns.map((column) => mean(part, column)),
      customdata: columns.map((column) => ranks.rank[column[0]]),
      hovertext,
      marker: { color: colourOf(PARTS[part].colour), line: { width: 0 } },
    })),
    layout: {
      ...layout,
      barmode: "stack",
      yaxis: axis({ range: [0, 1.001], tickformat: ".0%", dtick: 0.25 }),
    },
  };
}

/**
 * A bar for each rank. Where ranks share a column it shows the highest, so that no outlier is lost.
 * @param {{ranks: number[], values: number[], yaxis: object, colour: (at: number) => string,
 *   describe: (at: number) => string, widthPx: number}} series
 */
function rankBars({ ranks, values, yaxis, colour, describe, widthPx }) {
  const { columns, layout } = columnsOf(ranks, widthPx);
  const tops = columns.map((column) =>
    column.reduce((top, at) => (values[at] > values[top] ? at : top)),
  );
  const bars = {
    ...HOVER,
    type: "bar",
    y: tops.map((at) => values[at]),
    customdata: tops.map((at) => ranks[at]),
    hovertext: tops.map((at) => `<b>rank ${ranks[at]}</b><br>${describe(at)}`),
    marker: { color: tops.map((at) => colourOf(colour(at))), line: { width: 0 } },
  };
  return { data: [bars], layout: { ...layout, yaxis } };
}

/** @param {number[]} values */
export const highest = (values) =>
  values.reduce((top, value, at) => (value > values[top] ? at : top), 0);

/** @param {Performance} performance @param {Set<number>} stragglers @param {number} widthPx */
export function latenessFigure({ ranks: { rank, late_calls, late_ms, late_share } }, stragglers, widthPx) {
  const { perMs, yaxis } = durationAxis(late_ms[highest(late_ms)]);
  return rankBars({
    widthPx,
    ranks: rank,
    values: late_ms.map((ms) => ms * perMs),
    yaxis,
    colour: (at) => (stragglers.has(rank[at]) ? "--bad" : "--running"),
    describe: (at) =>
      late_calls[at]
        ? `${formatDuration(late_ms[at] / 1e3)} late, in ${formatCount(late_calls[at])} of its calls<br>${formatShare(late_share[at])} of the time`
        : "never late",
  });
}

/** @param {NonNullable<Performance["bubbles"]>} bubbles @param {number} widthPx */
export function bubbleFigure({ rank, idle, micro_steps }, widthPx) {
  return rankBars({
    widthPx,
    ranks: rank,
    values: idle,
    yaxis: axis({ rangemode: "tozero", tickformat: ".0%", nticks: 6 }),
    colour: () => "--op-violet",
    describe: (at) => `${formatShare(idle[at])} idle<br>${plural(micro_steps[at], "micro-step")}`,
  });
}

/** One line for each operation and size of group. @param {Bandwidth[]} points */
export function bandwidthSeries(points) {
  const sized = points.filter(({ bytes }) => bytes > 0);
  const lines = Map.groupBy(sized, ({ op, ranks }) => `${op}, ${plural(ranks, "rank")}`);
  const ops = [...lines.values()].map(([{ op }]) => op);
  return [...lines].map(([label, own], at) => {
    const [symbol, sign] = SYMBOLS[(at - ops.indexOf(ops[at])) % SYMBOLS.length];
    return { label, points: own, colour: lookOfOp(ops[at]).colour, symbol, sign };
  });
}

/** @param {Bandwidth[]} points @param {"bus_gb_per_s" | "algorithm_gb_per_s"} measure @param {number} widthPx */
export function bandwidthFigure(points, measure, widthPx) {
  const series = bandwidthSeries(points);
  const powers = series.flatMap((line) => line.points.map(({ bytes }) => Math.log2(bytes)));
  const [low, high] = [Math.floor(Math.min(...powers)) - 1, Math.ceil(Math.max(...powers)) + 1];
  const stride = Math.ceil((high - low) / tickCount(widthPx));
  const ticks = Array.from({ length: high + 1 }, (_, power) => power).filter(
    (power) => power % stride === 0,
  );
  const [scale, unit] = points.some((point) => point[measure] >= 1) ? [1, "GB/s"] : [1e3, "MB/s"];
  return {
    data: series.map(({ label, points: own, colour, symbol }) => ({
      ...HOVER,
      name: escapeLabel(label),
      mode: "lines+markers",
      cliponaxis: false,
      x: own.map(({ bytes }) => Math.log2(bytes)),
      y: own.map((point) => point[measure] * scale),
      hovertext: own.map(
        (point) =>
          `<b>${escapeLabel(label)}</b><br>${formatBytes(point.bytes)} in ${formatDuration(point.transfer_us / 1e6)}, ${plural(point.calls, "call")}` +
          `<br>algorithm ${formatBandwidth(point.algorithm_gb_per_s)}<br>bus ${formatBandwidth(point.bus_gb_per_s)}`,
      ),
      line: { color: colourOf(colour), width: 1.75 },
      marker: { symbol, size: 8 },
    })),
    layout: {
      margin: { ...MARGIN, l: 72 },
      xaxis: axis({
        range: [low, high],
        tickvals: ticks,
        ticktext: ticks.map((power) => formatBytes(2 ** power)),
      }),
      yaxis: axis({ rangemode: "tozero", ticksuffix: ` ${unit}`, nticks: 6 }),
    },
  };
}
