/** The timeline's words: the ranks' names, what each is stuck in, and the lane of marks above. */

import { formatCount, formatDuration, nameCall, spaced } from "../format.js";
import { escapeLabel } from "../plot.js";
import { colourOf } from "../theme.js";
import { toneOf } from "../verdict/answers.js";
import { LANE_PX } from "./scene.js";
import { blocking, isMark, isQueued, LOOKS } from "./spans.js";

/** @import { Finding } from "../types.js" */
/** @import { Scene } from "./scene.js" */

const MIN_LABELLED_ROW_PX = 18;
const MAX_CULPRITS = 64;
const MAX_FLAGS = 24;
const MAX_FLAG_SHIFT_PX = 240; // from its pole
const FLAG_CHARACTER_PX = 7.5;
const STEP_LABEL_PX = 76;
const MIN_STEP_GAP = 0.8; // of a label's room, so that a little jitter drops no label
const CHARACTER_PX = 7;
const MIN_WRITTEN_ROW_PX = 26;
/** On a narrower chart, a whole label would hide its row. */
const MIN_WORDY_PX = 520;

/** The rows of culprits, each with its first finding. The root cause leads, and is alone if there are too many. @param {Scene} scene @returns {Map<number, Finding>} */
export function culpritRows({ findings, rowOf, rowCount }) {
  const rows = findings
    .filter((finding) => finding.open)
    .flatMap((finding) =>
      finding.culprits.map((rank) => /** @type {const} */ ([rowOf.get(rank) ?? -1, finding])),
    )
    .filter(([row]) => row >= 0);
  const leading = rows.filter(([, finding]) => finding === rows[0][1]);
  const fits = (/** @type {unknown[]} */ some) => Math.min(some.length, rowCount) <= MAX_CULPRITS;
  const shown = [rows, leading].find(fits) ?? [];
  // A map keeps a key's first place and its last value.
  return new Map([...shown, ...shown.toReversed()]);
}

/** A culprit has its finding's colour, so that a busy rank does not look hung. @param {Finding | undefined} finding */
export const rowColour = (finding) => (finding ? `--${toneOf(finding)}` : "--text");

/** @param {number} rowPx */
const strideOf = (rowPx) => 2 ** Math.max(0, Math.ceil(Math.log2(MIN_LABELLED_ROW_PX / rowPx)));

/** The culprits that have room for a label. @param {Map<number, Finding>} culprits @param {number} rowPx */
function namedRows(culprits, rowPx) {
  /** @type {number[]} */
  const rows = [];
  for (const row of culprits.keys()) {
    if (rows.every((other) => Math.abs(row - other) >= strideOf(rowPx))) rows.push(row);
  }
  return rows.sort((a, b) => a - b);
}

/** @param {Scene} scene */
export function rankTicks(scene) {
  const { ranks, rowPx } = scene;
  const culprits = culpritRows(scene);
  const [stride, named] = [strideOf(rowPx), namedRows(culprits, rowPx)];
  const rows = [...named];
  for (let row = 0; row < ranks.length; row += stride) {
    if (named.every((culprit) => Math.abs(culprit - row) >= Math.max(1, 0.6 * stride)))
      rows.push(row);
  }
  /** @param {number} row */
  const label = (row) =>
    named.includes(row)
      ? `<span style="color:${colourOf(rowColour(culprits.get(row)))}"><b>rank ${ranks[row]}</b></span>`
      : `rank ${ranks[row]}`;
  return { tickvals: rows, ticktext: rows.map(label) };
}

/** @param {string} text @param {string} colour @param {object} place */
const label = (text, colour, place) => ({
  text: `&nbsp;${escapeLabel(text)}&nbsp;`,
  showarrow: false,
  bgcolor: colourOf("--card"),
  borderpad: 1,
  font: { color: colourOf(colour), size: 11.5 },
  ...place,
});

/**
 * What a rank is stuck in. A host that runs ahead has queued more, which its device has not reached.
 * @param {import("../types.js").Span[]} spans its open ones
 * @param {boolean} [isBrief]
 */
export function describeWait(spans, isBrief = false) {
  const oldest = spans.toSorted((a, b) => a.start_us - b.start_us);
  const running = oldest.find((one) => !isQueued(one));
  const span = running ?? oldest[0];
  const call = `${nameCall(span)}${span.group ? ` of group ${span.group}` : ""}`;
  const waited = formatDuration((span.end_us - span.start_us) / 1e6);
  if (isBrief) return `${span.op}, ${running ? waited : "queued"}`;
  return running ? `in ${call} for ${waited}` : `${call} queued for ${waited}, not started`;
}

