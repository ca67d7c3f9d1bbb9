/** The finding that the address names. A link outlives it, so it may be closed by now. */

import { changedUrl, wholeNumber } from "../address.js";
import { getPart, usePoll } from "../api.js";
import { formatMoment } from "../format.js";
import { html, Progress } from "../ui.js";

/** @import { Finding, Health } from "../types.js" */

/**
 * `id` is null if the address names none, and `finding` while it has not come.
 * @param {Health} health @param {URLSearchParams} query
 */
export function useLinkedFinding(health, query) {
  const id = wholeNumber(query, "finding");
  // The health holds the open findings, and only the latest closed ones.
  const known = health.findings.find((finding) => finding.id === id);
  const isWanted = id !== null && !known;
  const { data, failure } = usePoll(
    /** @returns {Promise<Finding | null>} */
    async () => (isWanted ? getPart(health, `findings/${id}`) : null),
    [id, isWanted],
    { everyMs: 60_000 },
  );
  return { id, finding: known ?? (data?.id === id ? data : null), failure };
}

/**
 * Says so if the finding that a link names is over, or is not there.
 * @param {{health: Health} & ReturnType<typeof useLinkedFinding>} props
 */
export function LinkNotice({ health, id, finding, failure }) {
  if (id === null || finding?.open) return null;
  if (!finding && ![404, 422].includes(failure?.status ?? 0)) {
    return html`<${Progress} data=${null} failure=${failure} what="the finding" />`;
  }
  const fate = finding
    ? `This link's finding was ${finding.evidence.cut_short ? "last seen" : "over"} at ${formatMoment(finding.ended_us ?? finding.closed_us ?? 0)}.`
    : `This link names finding ${id}, which this attempt does not have.`;
  return html`<p class="notice calm" role="status">
    <strong>${fate}</strong> The job's status is now ${health.status}.
    ${" "}<a href=${changedUrl({ view: null, finding: null })}>Go to its verdict</a>
  </p>`;
}
