/** What lies under the pointer. Plotly's own hover knows points, but not the inside of a span. */

import {
  formatBytes,
  formatClock,
  formatCount,
  formatDuration,
  formatShare,
  nameCall,
} from "../format.js";
import { code, Facts, html } from "../ui.js";
import { MARGIN, rowHeightPx, usPerPx } from "./figure.js";
import { spanAt } from "./spans.js";

/** @import { Span, Timeline } from "../types.js" */
/** @typedef {{title: string, pairs: [string, unknown][]}} Description */

const REACH_PX = 4;
const OFFSET_PX = 14;

/** @param {Span} span @returns {Description} */
function describeSpan(span) {
  const duration = formatDuration((span.end_us - span.start_us) / 1e6);
  const size = span.count ? `${formatCount(span.count)} × ${span.dtype ?? "elements"}` : null;
  return {
    title: `${nameCall(span)} on rank ${span.rank}`,
    pairs: [
      ["Group", span.group],
      ["Data", size && span.bytes ? `${size}, ${formatBytes(span.bytes)}` : size],
      ["State", span.open ? `${span.state}, still open` : span.state],
      ["Began", formatClock(span.start_us, 6)],
      ["Duration", span.open ? `${duration} so far` : duration],
      ["Step", span.step || null],
      [span.op === "span" ? "Name" : "Call site", code(span.site)],
    ],
  };
}

/** @param {Timeline} timeline @param {number} row @param {number} atUs @returns {Description | null} */
function describeBin({ heatmap, start_us, world_size }, row, atUs) {
  if (!heatmap) return null;
  const line = Math.floor(Math.round(row) / heatmap.ranks_per_row);
  const bin = Math.floor((atUs - start_us) / heatmap.bin_us);
  const share = heatmap.share[line]?.[bin];
  if (share === undefined) return null;
  const first = line * heatmap.ranks_per_row;
  const last = Math.min(world_size, first + heatmap.ranks_per_row) - 1;
  return {
    title: first === last ? `rank ${first}` : `ranks ${first}–${last}`,
    pairs: [
      ["Communicating", `${formatShare(share)} of ${formatDuration(heatmap.bin_us / 1e6)}`],
      ["From", formatClock(start_us + bin * heatmap.bin_us, 3)],
    ],
  };
}

/** @param {{scene: import("./figure.js").Scene, xPx: number, yPx: number}} props */
export function Tooltip({ scene, xPx, yPx }) {
  const { timeline, stretch, rows, widthPx } = scene;
  const row = rows[0] + (yPx - MARGIN.t) / rowHeightPx(scene);
  const atUs = stretch.startUs + (xPx - MARGIN.l) * usPerPx(scene);
  if (row < rows[0] || row > rows[1] || atUs < stretch.startUs || atUs > stretch.endUs) return null;
  const span = spanAt(timeline.spans, { row, atUs, reachUs: REACH_PX * usPerPx(scene) });
  const description = span ? describeSpan(span) : describeBin(timeline, row, atUs);
  if (!description) return null;
  const side =
    xPx < widthPx / 2
      ? { left: `${xPx + OFFSET_PX}px` }
      : { right: `${widthPx - xPx + OFFSET_PX}px` };
  return html`<div class="tooltip" role="tooltip" style=${{ ...side, top: `${yPx}px` }}>
    <strong>${description.title}</strong>
    <${Facts} pairs=${description.pairs} />
  </div>`;
}
