/** The timeline as Plotly's traces and layout. The x axis counts seconds from `originUs`. */

import { formatClock, formatDuration, nameCall, spaced } from "../format.js";
import { blocking, chooseLooks, drawnEndUs, isMark, LOOKS } from "./spans.js";

/** @import { Finding, Heatmap, Span, Timeline } from "../types.js" */
/** @import { Look } from "./spans.js" */
/**
 * @typedef {object} Scene
 * @property {Timeline} timeline
 * @property {Finding[]} findings
 * @property {import("./window.js").Stretch} stretch
 * @property {[number, number]} rows the values of the y axis at the top and at the bottom
 * @property {number} originUs
 * @property {number} widthPx
 */

export const MARGIN = { l: 76, r: 12, t: 8, b: 28 };
/** Up to this many ranks all have room, so that zooming is only in time. */
const MAX_ROOMY_RANKS = 24;
const MIN_SPAN_PX = 1.2;
const MIN_SPACED_ROW_PX = 4;
const MIN_LABELLED_ROW_PX = 18;
const MAX_CULPRIT_BANDS = 64;
const TICK_STEPS_S = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21_600];

/** @param {number} worldSize */
export function heightPx(worldSize) {
  return Math.min(520, Math.max(88, worldSize * 44)) + MARGIN.t + MARGIN.b;
}

