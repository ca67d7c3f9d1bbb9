/** The changes of the address that zoom and pan the timeline, and that undo them. */

import { address, change } from "../address.js";
import { writeRanks } from "../rank_sets.js";

/** @import { Stretch } from "../plot.js" */

const MIN_STRETCH_US = 20;
const MAX_STRETCH_US = 400 * 864e8;
const EVERY_RANK = "all";

/** Keys, the wheel and fingers zoom in many small changes, which Back undoes together. */
export const GRADUALLY = { series: "zoom" };

/** @param {Stretch} stretch */
export function zoomTo({ startUs, endUs }) {
  const from = Math.max(0, Math.round(startUs));
  return {
    from,
    to: from + Math.round(Math.min(MAX_STRETCH_US, Math.max(endUs - startUs, MIN_STRETCH_US))),
  };
}

/** @param {Stretch} stretch @param {number} factor @param {number} [pivotUs] what stays in place */
export function scaled({ startUs, endUs }, factor, pivotUs = (startUs + endUs) / 2) {
  return zoomTo({
    startUs: pivotUs - (pivotUs - startUs) * factor,
    endUs: pivotUs + (endUs - pivotUs) * factor,
  });
}

/** @param {Stretch} stretch @param {number} byUs */
export const shifted = ({ startUs, endUs }, byUs) =>
  zoomTo({ startUs: startUs + byUs, endUs: endUs + byUs });

/** The ranks that the person typed, whatever a zoom has since narrowed them to. */
export function typedRanks() {
  const { query } = address.value;
  const ranks = query.get("unzoomed") ?? query.get("ranks");
  return ranks === EVERY_RANK ? null : ranks;
}

/** Zooms to some rows, and keeps the typed ranks to go back to. @param {number[]} ranks */
export const narrowedTo = (ranks) => ({
  ranks: writeRanks(ranks),
  unzoomed: typedRanks() ?? EVERY_RANK,
});

/** Zooms to the ranks near a row, few enough to be told apart. @param {number[]} ranks @param {number} row */
export function narrowedAround(ranks, row) {
  const first = Math.max(0, Math.min(ranks.length - 16, Math.round(row / 8) * 8 - 8));
  return narrowedTo(ranks.slice(first, first + 16));
}

export const unzoomed = () => ({ from: null, to: null, last: null, ranks: typedRanks() });

export const resetZoom = () => change(unzoomed());