/** At the right end of a row, what its rank is stuck in, or why it is the culprit. @param {Scene} scene @param {number} widthPx */
export function rowLabels(scene, widthPx) {
  const isNarrow = widthPx < MIN_WORDY_PX;
  const { pieces, rowPx, ranks, stretch, timeline, findings } = scene;
  const hung = pieces.find(([look]) => look === LOOKS.hung)?.[1] ?? [];
  const culprits = culpritRows(scene);
  /** @type {Map<number, string>} */
  const texts = new Map();
  for (const [row, own] of rowPx < MIN_LABELLED_ROW_PX ? [] : Map.groupBy(hung, ({ row }) => row)) {
    texts.set(row, describeWait(own.map(({ span }) => span), isNarrow));
  }
  // A culprit's state is that of now, so it does not belong on a stretch before the trouble.
  const troubleInSight = hung.length > 0 || stretch.endUs >= timeline.now_us;
  for (const row of troubleInSight ? namedRows(culprits, rowPx) : []) {
    const finding = blocking(findings).find((one) => one === culprits.get(row));
    const { state, site } = finding?.evidence.ranks?.find((one) => one.rank === ranks[row]) ?? {};
    const text = [state, !isNarrow && site].filter(Boolean).join(" at ");
    if (text && !texts.has(row)) texts.set(row, text);
  }
  const end = { xref: "paper", x: 1, xanchor: "right", xshift: -8 };
  return [...texts].map(([row, text]) =>
    label(text, rowColour(culprits.get(row)), { ...end, y: row + 0.07 }),
  );
}

/**
 * The names of the operations and spans that are long enough to hold them.
 * @param {Scene} scene @param {(us: number) => number} xOf @param {number} pixelUs
 */
export function barLabels({ pieces, rowPx, stretch }, xOf, pixelUs) {
  /** @type {{row: number, atUs: number, halfUs: number, text: string, colour: string}[]} */
  const written = [];
  /** What is drawn on top is labelled first. @type {import("./scene.js").Piece[]} */
  const above = [];
  for (const [look, own] of rowPx < MIN_WRITTEN_ROW_PX ? [] : pieces.toReversed()) {
    for (const piece of look.hatch || look === LOOKS.waiting || look === LOOKS.queued ? [] : own) {
      const { span, row } = piece;
      const text = isMark(span) ? (span.op !== "pipeline" && span.site) || "" : nameCall(span);
      const fromUs = Math.max(piece.startUs, stretch.startUs);
      const toUs = Math.min(piece.endUs, stretch.endUs);
      const [atUs, halfUs] = [(fromUs + toUs) / 2, (text.length * CHARACTER_PX * pixelUs) / 2];
      if (!text || toUs - fromUs < 2 * halfUs) continue;
      const covered =
        above.some(
          (one) => one.row === row && one.startUs < atUs + halfUs && one.endUs > atUs - halfUs,
        ) ||
        written.some((one) => one.row === row && Math.abs(one.atUs - atUs) < one.halfUs + halfUs);
      if (!covered)
        written.push({ row, atUs, halfUs, text, colour: isMark(span) ? "--muted" : "--card" });
    }
    above.push(...own.filter(({ span }) => !isMark(span)));
  }
  return {
    name: "names",
    mode: "text",
    x: written.map(({ atUs }) => xOf(atUs)),
    y: written.map(({ row }) => row + 0.07),
    text: written.map(({ text }) => escapeLabel(text)),
    textfont: { size: 11, color: written.map(({ colour }) => colourOf(colour)) },
  };
}

/**
 * Each finding's label takes the free place nearest to its pole. One with no such place is left out.
 * @template {{kind: string, began_us: number}} Flagged
 * @param {Flagged[]} findings @param {Scene["stretch"]} stretch @param {number} pixelUs
 */
function placeFlags(findings, stretch, pixelUs) {
  /** @type {{finding: Flagged, text: string, fromUs: number, toUs: number}[]} */
  const placed = [];
  for (const finding of findings.toSorted((a, b) => a.began_us - b.began_us)) {
    const [text, atUs] = [spaced(finding.kind).toUpperCase(), finding.began_us];
    const widthUs = (text.length + 2) * FLAG_CHARACTER_PX * pixelUs;
    const beside = placed.flatMap(({ fromUs, toUs }) => [toUs, fromUs - widthUs]);
    const [fromUs] = [atUs, atUs - widthUs, ...beside]
      .filter((us) => us >= stretch.startUs && us + widthUs <= stretch.endUs)
      .filter((us) => Math.abs(us - atUs) <= MAX_FLAG_SHIFT_PX * pixelUs)
      .filter((us) => placed.every((other) => other.toUs <= us || other.fromUs - widthUs >= us))
      .sort((a, b) => Math.abs(a - atUs) - Math.abs(b - atUs));
    if (fromUs !== undefined) placed.push({ finding, text, fromUs, toUs: fromUs + widthUs });
  }
  return placed;
}

