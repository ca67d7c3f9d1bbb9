/** Sets of ranks as the API writes them: `0-3,8`, or `0-56:8` for every eighth. People may put `rank` first. */

/** Those below `limit`, sorted; null if the text is no such set. @param {string} text @param {number} limit */
export function parseRanks(text, limit) {
  const ranks = new Set();
  for (const part of text
    .replace(/^\s*ranks?/i, "")
    .replace(/\s*[–-]\s*/g, "-")
    .split(/[,\s]+/)
    .filter(Boolean)) {
    const match = /^(\d+)(?:-(\d+)(?::([1-9]\d*))?)?$/.exec(part);
    if (!match) return null;
    const [first, last, stride] = [match[1], match[2] ?? match[1], match[3] ?? 1].map(Number);
    for (let rank = first; rank <= last && rank < limit; rank += stride) ranks.add(rank);
  }
  return /** @type {number[]} */ ([...ranks]).sort((a, b) => a - b);
}

/** @param {number[]} ranks sorted */
export function writeRanks(ranks) {
  const parts = [];
  for (let start = 0; start < ranks.length;) {
    const stride = ranks[start + 1] - ranks[start];
    let end = start;
    while (ranks[end + 1] - ranks[end] === stride) end++;
    if (end - start < 2) end = start;
    const run = `-${ranks[end]}${stride > 1 ? `:${stride}` : ""}`;
    parts.push(ranks[start] + (end > start ? run : ""));
    start = end + 1;
  }
  return parts.join(",");
}
