/** The timeline as Plotly's traces and layout. The x axis counts seconds from `originUs`. */

import { axis, timeTicks } from "../plot.js";
import { colourOf, fadedColourOf } from "../theme.js";
import { barLabels, culpritRows, lane, rankTicks, rowColour, rowLabels } from "./labels.js";
import { LANE_PX, MARGIN, usPerPx } from "./scene.js";
import { isSelected } from "./selection.js";
import { isMark, MAIN_BAND } from "./spans.js";

/** @import { Piece, Scene } from "./scene.js" */
/** @import { Look } from "./spans.js" */

/** Up to this many ranks all have room, so that zooming is only in time. */
export const MAX_ROOMY_RANKS = 24;
const MIN_SPAN_PX = 1.2;
const MIN_SPACED_ROW_PX = 4;

/** @param {Scene} scene @param {number} originUs @param {number} widthPx */
export function buildFigure(scene, originUs, widthPx) {
  const { timeline, stretch, rowPx, rowCount, heat, selection } = scene;
  const pixelUs = usPerPx(scene, widthPx);
  /** @param {number} us */
  const xOf = (us) => (us - originUs) / 1e6;
  const crowded = rowPx < MIN_SPACED_ROW_PX;

  /**
   * Many rectangles as one filled path. As bars, each would be an element of its own, and
   * thousands of those cannot be drawn every second.
   * @param {Piece[]} pieces @param {[number, number]} band
   */
  function rectangles(pieces, band) {
    const x = [];
    const y = [];
    for (const { span, row, startUs, endUs } of pieces) {
      const fromUs = Math.max(startUs, stretch.startUs - 2000 * pixelUs);
      const toUs = Math.max(
        Math.min(endUs, stretch.endUs + 2000 * pixelUs),
        fromUs + MIN_SPAN_PX * pixelUs,
      );
      // Gaps between rows of a pixel or two would only shimmer.
      const [top, bottom] = crowded && !isMark(span) ? [-0.5, 0.5] : band;
      x.push(xOf(fromUs), xOf(toUs), xOf(toUs), xOf(fromUs), xOf(fromUs), null);
      y.push(row + top, row + top, row + bottom, row + bottom, row + top, null);
    }
    return { type: "scatter", mode: "none", fill: "toself", x, y };
  }

  /** @param {[Look, Piece[]]} entry */
  function lookTrace([{ label, colour, hatch, band }, pieces]) {
    const pattern = {
      shape: hatch,
      fgcolor: colourOf(colour),
      bgcolor: hatch && colourOf(`${colour}-soft`),
    };
    return {
      ...rectangles(pieces, band),
      name: label,
      fillcolor: colourOf(colour),
      ...(hatch && { fillpattern: { ...pattern, size: 7, solidity: crowded ? 0.1 : 0.2 } }),
    };
  }

  const { heatmap } = timeline;
  const heatTrace = heatmap &&
    heat && {
      type: "heatmap",
      z: heat.values,
      x0: xOf(heatmap.start_us + heatmap.bin_us / 2),
      dx: heatmap.bin_us / 1e6,
      y0: (heatmap.ranks_per_row - 1) / 2,
      dy: heatmap.ranks_per_row,
      ygap: rowCount <= MAX_ROOMY_RANKS ? Math.round(rowPx / 5) : 0,
      zmin: 0,
      zmax: heat.ceiling,
      colorscale: ["low", "middle", "high"].map((end, at) => [
        at / 2,
        colourOf(`--${heat.tint}-${end}`),
      ]),
      showscale: false,
    };

  const picked = timeline.spans.flatMap((span) => {
    const row = scene.rowOf.get(span.rank);
    if (row === undefined || !selection || !isSelected(span, selection)) return [];
    return { span, row, startUs: span.start_us, endUs: span.end_us };
  });
  const outline = {
    ...rectangles(picked, [MAIN_BAND[0] - 0.04, MAIN_BAND[1] + 0.04]),
    name: "selected",
    mode: crowded ? "none" : "lines",
    fillcolor: fadedColourOf("--text", crowded ? 0.45 : 0.06),
    line: { color: colourOf("--text"), width: 1.5 },
  };

  const halfBand = Math.max(0.48, 2.5 / rowPx);
  const bands = [...culpritRows(scene)].map(([row, finding]) => ({
    type: "rect",
    xref: "paper",
    x0: 0,
    x1: 1,
    y0: row - halfBand,
    y1: row + halfBand,
    line: { color: colourOf(rowColour(finding)), width: 1.25 },
  }));
  const marks = lane(scene, xOf, pixelUs);
  return {
    data: [
      ...(heatTrace ? [heatTrace] : []),
      ...marks.traces,
      ...scene.pieces.map(lookTrace),
      outline,
      barLabels(scene, xOf, pixelUs),
    ],
    layout: {
      margin: { ...MARGIN, autoexpand: false },
      hovermode: false,
      dragmode: "zoom",
      xaxis: axis({
        ...timeTicks(stretch, originUs, widthPx - MARGIN.l),
        fixedrange: false,
        showgrid: timeline.steps.length === 0,
        showline: true,
        linecolor: colourOf("--line-strong"),
        ticks: "outside",
        ticklen: 4,
        tickcolor: colourOf("--line-strong"),
        ticklabelstandoff: 2,
      }),
      yaxis: axis({
        range: [rowCount - 0.5, -0.5 - LANE_PX / rowPx],
        ...rankTicks(scene),
        fixedrange: rowCount <= MAX_ROOMY_RANKS,
        ticklabeloverflow: "allow",
        showgrid: false,
      }),
      shapes: [...bands, ...marks.shapes],
      annotations: [...rowLabels(scene, widthPx), ...marks.annotations],
    },
  };
}