/**
 * Steps, named spans and findings, above the rows.
 * @param {Scene} scene @param {(us: number) => number} xOf @param {number} pixelUs
 */
export function lane({ timeline, stretch, rowPx, rowCount }, xOf, pixelUs) {
  /** @param {number} px above the first row */
  const above = (px) => -0.5 - px / rowPx;
  /** @param {number} us */
  const inSight = (us) => us >= stretch.startUs && us <= stretch.endUs;
  const steps = timeline.steps.filter(({ at_us }) => inSight(at_us));
  const stepPx =
    steps.length > 1
      ? (steps[steps.length - 1].at_us - steps[0].at_us) / (steps.length - 1) / pixelUs
      : Infinity;
  // Chosen by number where they can be, so that labels stay on their steps as the window moves.
  const every = [1, 2, 5, 10, 20, 50, 100].find((count) => count * stepPx >= STEP_LABEL_PX) ?? 200;
  const consecutive = steps.length < 2 || steps[1].step === steps[0].step + 1;
  const labelUs = STEP_LABEL_PX * pixelUs;
  /** @type {typeof steps} */
  const named = [];
  for (const [at, one] of steps.entries()) {
    // The mean distance is not enough: around a pause, steps lie far closer than that.
    const clear = one.at_us - (named.at(-1)?.at_us ?? -Infinity) >= MIN_STEP_GAP * labelUs;
    const chosen = (consecutive ? one.step : at) % every === 0;
    if (chosen && clear && stretch.endUs - one.at_us > labelUs) named.push(one);
  }
  const bottom = stepPx >= 40 ? rowCount - 0.5 : above(1);
  const ticks = {
    name: "step",
    mode: "lines",
    line: { color: colourOf("--line-strong"), width: 1 },
    x: steps.flatMap(({ at_us }) => [xOf(at_us), xOf(at_us), null]),
    y: steps.flatMap((step) => [above(named.includes(step) ? LANE_PX - 5 : 6), bottom, null]),
  };
  const words = {
    mode: "text",
    textposition: "middle right",
    x: named.map(({ at_us }) => xOf(at_us + 3 * pixelUs)),
    y: named.map(() => above(15)),
    text: named.map(({ step }) => `step ${formatCount(step)}`),
  };
  const spans = {
    name: "named spans",
    mode: "lines",
    line: { color: colourOf(LOOKS.span.colour), width: 5 },
    x: timeline.marks.flatMap(({ start_us, end_us }) => [
      xOf(start_us),
      xOf(Math.max(end_us, start_us + 2 * pixelUs)),
      null,
    ]),
    y: timeline.marks.flatMap(() => [above(4), above(4), null]),
  };
  const top = { y: above(15), borderpad: 2 };
  const spanNames = timeline.marks.flatMap(({ name, start_us, end_us }) => {
    const [fromUs, toUs] = [Math.max(start_us, stretch.startUs), Math.min(end_us, stretch.endUs)];
    if (!name || toUs - fromUs < name.length * CHARACTER_PX * pixelUs) return [];
    return label(name, LOOKS.span.colour, { ...top, x: xOf((fromUs + toUs) / 2) });
  });

  const found = timeline.findings.filter(({ began_us }) => inSight(began_us)).slice(0, MAX_FLAGS);
  const flags = placeFlags(found, stretch, pixelUs).map(({ finding, text, fromUs }) =>
    label(text, "--card", {
      ...top,
      x: xOf(fromUs),
      xanchor: "left",
      bgcolor: colourOf(`--${toneOf(finding)}`),
      font: { color: colourOf("--card"), size: 10, weight: 650 },
    }),
  );
  const poles = found.map((finding) => ({
    type: "line",
    x0: xOf(finding.began_us),
    x1: xOf(finding.began_us),
    y0: above(LANE_PX - 3),
    y1: rowCount - 0.5,
    line: { color: colourOf(`--${toneOf(finding)}`), width: 1.5 },
  }));
  return {
    traces: [ticks, words, spans],
    annotations: [...spanNames.slice(0, MAX_FLAGS), ...flags],
    shapes: poles,
  };
}
