/** The finding that the address names. A link outlives it, so it may be closed by now. */

import { wholeNumber } from "../address.js";
import { getPart, usePoll } from "../api.js";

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
