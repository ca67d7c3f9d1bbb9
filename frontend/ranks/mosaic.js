/** The grid of a large job, on a canvas. Culprits are ringed and named, however small the cells. */

import { go, rankUrl } from "../address.js";
import { colourOf, theme } from "../theme.js";
import { Fields, html, useWidth } from "../ui.js";
import { useLayoutEffect, useMemo, useRef, useState } from "../vendor/hooks.js";
import { layOut } from "./layout.js";
import { nameActivity, nameHost, rowsOf, STATES } from "./states.js";

/** @import { Host, RankState } from "../types.js" */
/** @import { RankRow } from "./states.js" */
/** @typedef {ReturnType<typeof layOut>} Layout */

const MAX_PINS = 32;
const MAX_NAMED_PINS = 3;
const NAME_HEIGHT_PX = 24;

/** Hosts' names differ at their ends. @param {CanvasRenderingContext2D} pen @param {string} name @param {number} roomPx */
function fitted(pen, name, roomPx) {
  if (pen.measureText(name).width <= roomPx) return name;
  let text = /^[\d.]+$/.test(name) ? name : name.split(".")[0];
  if (pen.measureText(text).width <= roomPx) return text;
  text = text.slice(-24);
  while (text.length > 1 && pen.measureText(`…${text}`).width > roomPx) text = text.slice(1);
  return `…${text}`;
}

/** @param {CanvasRenderingContext2D} pen in the state's colour @param {RankState} state @param {number[]} corner @param {number} sidePx */
function paintCell(pen, state, [x, y], sidePx) {
  const { shape } = STATES[state];
  if (shape === "hollow" && sidePx > 2)
    return pen.strokeRect(x + 0.5, y + 0.5, sidePx - 1, sidePx - 1);
  if (sidePx < 7) return pen.fillRect(x, y, sidePx, sidePx);
  pen.beginPath();
  pen.roundRect(x, y, sidePx, sidePx, 2);
  pen.fill();
  if (shape !== "cross") return;
  const [near, far] = [0.28 * sidePx, 0.72 * sidePx];
  pen.save();
  pen.strokeStyle = colourOf("--card");
  pen.stroke(
    new Path2D(
      `M${x + near} ${y + near}L${x + far} ${y + far}M${x + far} ${y + near}L${x + near} ${y + far}`,
    ),
  );
  pen.restore();
}

/** @param {HTMLCanvasElement} canvas @param {Layout} layout @param {number} widthPx @param {((host: Host, at: number) => boolean) | undefined} matches */
function paint(canvas, { blocks, corner, pitchPx, named, blockPx, heightPx }, widthPx, matches) {
  canvas.width = widthPx * devicePixelRatio;
  canvas.height = heightPx * devicePixelRatio;
  const pen = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = `10px ${getComputedStyle(canvas).fontFamily}`;
  const sidePx = pitchPx - (pitchPx > 12 ? 2 : pitchPx > 2 ? 1 : 0);
  // Setting the pen costs more than painting a cell, so it is set only when the look changes.
  let penState = "";
  let penOpacity = 1;
  for (const block of blocks) {
    const { host, first, count } = block;
    if (named && first === 0) {
      penState = "";
      pen.globalAlpha = penOpacity = 1;
      pen.fillStyle = colourOf(host.states.includes("culprit") ? "--bad" : "--muted");
      pen.fillText(fitted(pen, nameHost(host.host), blockPx.x - 6), block.x, block.y + 10);
    }
    for (let at = 0; at < count; at++) {
      const state = host.states[first + at];
      const opacity = !matches || matches(host, first + at) ? 1 : 0.15;
      if (opacity !== penOpacity) pen.globalAlpha = penOpacity = opacity;
      if (state !== penState) pen.fillStyle = pen.strokeStyle = colourOf(STATES[state].colour);
      penState = state;
      paintCell(pen, state, corner(block, at), sidePx);
    }
  }
}

/** Rings the culprits, or only the root cause if they are too many, and names the first few. @param {Layout} layout @param {number} widthPx @param {Set<number>} rootCause */
function pins({ blocks, corner, pitchPx }, widthPx, rootCause) {
  const found = blocks.flatMap((block) =>
    block.host.states
      .slice(block.first, block.first + block.count)
      .flatMap((state, at) =>
        state === "culprit" ? [{ block, at, rank: block.host.ranks[block.first + at] }] : [],
      ),
  );
  const leading = found.filter(({ rank }) => rootCause.has(rank));
  const all = [...leading, ...found.filter(({ rank }) => !rootCause.has(rank))];
  const shown = [all, leading].find(({ length }) => length <= MAX_PINS) ?? [];
  /** @type {number[]} */
  const namedYs = [];
  return shown.map(({ block, at, rank }) => {
    const [x, y] = corner(block, at).map((px) => px + (pitchPx - 1) / 2);
    const isNamed =
      namedYs.length < MAX_NAMED_PINS &&
      namedYs.every((other) => Math.abs(y - other) > NAME_HEIGHT_PX);
    if (isNamed) namedYs.push(y);
    return html`<a class="pin ${x > widthPx / 2 ? "leftward" : ""}" href=${rankUrl(rank)}
      aria-label="rank ${rank}" style="left:${x}px; top:${y}px">
      ${isNamed && html`<span>rank ${rank} on ${nameHost(block.host.host)}</span>`}
    </a>`;
  });
}

/** @param {{hosts: Host[], rootCause: number[], matches?: (host: Host, at: number) => boolean}} props */
export function Mosaic({ hosts, rootCause, matches }) {
  const [holder, widthPx] = useWidth();
  const canvas = useRef(/** @type {HTMLCanvasElement | null} */ (null));
  const [hover, setHover] = useState(/** @type {RankRow & {x: number, y: number} | null} */ (null));
  const layout = useMemo(() => (widthPx ? layOut(hosts, widthPx) : null), [hosts, widthPx]);
  const ringed = useMemo(
    () => layout && pins(layout, widthPx, new Set(rootCause)),
    [layout, rootCause.join(), location.href],
  );
  useLayoutEffect(() => {
    if (layout && canvas.current) paint(canvas.current, layout, widthPx, matches);
  }, [layout, matches, theme.use()]);

  /** @param {MouseEvent} event */
  function rankAt({ offsetX: x, offsetY: y }) {
    const cell = layout?.cellAt(x, y);
    return cell ? { ...rowsOf(cell.host)[cell.index], x, y } : null;
  }
  /** @param {MouseEvent} event */
  function open(event) {
    const row = rankAt(event);
    if (row) go(rankUrl(row.rank));
  }
  const side =
    hover &&
    (hover.x < widthPx / 2 ? `left:${hover.x + 14}px` : `right:${widthPx - hover.x + 14}px`);
  const pairs = hover && [
    ["Host", nameHost(hover.host)],
    ["State", STATES[hover.state].label],
    ["Process", nameActivity(hover.activity)],
    ["Step", hover.step || null],
  ];
  return html`<div class="mosaic" ref=${holder}>
    <canvas ref=${canvas} role="img" aria-label="Ranks by host" style="height:${layout?.heightPx ?? 0}px"
      onClick=${open} onPointerLeave=${() => setHover(null)}
      onPointerMove=${(/** @type {PointerEvent} */ event) => setHover(rankAt(event))} />
    ${ringed}
    ${
      hover &&
      html`<div class="tooltip" role="tooltip" style="${side}; top:${hover.y + 8}px">
        <strong>rank ${hover.rank}</strong><${Fields} layout="list" pairs=${pairs} />
      </div>`
    }
  </div>`;
}
