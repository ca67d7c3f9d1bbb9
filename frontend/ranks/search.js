/** Finds ranks by what the list shows of them: number, host, state and activity. */

import { parseRanks } from "../rank_sets.js";
import { nameActivity, nameHost, STATES } from "./states.js";

/** @import { Matcher } from "./grid.js" */

/** A set of ranks, with or without the word before it; or else any one word. */
const TERM = /(?<![^\s])(ranks?\s*|#)?(\d[\d:–-]*(?:[\s,]+\d[\d:–-]*)*)(?:,|(?!\S))|\S+/g;
/** What a finding says around a rank and its host, as in "rank 7 on host node-3". */
const FILLERS = ["rank", "ranks", "on", "host", "hosts"];

/** @param {string} text one word, or hosts with commas between @returns {Matcher} */
function wordMatcher(text) {
  const words = text.split(",").filter(Boolean);
  /** @type {Map<string, boolean>} */
  const known = new Map(); // a large job has few distinct texts, and many ranks
  /** @param {string | null} shown */
  function matches(shown) {
    if (shown === null) return false;
    if (!known.has(shown)) known.set(shown, words.some((word) => shown.toLowerCase().includes(word)));
    return known.get(shown) === true;
  }
  return (host, at) =>
    matches(nameHost(host.host)) ||
    matches(STATES[host.states[at]].label) ||
    matches(nameActivity(host.activities[at]));
}

/**
 * Every term must match. Numbers are ranks, unless they begin with a zero or name no rank of the
 * job: then they are part of a host's name.
 * @param {string} search @param {number} worldSize @returns {Matcher}
 */
export function searchMatcher(search, worldSize) {
  const terms = [...search.toLowerCase().matchAll(TERM)].flatMap(([text, prefix, numbers]) => {
    if (!numbers) return FILLERS.includes(text) ? [] : [wordMatcher(text)];
    const ranks = new Set(parseRanks(numbers.replace(/[:–-]$/, ""), worldSize)); // still being typed
    if (!prefix && (/^0\d/.test(numbers) || ranks.size === 0)) {
      return [wordMatcher(numbers.replace(/\s+/g, ","))];
    }
    return [/** @type {Matcher} */ ((host, at) => ranks.has(host.ranks[at]))];
  });
  return (host, at) => terms.every((matches) => matches(host, at));
}
