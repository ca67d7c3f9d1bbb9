/** What lies under the pointer. Plotly's own hover knows points, but not the inside of a span. */

import {
  formatClock,
  formatCount,
  formatData,
  formatDuration,
  formatShare,
  nameCall,
  spaced,
} from "../format.js";
import { code, Fields, html } from "../ui.js";
import { placeAt } from "./scene.js";
import { isMark, isQueued, MAIN_BAND, spanAt } from "./spans.js";

/** @import { Span } from "../types.js" */
/** @import { Scene } from "./scene.js" */
/** @typedef {{xPx: number, yPx: number, widthPx: number}} Point */
/** @typedef {{title: string, pairs: [string, unknown][]}} Description */

const REACH_PX = 4;
const OFFSET_PX = 14;

/** @param {Scene} scene @param {Point} point */
export function spanUnder(scene, point) {
  const { row, atUs, pixelUs } = placeAt(scene, point);
  const onMarks = row - Math.round(row) < MAIN_BAND[0];
  const pointer = {
    rank: scene.ranks[Math.round(row)],
    onMarks,
    atUs,
    reachUs: REACH_PX * pixelUs,
  };
  return spanAt(scene.timeline.spans, pointer);
}

/** @param {Span} span @returns {Description} */
function describeSpan(span) {
  const { open, waiting_us, trouble } = span;
  const tookUs = span.end_us - span.start_us;
  const state = isQueued(span) ? "queued; its device has not started it" : `${trouble ?? span.state}, still open`;
  return {
    title: `${nameCall(span)} on rank ${span.rank}`,
    pairs: [
      ["Group", span.group],
      ["Root or peer", span.peer],
      ["Data", formatData(span)],
      ["State", !isMark(span) && (open ? state : span.state)],
      [isQueued(span) ? "Queued" : "Began", formatClock(span.start_us, 6)],
      ["Duration", formatDuration(tookUs / 1e6) + (open ? " so far" : "")],
      ["Waiting for peers", waiting_us !== null && formatDuration(waiting_us / 1e6)],
      ["Transfer", waiting_us !== null && !open && formatDuration((tookUs - waiting_us) / 1e6)],
      ["Step", span.step || null],
      [isMark(span) ? "Name" : "Call site", code(span.site)],
    ],
  };
}

/** @param {Scene} scene @param {Point} point @returns {Description | null} */
function describeBin(scene, point) {
  const { heatmap } = scene.timeline;
  if (!heatmap) return null;
  const { row, atUs } = placeAt(scene, point);
  const line = Math.floor(Math.round(row) / heatmap.ranks_per_row);
  const bin = Math.floor((atUs - heatmap.start_us) / heatmap.bin_us);
  const [share, waiting] = [heatmap.share[line]?.[bin], heatmap.waiting[line]?.[bin]];
  if (share === undefined) return null;
  return {
    title: `${heatmap.ranks_per_row > 1 ? "ranks" : "rank"} ${heatmap.rows[line]}`,
    pairs: [
      [
        "From",
        `${formatClock(heatmap.start_us + bin * heatmap.bin_us, 3)}, for ${formatDuration(heatmap.bin_us / 1e6)}`,
      ],
      ["Waiting for peers", formatShare(waiting)],
      ["Transfer", formatShare(Math.max(0, share - waiting))],
    ],
  };
}

/** @param {Scene} scene @param {Point} point @returns {Description | null} */
function describeLane(scene, point) {
  const { findings, marks, steps } = scene.timeline;
  const { atUs, pixelUs } = placeAt(scene, point);
  const finding = findings.find(({ began_us }) => Math.abs(began_us - atUs) < 60 * pixelUs);
  if (finding)
    return {
      title: spaced(finding.kind),
      pairs: [[formatClock(finding.began_us), finding.summary]],
    };
  const reachUs = REACH_PX * pixelUs;
  const mark = marks.find(
    ({ start_us, end_us }) => start_us - reachUs <= atUs && atUs <= end_us + reachUs,
  );
  if (mark) {
    return {
      title: mark.name ?? "span",
      pairs: [["Duration", formatDuration((mark.end_us - mark.start_us) / 1e6)]],
    };
  }
  const step = steps.findLast(({ at_us }) => at_us <= atUs + reachUs);
  return step
    ? { title: `step ${formatCount(step.step)}`, pairs: [["Began", formatClock(step.at_us, 3)]] }
    : null;
}

/** @param {{scene: Scene, point: Point}} props */
export function Tooltip({ scene, point }) {
  const { xPx, yPx, widthPx } = point;
  const { row, atUs } = placeAt(scene, point);
  if (atUs < scene.stretch.startUs || atUs > scene.stretch.endUs) return null;
  const span = spanUnder(scene, point);
  const description = span
    ? describeSpan(span)
    : (row < -0.5 ? describeLane : describeBin)(scene, point);
  if (!description) return null;
  const side =
    xPx < widthPx / 2 ? `left:${xPx + OFFSET_PX}px` : `right:${widthPx - xPx + OFFSET_PX}px`;
  // It slides up as the pointer goes down, and so stays beside the chart.
  const style = `${side}; top:${yPx}px; translate:0 -${(100 * yPx) / scene.heightPx}%`;
  return html`<div class="tooltip" role="tooltip" style=${style}>
    <strong>${description.title}</strong>
    <${Fields} layout="list" pairs=${description.pairs} />
  </div>`;
}
