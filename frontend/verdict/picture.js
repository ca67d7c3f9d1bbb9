/** Who waits for whom, as boxes and arrows that lead to the cause. */

import { rankUrl } from "../address.js";
import { nameRanks } from "../format.js";
import { code, html, useWidth } from "../ui.js";

/** @import { Arrow, Box, waitGraph } from "./waits.js" */
/** @typedef {{x: number, y: number}} Point */

const BOX_HEIGHT_PX = 66;
const MAX_BOX_WIDTH_PX = 250;
const MIN_BOX_WIDTH_PX = 130;
const ROW_GAP_PX = 8;
const LOOP_PX = 26;
/** Below this width, as on a phone, boxes side by side would lose their words. */
const MIN_SIDEWAYS_PX = 400;

/** @typedef {ReturnType<typeof waitGraph>} Graph */

/** @param {Box} box @param {string} [style] */
function drawBox({ ranks, title, detail, site, guilty }, style) {
  return html`<a
    class="box ${guilty ? "bad" : "calm"}"
    style=${style}
    href=${ranks.length ? rankUrl(ranks[0]) : undefined}
    title=${[ranks.length ? nameRanks(ranks) : title, detail, site].filter(Boolean).join("\n")}
  >
    <strong>${title}</strong><span>${detail}</span>${code(site)}
  </a>`;
}

/** @param {Box} box */
const verbOf = (box) => (box.ranks.length === 1 ? "waits for" : "wait for");

/** The boxes one below another, with their arrows in words. @param {Graph} graph */
function drawDownward({ columns, arrows }) {
  /** @param {Box} box */
  function step(box) {
    const own = arrows.filter(({ from }) => from === box);
    const tone = own.some(({ inCycle }) => inCycle) ? "bad" : "calm";
    const whom = own.map(({ to }) => to.title).join(" and ");
    return html`${drawBox(box)}${whom && html`<p class="toned ${tone}">${verbOf(box)} ${whom}</p>`}`;
  }
  return html`<div class="downward">${columns.flat().map(step)}</div>`;
}

/** @param {Graph} graph @param {number} roomPx */
function drawSideways({ columns, arrows }, roomPx) {
  const count = columns.length;
  const gapPx = count > 2 ? 34 : 88;
  const fitPx = (roomPx - 2 - (count - 1) * gapPx) / count;
  const boxPx = Math.max(MIN_BOX_WIDTH_PX, Math.min(MAX_BOX_WIDTH_PX, Math.floor(fitPx)));
  const pitchPx = BOX_HEIGHT_PX + ROW_GAP_PX;
  const rows = Math.max(...columns.map((column) => column.length));
  const bodyPx = rows * pitchPx - ROW_GAP_PX;
  const loops = arrows.some(({ from, to }) => to.depth >= from.depth);
  const size = { width: count * (boxPx + gapPx) - gapPx, height: bodyPx + (loops ? LOOP_PX : 0) };

  /** @type {Map<Box, Point>} */
  const corners = new Map();
  columns.forEach((column, across) => {
    column.forEach((box, down) => {
      const y = (down + (rows - column.length) / 2) * pitchPx;
      corners.set(box, { x: across * (boxPx + gapPx), y });
    });
  });

  /** @param {Arrow} arrow */
  function drawArrow({ from, to, inCycle }) {
    const [start, end] = [from, to].map((box) => /** @type {Point} */ (corners.get(box)));
    const tone = inCycle ? "bad" : "calm";
    if (to.depth >= from.depth) {
      const [x0, x1, floor] = [start.x + boxPx / 2, end.x + boxPx / 2, size.height - 2];
      const line = `M${x0} ${start.y + BOX_HEIGHT_PX}V${floor - 10}q0 10 -10 10H${x1 + 10}q-10 0 -10 -10`;
      const tip = end.y + BOX_HEIGHT_PX + 1;
      return html`<g class=${tone} data-loop>
        <path d="${line}V${tip + 6}" /><path class="head" d="M${x1} ${tip}l-4.5 8h9z" />
      </g>`;
    }
    const [x0, x1] = [start.x + boxPx, end.x - 1];
    const [y0, y1] = [start.y, end.y].map((y) => y + BOX_HEIGHT_PX / 2);
    const middle = (x0 + x1 - 8) / 2;
    return html`<g class=${tone}>
      <path d="M${x0} ${y0}C${middle} ${y0} ${middle} ${y1} ${x1 - 8} ${y1}" />
      <path class="head" d="M${x1} ${y1}l-8 -4.5v9z" />
      ${count === 2 && y0 === y1 && html`<text x=${middle + 2} y=${y0 - 7}>${verbOf(from)}</text>`}
    </g>`;
  }

  const boxes = [...corners].map(([box, { x, y }]) =>
    drawBox(box, `left:${x}px; top:${y}px; width:${boxPx}px; height:${BOX_HEIGHT_PX}px`),
  );
  return html`<div style="width:${size.width}px; height:${size.height}px">
    <svg ...${size} aria-hidden="true">${arrows.map(drawArrow)}</svg>
    ${boxes}
  </div>`;
}

/** @param {{graph: Graph}} props */
export function WaitPicture({ graph }) {
  const [holder, roomPx] = useWidth();
  const isNarrow = roomPx > 0 && roomPx < MIN_SIDEWAYS_PX;
  return html`<div class="picture scroll" ref=${holder}>
      ${isNarrow ? drawDownward(graph) : drawSideways(graph, roomPx)}
    </div>
    ${graph.caption && html`<p class="caption">${graph.caption}</p>`}`;
}
