/** Who waits for whom, as boxes and arrows that lead to the cause. */

import { rankUrl } from "../address.js";
import { nameRanks } from "../format.js";
import { html, useWidth } from "../ui.js";

/** @import { Arrow, Box, waitGraph } from "./waits.js" */
/** @typedef {{x: number, y: number}} Point */

const BOX_HEIGHT_PX = 66;
const MAX_BOX_WIDTH_PX = 250;
const MIN_BOX_WIDTH_PX = 130;
const ROW_GAP_PX = 8;
const LOOP_PX = 26;

/** @param {{graph: ReturnType<typeof waitGraph>}} props */
export function WaitPicture({ graph: { columns, arrows, caption } }) {
  const [holder, roomPx] = useWidth();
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
    const verb = from.ranks.length === 1 ? "waits for" : "wait for";
    return html`<g class=${tone}>
      <path d="M${x0} ${y0}C${middle} ${y0} ${middle} ${y1} ${x1 - 8} ${y1}" />
      <path class="head" d="M${x1} ${y1}l-8 -4.5v9z" />
      ${count === 2 && y0 === y1 && html`<text x=${middle + 2} y=${y0 - 7}>${verb}</text>`}
    </g>`;
  }

  /** @param {[Box, Point]} entry */
  function drawBox([{ ranks, title, detail, site, guilty }, { x, y }]) {
    const style = `left:${x}px; top:${y}px; width:${boxPx}px; height:${BOX_HEIGHT_PX}px`;
    return html`<a
      class="box ${guilty ? "bad" : "calm"}"
      style=${style}
      href=${ranks.length ? rankUrl(ranks[0]) : undefined}
      title=${[ranks.length ? nameRanks(ranks) : title, detail, site].filter(Boolean).join("\n")}
    >
      <strong>${title}</strong><span>${detail}</span>${site && html`<code>${site}</code>`}
    </a>`;
  }

  return html`<div class="picture scroll" ref=${holder}>
      <div style="width:${size.width}px; height:${size.height}px">
        <svg ...${size} aria-hidden="true">${arrows.map(drawArrow)}</svg>
        ${[...corners].map(drawBox)}
      </div>
    </div>
    ${caption && html`<p class="caption">${caption}</p>`}`;
}