/** Plotly reads a subset of HTML in labels. @param {string} text */
function escapeLabel(text) {
  return text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

/** @param {string} variable */
function colourOf(variable) {
  return getComputedStyle(document.documentElement).getPropertyValue(variable).trim();
}

/** @param {Scene} scene */
export function usPerPx({ stretch, widthPx }) {
  return (stretch.endUs - stretch.startUs) / Math.max(1, widthPx - MARGIN.l - MARGIN.r);
}

/** @param {Scene} scene */
export function rowHeightPx({ timeline, rows }) {
  return (heightPx(timeline.world_size) - MARGIN.t - MARGIN.b) / (rows[1] - rows[0]);
}

/** The spans in sight by their look, in the order of drawing. @param {Omit<Scene, "widthPx">} scene */
export function spansByLook({ timeline, findings, stretch }) {
  const lookOf = chooseLooks(findings);
  const groups = new Map(Object.values(LOOKS).map((look) => [look, /** @type {Span[]} */ ([])]));
  for (const span of timeline.spans) {
    if (span.start_us <= stretch.endUs && drawnEndUs(span) >= stretch.startUs) {
      groups.get(lookOf(span))?.push(span);
    }
  }
  return [...groups].filter(([, spans]) => spans.length > 0);
}

/**
 * All spans of one look as a single filled path. As bars, each would be an element of its own,
 * and thousands of those cannot be drawn every second.
 * @param {Look} look @param {Span[]} spans @param {Scene} scene
 */
function spanTrace(look, spans, scene) {
  const { stretch, originUs } = scene;
  const pixelUs = usPerPx(scene);
  // Gaps between rows of a pixel or two would only shimmer.
  const band =
    rowHeightPx(scene) < MIN_SPACED_ROW_PX && !isMark(spans[0]) ? [-0.5, 0.5] : look.band;
  const x = [];
  const y = [];
  for (const span of spans) {
    const startUs = Math.max(span.start_us, stretch.startUs - 2000 * pixelUs);
    const endUs = Math.min(drawnEndUs(span), stretch.endUs + 2000 * pixelUs);
    const left = (startUs - originUs) / 1e6;
    const right = (Math.max(endUs, startUs + MIN_SPAN_PX * pixelUs) - originUs) / 1e6;
    const [top, bottom] = band.map((offset) => span.rank + offset);
    x.push(left, right, right, left, null);
    y.push(top, top, bottom, bottom, null);
  }
  const colour = colourOf(look.colour);
  const hatch = { shape: look.hatch, fgcolor: colour, bgcolor: colourOf("--bad-soft"), size: 7 };
  return {
    type: "scatter",
    name: look.label,
    mode: "none",
    fill: "toself",
    fillcolor: colour,
    ...(look.hatch && { fillpattern: { ...hatch, solidity: 0.22 } }),
    x,
    y,
  };
}

/** @param {Heatmap} heatmap @param {Scene} scene */
function heatmapTrace({ share, bin_us, ranks_per_row }, { timeline, originUs }) {
  return {
    type: "heatmap",
    z: share,
    x0: (timeline.start_us + bin_us / 2 - originUs) / 1e6,
    dx: bin_us / 1e6,
    y0: (ranks_per_row - 1) / 2,
    dy: ranks_per_row,
    ygap: share.length <= MAX_ROOMY_RANKS ? 6 : 0,
    zmin: 0,
    zmax: 1,
    colorscale: [
      [0, colourOf("--heat-low")],
      [1, colourOf("--heat-high")],
    ],
    showscale: false,
  };
}

/** Ticks that tell the time of day. Plotly's date axis stops at tenths of a millisecond. @param {Scene} scene */
function timeTicks(scene) {
  const { stretch, originUs } = scene;
  const leastUs = Math.max(1, 130 * usPerPx(scene));
  const decade = 10 ** Math.floor(Math.log10(leastUs));
  const stepsUs =
    leastUs < 1e6 ? [1, 2, 5, 10].map((n) => n * decade) : TICK_STEPS_S.map((s) => s * 1e6);
  const stepUs = stepsUs.find((us) => us >= leastUs) ?? Math.ceil(leastUs / 864e8) * 864e8;
  const decimals = Math.max(0, 6 - Math.floor(Math.log10(stepUs)));
  const firstUs = Math.ceil(stretch.startUs / stepUs) * stepUs;
  const length = Math.floor((stretch.endUs - firstUs) / stepUs) + 1;
  const ticksUs = Array.from({ length }, (_, index) => firstUs + index * stepUs);
  /** @param {number} us */
  const label = (us) =>
    stepUs < 216e8 ? formatClock(us, decimals) : new Date(us / 1000).toLocaleString();
  return { tickvals: ticksUs.map((us) => (us - originUs) / 1e6), ticktext: ticksUs.map(label) };
}

/** @param {Scene} scene @param {number} rowPx @param {Map<number, Finding>} culprits */
function rankTicks({ rows, timeline }, rowPx, culprits) {
  const stride = 2 ** Math.max(0, Math.ceil(Math.log2(MIN_LABELLED_ROW_PX / rowPx)));
  const named = [...culprits.keys()].filter(
    (rank, index, all) => index === 0 || Math.abs(rank - all[index - 1]) >= stride,
  );
  const ranks = named.filter((rank) => rank >= rows[0] && rank <= rows[1]);
  const first = Math.max(0, Math.ceil(rows[0] / stride) * stride);
  for (let rank = first; rank <= rows[1] && rank < timeline.world_size; rank += stride) {
    if (named.every((culprit) => Math.abs(culprit - rank) >= stride)) ranks.push(rank);
  }
  const marked = `<span style="color:${colourOf("--bad")}"><b>`;
  /** @param {number} rank */
  const label = (rank) =>
    culprits.has(rank) ? `${marked}rank ${rank}</b></span>` : `rank ${rank}`;
  return { tickvals: ranks, ticktext: ranks.map(label) };
}

/**
 * At the right end of a row, what its rank is stuck in, or why it is the culprit.
 * @param {Span[]} stuck @param {Map<number, Finding>} culprits @param {Scene} scene
 */
function rowLabels(stuck, culprits, { rows, stretch, timeline }) {
  /** @type {Map<number, string>} */
  const texts = new Map();
  for (const span of [...stuck].sort((a, b) => b.start_us - a.start_us)) {
    const waited = formatDuration((span.end_us - span.start_us) / 1e6);
    const group = span.group ? ` of group ${span.group}` : "";
    texts.set(span.rank, `in ${nameCall(span)}${group} for ${waited}`);
  }
  // A culprit's state is that of now, so it does not belong on a stretch before the trouble.
  const troubleInSight = stuck.length > 0 || stretch.endUs >= timeline.now_us;
  for (const [rank, finding] of troubleInSight ? culprits : []) {
    const { state, site } = finding.evidence.ranks?.find((one) => one.rank === rank) ?? {};
    const text = [state && spaced(state), site].filter(Boolean).join(" at ");
    if (text && !texts.has(rank)) texts.set(rank, text);
  }
  return [...texts]
    .filter(([rank]) => rank >= rows[0] && rank <= rows[1])
    .map(([rank, text]) => ({
      text: `&nbsp;${escapeLabel(text)}&nbsp;`,
      xref: "paper",
      x: 1,
      xanchor: "right",
      xshift: -10,
      y: rank + 0.05,
      showarrow: false,
      bgcolor: colourOf("--card"),
      bordercolor: colourOf("--card"),
      borderpad: 3,
      font: { color: colourOf(culprits.has(rank) ? "--bad" : "--text"), size: 12 },
    }));
}

/** @param {Scene} scene */
export function buildFigure(scene) {
  const { timeline, findings, stretch, rows, originUs, widthPx } = scene;
  const groups = spansByLook(scene);
  const data = [
    timeline.heatmap ? heatmapTrace(timeline.heatmap, scene) : { type: "scatter", x: [], y: [] },
    ...groups.map(([look, spans]) => spanTrace(look, spans, scene)),
  ];
  const culprits = new Map(
    blocking(findings)
      .flatMap((finding) => finding.culprits.map((rank) => /** @type {const} */ ([rank, finding])))
      .slice(0, MAX_CULPRIT_BANDS),
  );
  const rowPx = rowHeightPx(scene);
  const halfBand = Math.max(0.48, 1.5 / rowPx);
  const stuck = groups.find(([look]) => look === LOOKS.hung)?.[1] ?? [];
  const layout = {
    width: widthPx,
    height: heightPx(timeline.world_size),
    margin: { ...MARGIN, autoexpand: false },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    font: { family: getComputedStyle(document.body).fontFamily, color: colourOf("--muted") },
    showlegend: false,
    hovermode: false,
    xaxis: {
      range: [stretch.startUs, stretch.endUs].map((us) => (us - originUs) / 1e6),
      ...timeTicks(scene),
      ticks: "",
      tickangle: 0,
      ticklabeloverflow: "hide past div",
      gridcolor: colourOf("--line"),
      zeroline: false,
    },
    yaxis: {
      range: [rows[1], rows[0]],
      ...rankTicks(scene, rowPx, culprits),
      fixedrange: timeline.world_size <= MAX_ROOMY_RANKS,
      ticks: "",
      ticklabeloverflow: "allow",
      ticklabelstandoff: 8,
      showgrid: false,
      zeroline: false,
    },
    shapes: [...culprits.keys()].map((rank) => ({
      type: "rect",
      xref: "paper",
      x0: 0,
      x1: 1,
      y0: rank - halfBand,
      y1: rank + halfBand,
      line: { color: colourOf("--bad"), width: 1.5 },
    })),
    annotations: rowPx >= MIN_LABELLED_ROW_PX ? rowLabels(stuck, culprits, scene) : [],
  };
  return { data, layout };
}
