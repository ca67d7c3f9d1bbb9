/** The chart, and what the pointer and the keys do on it. Every change goes to the address. */

import { address, change } from "../address.js";
import { useKeys } from "../keys.js";
import { Plot } from "../plot.js";
import { writeRanks } from "../rank_sets.js";
import { html } from "../ui.js";
import { useLayoutEffect, useRef, useState } from "../vendor/hooks.js";
import { buildFigure, MAX_ROOMY_RANKS } from "./figure.js";
import { placeAt } from "./scene.js";
import { selecting } from "./selection.js";
import { spanUnder, Tooltip } from "./tooltip.js";

/** @import { Stretch } from "../plot.js" */
/** @import { Scene } from "./scene.js" */
/** @import { Point } from "./tooltip.js" */

const MIN_STRETCH_US = 20;
const MAX_STRETCH_US = 400 * 864e8;
const CLICK_PX = 4;
const WHEEL_PAUSE_MS = 90;

const UNZOOMED = { from: null, to: null, last: null, ranks: null };

export const resetZoom = () => change(UNZOOMED);

/** @param {Stretch} stretch */
function zoomTo({ startUs, endUs }) {
  const from = Math.max(0, Math.round(startUs));
  return {
    from,
    to: from + Math.round(Math.min(MAX_STRETCH_US, Math.max(endUs - startUs, MIN_STRETCH_US))),
  };
}

/** @param {Stretch} stretch @param {number} factor @param {number} [pivotUs] what stays in place */
export function scaled({ startUs, endUs }, factor, pivotUs = (startUs + endUs) / 2) {
  return zoomTo({
    startUs: pivotUs - (pivotUs - startUs) * factor,
    endUs: pivotUs + (endUs - pivotUs) * factor,
  });
}

/** The ranks near a row, few enough to be told apart. @param {number[]} ranks @param {number} row */
export function ranksAround(ranks, row) {
  const first = Math.max(0, Math.min(ranks.length - 16, Math.round(row / 8) * 8 - 8));
  return writeRanks(ranks.slice(first, first + 16));
}

/** @param {{scene: Scene, originUs: number}} props */
export function Chart({ scene, originUs }) {
  const { stretch, ranks, rowCount } = scene;
  const [point, setPoint] = useState(/** @type {Point | null} */ (null));
  const [pressed, setPressed] = useState(/** @type {MouseEvent | null} */ (null));
  const [drags, setDrags] = useState(0);
  const holder = useRef(/** @type {HTMLElement | null} */ (null));
  const wheel = useRef({ factor: 1, timer: 0 });
  const callBeforeClick = useRef(/** @type {string | null} */ (null));

  /** @param {MouseEvent} event @returns {Point} */
  function pointOf({ clientX, clientY }) {
    const { left, top, width } = /** @type {HTMLElement} */ (
      holder.current
    ).getBoundingClientRect();
    return { xPx: clientX - left, yPx: clientY - top, widthPx: width };
  }

  /** Selects a collective, or goes closer into a heatmap. @param {Point} at */
  function click(at) {
    const { row, atUs } = placeAt(scene, at);
    if (atUs < stretch.startUs || row < -0.5 || row > rowCount - 0.5) return;
    const span = spanUnder(scene, at);
    if (span || !scene.heat) return change({ call: span && selecting(span) });
    const fewer = rowCount > MAX_ROOMY_RANKS && { ranks: ranksAround(ranks, row) };
    change({ ...scaled(stretch, 1 / 8, atUs), ...fewer });
  }

  useLayoutEffect(() => {
    if (!pressed) return;
    /** @param {PointerEvent} event */
    function release({ type, clientX, clientY }) {
      setPressed(null);
      const movedPx = pressed
        ? Math.hypot(clientX - pressed.clientX, clientY - pressed.clientY)
        : 0;
      if (pressed?.detail === 1 && type === "pointerup" && movedPx < CLICK_PX)
        click(pointOf(pressed));
    }
    const listening = new AbortController();
    for (const name of /** @type {const} */ (["pointerup", "pointercancel"])) {
      addEventListener(name, release, { signal: listening.signal });
    }
    return () => listening.abort();
  }, [pressed]);

  /** @param {Record<string, number | undefined>} moved what Plotly says of a drag */
  function dragged(moved) {
    if (!Object.keys(moved).some((key) => key.includes(".range["))) return;
    const [startUs, endUs] = [stretch.startUs, stretch.endUs].map((beforeUs, end) => {
      const seconds = moved[`xaxis.range[${end}]`];
      return seconds === undefined ? beforeUs : originUs + seconds * 1e6;
    });
    const [bottom, top] = [moved["yaxis.range[0]"] ?? rowCount, moved["yaxis.range[1]"] ?? -1];
    const chosen = ranks.slice(Math.max(0, Math.round(top)), Math.max(1, Math.round(bottom) + 1));
    const narrowed = bottom - top < rowCount && chosen.length > 0; // and not merely panned
    change({ ...zoomTo({ startUs, endUs }), ...(narrowed && { ranks: writeRanks(chosen) }) });
    setDrags(drags + 1); // Plotly has moved the axes, even if the address stays the same
  }

  /** @param {MouseEvent} event */
  function press(event) {
    if (event.button !== 0) return;
    setPressed(event);
    if (event.detail === 1) callBeforeClick.current = address.value.query.get("call");
    // Plotly's own double click is timed in script, and so is missed while the page draws.
    // What its first click selected is taken back.
    if (event.detail === 2) change({ ...UNZOOMED, call: callBeforeClick.current });
  }

  /** Ctrl and the wheel, or a pinch. The bare wheel scrolls the page. @param {WheelEvent} event */
  function turn(event) {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    const { atUs } = placeAt(scene, pointOf(event));
    wheel.current.factor *= Math.exp(Math.max(-40, Math.min(40, event.deltaY)) / 100);
    wheel.current.timer ||= setTimeout(() => {
      change(scaled(stretch, wheel.current.factor, atUs), { replace: true });
      wheel.current = { factor: 1, timer: 0 };
    }, WHEEL_PAUSE_MS);
  }

  const pivotUs = point ? placeAt(scene, point).atUs : undefined;
  /** @param {number} share of the window */
  function pan(share) {
    const byUs = share * (stretch.endUs - stretch.startUs);
    change(zoomTo({ startUs: stretch.startUs + byUs, endUs: stretch.endUs + byUs }), {
      replace: true,
    });
  }
  useKeys({
    w: () => change(scaled(stretch, 0.5, pivotUs), { replace: true }),
    s: () => change(scaled(stretch, 2, pivotUs), { replace: true }),
    a: () => pan(-0.25),
    d: () => pan(0.25),
    0: resetZoom,
  });

  return html`<div class="chart" ref=${holder} onMouseDownCapture=${press} onWheel=${turn}
    onPointerMove=${(/** @type {PointerEvent} */ event) => setPoint(pointOf(event))}
    onPointerLeave=${() => setPoint(null)}>
    <${Plot} label="Timeline" heightPx=${scene.heightPx} inputs=${[scene, drags]} held=${pressed !== null}
      build=${(/** @type {number} */ widthPx) => buildFigure(scene, originUs, widthPx)}
      events=${{ plotly_relayout: dragged }} />
    ${point && !pressed && html`<${Tooltip} ...${{ scene, point }} />`}
  </div>`;
}
