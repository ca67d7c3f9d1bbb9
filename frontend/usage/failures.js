/** How a job's earlier attempts ended, in words. */

import { formatCount } from "../format.js";

/** Such as "crashed twice and hung once on the way". @param {import("../types.js").JobSummary} job */
export function describeFailures({ earlier_failures }) {
  const phrases = Object.entries(earlier_failures).map(
    ([outcome, count]) =>
      `${outcome === "stopped" ? "was stopped" : outcome} ${["once", "twice"][count - 1] ?? `${formatCount(count)} times`}`,
  );
  return phrases.length ? `${new Intl.ListFormat("en").format(phrases.sort())} on the way` : "";
}
