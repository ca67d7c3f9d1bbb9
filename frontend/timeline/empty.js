/** Why the timeline shows no operation. */

import { formatMoment } from "../format.js";
import { hasEnded } from "../ui.js";

/** @param {import("../types.js").Health} health @param {import("./window.js").Loaded} loaded @param {number[]} rows */
export function whyEmpty(health, { timeline, filters, stretch }, rows) {
  if (rows.length === 0 && filters.group) {
    return `No ${filters.ranks ? `rank of ${filters.ranks}` : "rank"} is in group ${filters.group}.`;
  }
  if (stretch.startUs >= timeline.now_us) {
    return `This window lies after the job's last report, at ${formatMoment(timeline.now_us)}.`;
  }
  if (stretch.endUs <= timeline.first_us) {
    return `This window lies before this attempt began, at ${formatMoment(timeline.first_us)}.`;
  }
  if (Object.values(filters).some(Boolean)) return "No operation in this window matches the filters.";
  if (health.imported) return "The files hold no timed operation in this window.";
  if (health.status === "starting") return "No operation yet: the ranks are starting.";
  if (health.dropped_events > 0) return "No operation is stored for this window. Events were dropped.";
  return hasEnded(health) ? "No operations in this window." : "No operation has been reported in this window.";
}
