/** Everything that one drawing of the timeline shows, and where it lies on the screen. */

import { parseRanks } from "../rank_sets.js";
import { LOOKS, piecesOf } from "./spans.js";

/** @import { Finding, Heatmap, Span } from "../types.js" */
/** @typedef {{span: Span, row: number, startUs: number, endUs: number}} Piece */
/** @typedef {ReturnType<typeof sceneOf>} Scene */

export const MARGIN = { l: 78, r: 8, t: 0, b: 26 };
/** Above the rows: steps, findings and the named spans of a heatmap. */
export const LANE_PX = 26;
const HEAT_CEILINGS = [0.01, 0.02, 0.05, 0.1, 0.2, 0.5];

/** The ranks that have a row. @param {import("./window.js").Loaded} loaded @param {string | undefined} members of the chosen group */
function ranksOf({ timeline: { heatmap, spans, world_size }, filters }, members) {
  if (heatmap) return parseRanks(heatmap.rows.join(), world_size) ?? [];
  const wanted = parseRanks(filters.ranks || `0-${world_size}`, world_size) ?? [];
  if (!filters.group) return wanted;
  const inGroup = new Set(
    members ? parseRanks(members, world_size) : spans.map(({ rank }) => rank),
  );
  return wanted.filter((rank) => inGroup.has(rank));
}

/** The shares to colour by, and the top of their scale. @param {Heatmap} heatmap @param {string} measure */
function heatOf({ share, waiting, start_us, bin_us, until_us }, measure) {
  const transfer = () => share.map((row, at) => row.map((both, bin) => both - waiting[at][bin]));
  const all = measure === "waiting" ? waiting : measure === "transfer" ? transfer() : share;
  // What is not counted yet is left blank, or it would read as idle.
  const counted = Math.max(1, Math.ceil((until_us - start_us) / bin_us));
  const values = all.map((row) => row.slice(0, counted));
  const most = Math.max(...values.map((row) => Math.max(...row)));
  const tint = measure === "waiting" ? "wait" : "heat";
  return { values, tint, ceiling: HEAT_CEILINGS.find((top) => top >= most) ?? 1 };
}

/**
 * @param {import("./window.js").Loaded} loaded
 * @param {{zoom: import("../plot.js").Stretch | null, members: string | undefined, measure: string,
 *   findings: Finding[], selection: import("./selection.js").Selection | null, maxRowsPx: number}} view
 */
export function sceneOf(loaded, { zoom, members, measure, findings, selection, maxRowsPx }) {
  const { timeline } = loaded;
  const stretch = zoom ?? loaded.stretch;
  const ranks = ranksOf(loaded, members);
  const rowOf = new Map(ranks.map((rank, row) => [rank, row]));
  const byLook = new Map(Object.values(LOOKS).map((look) => [look, /** @type {Piece[]} */ ([])]));
  for (const span of timeline.spans) {
    const row = rowOf.get(span.rank);
    if (row === undefined || span.start_us > stretch.endUs || span.end_us < stretch.startUs)
      continue;
    for (const [look, startUs, endUs] of piecesOf(span)) {
      byLook.get(look)?.push({ span, row, startUs, endUs });
    }
  }
  const rowCount = Math.max(1, ranks.length);
  const rowsPx = Math.min(maxRowsPx, Math.max(64, rowCount * 44));
  return {
    timeline,
    findings,
    selection,
    stretch,
    ranks,
    rowOf,
    rowCount,
    pieces: [...byLook].filter(([, pieces]) => pieces.length > 0),
    heat: timeline.heatmap && heatOf(timeline.heatmap, measure),
    rowPx: rowsPx / rowCount,
    heightPx: MARGIN.t + LANE_PX + rowsPx + MARGIN.b,
  };
}

/** @param {Scene} scene @param {number} widthPx */
export const usPerPx = ({ stretch }, widthPx) =>
  (stretch.endUs - stretch.startUs) / Math.max(1, widthPx - MARGIN.l - MARGIN.r);

/** The time and the row at a point of the chart. Rows above -0.5 are the lane. @param {Scene} scene @param {{xPx: number, yPx: number, widthPx: number}} point */
export function placeAt(scene, { xPx, yPx, widthPx }) {
  const pixelUs = usPerPx(scene, widthPx);
  const atUs = scene.stretch.startUs + (xPx - MARGIN.l) * pixelUs;
  return { atUs, pixelUs, row: (yPx - MARGIN.t - LANE_PX) / scene.rowPx - 0.5 };
}
