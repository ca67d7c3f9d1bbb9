/** Numbers, times and ranks as people read them. */

// Making a format costs far more than using it.
const [WHOLE, TENTHS] = [0, 1].map(
  (maximumFractionDigits) => new Intl.NumberFormat("en-US", { maximumFractionDigits }),
);

/** @param {number} value */
export function formatCount(value) {
  return (value < 100 ? TENTHS : WHOLE).format(value);
}

/** @param {number} count @param {string} noun */
export function plural(count, noun) {
  return `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;
}

/** @param {number} seconds */
export function formatDuration(seconds) {
  /** @param {number} value */
  const short = (value) => Number(value.toFixed(value < 9.95 ? 1 : 0));
  if (seconds < 0.0009995) return `${Math.round(Math.max(0, seconds) * 1e6)} µs`;
  if (seconds < 0.9995) return `${short(seconds * 1e3)} ms`;
  if (seconds < 59.5) return `${short(seconds)} s`;
  const whole = Math.round(seconds);
  const minutes = Math.floor(whole / 60);
  const hours = Math.floor(minutes / 60);
  if (hours === 0) return whole % 60 ? `${minutes} min ${whole % 60} s` : `${minutes} min`;
  return hours < 48 ? `${hours} h ${minutes % 60} min` : `${Math.floor(hours / 24)} days`;
}

/** @param {number} bytes */
export function formatBytes(bytes) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.min(units.length - 1, Math.floor(Math.log2(Math.max(1, bytes)) / 10));
  return `${formatCount(bytes / 1024 ** power)} ${units[power]}`;
}

/** @param {number} share from 0 to 1 */
export function formatShare(share) {
  return `${Number((share * 100).toFixed(share < 0.0995 ? 1 : 0))}%`;
}

/** To three significant digits. @param {number} value */
export function formatFigure(value) {
  return value.toLocaleString("en-US", { maximumSignificantDigits: 3 });
}

/** @param {number} gbPerS */
export function formatBandwidth(gbPerS) {
  if (gbPerS >= 1) return `${formatFigure(gbPerS)} GB/s`;
  return gbPerS >= 1e-3
    ? `${formatFigure(gbPerS * 1e3)} MB/s`
    : `${formatFigure(gbPerS * 1e6)} kB/s`;
}

/** @param {number} stepsPerS */
export function formatStepRate(stepsPerS) {
  return stepsPerS > 1.005 || stepsPerS === 0
    ? `${formatFigure(stepsPerS)} steps/s`
    : `${formatFigure(1 / stepsPerS)} s/step`;
}

/** In its largest unit alone. @param {number} seconds */
export function formatAge(seconds) {
  if (seconds < 60) return `${Math.max(0, Math.floor(seconds))} s`;
  if (seconds < 3600) return `${Math.floor(seconds / 60)} min`;
  return seconds < 172_800
    ? `${Math.floor(seconds / 3600)} h`
    : `${Math.floor(seconds / 86_400)} days`;
}

/** @param {{count: number | null, dtype: string | null, bytes?: number}} call */
export function formatData({ count, dtype, bytes }) {
  if (!count) return bytes ? formatBytes(bytes) : null;
  return `${formatCount(count)} × ${dtype ?? "elements"}${bytes ? `, ${formatBytes(bytes)}` : ""}`;
}

/** The local time of day. @param {number} epochUs @param {number} [decimals] of a second */
export function formatClock(epochUs, decimals = 0) {
  const date = new Date(Math.floor(epochUs / 1000));
  const clock = [date.getHours(), date.getMinutes(), date.getSeconds()]
    .map((part) => String(part).padStart(2, "0"))
    .join(":");
  const fraction = String(Math.floor(epochUs) % 1e6).padStart(6, "0");
  return decimals ? `${clock}.${fraction.slice(0, decimals)}` : clock;
}

/** The time of day, with the date and the year unless they are today's. @param {number} epochUs */
export function formatMoment(epochUs) {
  const date = new Date(epochUs / 1000);
  if (date.toDateString() === new Date().toDateString()) return formatClock(epochUs);
  const year = date.getFullYear() === new Date().getFullYear() ? undefined : "numeric";
  const day = date.toLocaleDateString("en-US", { year, month: "short", day: "numeric" });
  return `${day}, ${formatClock(epochUs)}`;
}

const MAX_RUNS = 8;

/** Sorted ranks as `0–3, 9`. A long list is cut, and says its length. @param {number[]} ranks */
export function formatRanks(ranks) {
  const runs = [];
  let start = 0;
  while (start < ranks.length && runs.length < MAX_RUNS) {
    let end = start;
    while (ranks[end + 1] === ranks[end] + 1) end++;
    if (end - start < 2) end = start;
    runs.push(end > start ? `${ranks[start]}–${ranks[end]}` : String(ranks[start]));
    start = end + 1;
  }
  const rest = start < ranks.length ? `, … (${formatCount(ranks.length)} in all)` : "";
  return runs.join(", ") + rest;
}

/** @param {number[]} ranks */
export function nameRanks(ranks) {
  return `${ranks.length === 1 ? "rank" : "ranks"} ${formatRanks(ranks)}`;
}

/** Such as `all_reduce #41`. @param {{op: string | null, seq: number | null}} call */
export function nameCall({ op, seq }) {
  return [op, seq ? `#${seq}` : null].filter(Boolean).join(" ");
}

/** A word of the API, such as `dead_rank`, in prose. @param {string} word */
export function spaced(word) {
  return word.replaceAll("_", " ");
}
