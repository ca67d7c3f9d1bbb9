/** A Plotly chart as a component, in the page's theme. */

import { urlOf } from "./address.js";
import { formatClock } from "./format.js";
import { Shared } from "./store.js";
import { colourOf, theme } from "./theme.js";
import { html, useWidth } from "./ui.js";
import { useEffect, useRef } from "./vendor/hooks.js";

/** @typedef {{data: object[], layout: Record<string, any>}} Figure */
/** @typedef {{startUs: number, endUs: number}} Stretch */

const CONFIG = {
  showSendToCloud: false, // or plotly.js offers to upload the chart
  displayModeBar: false,
  showTips: false,
  showAxisRangeEntryBoxes: false,
  doubleClick: false,
};
const RETRY_MS = 1000;
const TICK_STEPS_S = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21_600];

const loaded = new Shared(false);
let requested = false;

/** Plotly is several megabytes, so it comes only once the verdict is on screen. */
export function usePlotly() {
  useEffect(() => {
    if (!requested) loadPlotly();
  }, []);
}

function loadPlotly() {
  requested = true;
  const script = document.createElement("script");
  script.src = urlOf("static/plotly.min.js");
  script.onload = () => loaded.set(true);
  script.onerror = () => {
    script.remove();
    setTimeout(loadPlotly, RETRY_MS);
  };
  document.head.append(script);
}

/** Plotly reads a subset of HTML in labels, and `%{...}` in templates. @param {string} text */
export const escapeLabel = (text) => text.replace(/[&<>%]/g, (sign) => `&#${sign.charCodeAt(0)};`);

/** @param {Record<string, unknown>} [own] */
export const axis = (own) => ({
  gridcolor: colourOf("--line"),
  zeroline: false,
  ticks: "",
  tickangle: 0,
  ticklabelstandoff: 6,
  fixedrange: true,
  ...own,
});

/**
 * Ticks that tell the time of day, on an axis of seconds from `originUs`. Plotly's date axis
 * stops at tenths of a millisecond.
 * @param {Stretch} stretch @param {number} originUs @param {number} widthPx
 */
export function timeTicks({ startUs, endUs }, originUs, widthPx) {
  const gapPx = Math.min(120, Math.max(widthPx / 4, endUs - startUs < 1e4 ? 110 : 76));
  const leastUs = Math.max(1, (gapPx * (endUs - startUs)) / Math.max(gapPx, widthPx));
  const decade = 10 ** Math.floor(Math.log10(leastUs));
  const stepsUs =
    leastUs < 1e6 ? [1, 2, 5, 10].map((n) => n * decade) : TICK_STEPS_S.map((s) => s * 1e6);
  const stepUs = stepsUs.find((us) => us >= leastUs) ?? Math.ceil(leastUs / 864e8) * 864e8;
  const decimals = Math.max(0, 6 - Math.floor(Math.log10(stepUs)));
  const firstUs = Math.ceil(startUs / stepUs) * stepUs;
  const length = Math.floor((endUs - firstUs) / stepUs) + 1;
  const ticksUs = Array.from({ length }, (_, index) => firstUs + index * stepUs);
  /** @param {number} us */
  const day = (us) =>
    new Date(us / 1000).toLocaleDateString("en-US", { month: "short", day: "numeric" });
  /** @param {number} us */
  const label = (us) =>
    stepUs < 216e8 ? formatClock(us, decimals) : `${day(us)}, ${formatClock(us).slice(0, 5)}`;
  return {
    range: [startUs, endUs].map((us) => (us - originUs) / 1e6),
    tickvals: ticksUs.map((us) => (us - originUs) / 1e6),
    ticktext: ticksUs.map(label),
    ticklabeloverflow: "hide past div",
  };
}

/**
 * Draws `build(widthPx)` whenever `inputs`, the width or the theme change, unless it is `held`.
 * @param {{label: string, heightPx: number, build: (widthPx: number) => Figure, inputs: unknown[],
 *   held?: boolean, events?: Record<string, (detail: any) => void>}} props
 */
export function Plot({ label, heightPx, build, inputs, held = false, events = {} }) {
  const [holder, widthPx] = useWidth();
  const ready = loaded.use();
  const wanted = [...inputs, widthPx, heightPx, theme.use()];
  const drawn = useRef(/** @type {unknown[]} */ ([]));
  const newestEvents = useRef(events);
  newestEvents.current = events;

  usePlotly();
  useEffect(() => {
    const element = /** @type {HTMLElement} */ (holder.current);
    return () => globalThis.Plotly?.purge(element);
  }, []);

  useEffect(() => {
    const unchanged = wanted.every((value, at) => value === drawn.current[at]);
    if (!ready || !widthPx || held || unchanged || !holder.current) return;
    const isFirst = drawn.current.length === 0;
    drawn.current = wanted;
    const { data, layout } = build(widthPx);
    const { fontFamily: family } = getComputedStyle(document.body);
    const themed = {
      width: widthPx,
      height: heightPx,
      paper_bgcolor: "transparent",
      plot_bgcolor: "transparent",
      font: { family, size: 11, color: colourOf("--muted") },
      hoverlabel: {
        bgcolor: colourOf("--card"),
        bordercolor: colourOf("--line-strong"),
        font: { family, size: 12, color: colourOf("--text") },
      },
      showlegend: false,
      dragmode: false, // or a finger on a chart could not scroll the page
      ...layout,
    };
    Plotly.react(holder.current, data, themed, CONFIG).then((plot) => {
      for (const name of isFirst ? Object.keys(events) : []) {
        plot.on?.(name, (detail) => newestEvents.current[name](detail)); // purged meanwhile?
      }
    });
  });

  const style = { height: `${heightPx}px` };
  return html`<div class="plot" role="img" aria-label=${label} ref=${holder} style=${style} />`;
}
