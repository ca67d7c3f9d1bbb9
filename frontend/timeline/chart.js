/** The chart, and what the pointer and the keys do on it. Every change goes to the address. */

import { address, change } from "../address.js";
import { useKeys } from "../keys.js";
import { Plot } from "../plot.js";
import { html } from "../ui.js";
import { useLayoutEffect, useRef, useState } from "../vendor/hooks.js";
import { buildFigure, MAX_ROOMY_RANKS } from "./figure.js";
import { placeAt } from "./scene.js";
import { selecting } from "./selection.js";
import { spanUnder, Tooltip } from "./tooltip.js";
import { useTouch } from "./touch.js";
import {
  GRADUALLY,
  narrowedAround,
  narrowedTo,
  resetZoom,
  scaled,
  shifted,
  unzoomed,
  zoomTo,
} from "./zoom.js";

/** @import { Scene } from "./scene.js" */
/** @import { Point } from "./tooltip.js" */

const CLICK_PX = 4;
const WHEEL_PAUSE_MS = 90;
/** A finger is less exact than a pointer, so a tap also looks this far to its sides. */
const TAP_OFFSETS_PX = [0, -8, 8, -16, 16];
/** @type {Record<string, [number, "row" | "column"]>} */
const ARROWS = {
  ArrowLeft: [-1, "row"],
  ArrowRight: [1, "row"],
  ArrowUp: [-1, "column"],
  ArrowDown: [1, "column"],
};

/** @param {{scene: Scene, originUs: number, step: ReturnType<typeof import("./stepping.js").useStepping>["step"]}} props */
export function Chart({ scene, originUs, step }) {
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
    const fewer = rowCount > MAX_ROOMY_RANKS && narrowedAround(ranks, row);
    change({ ...scaled(stretch, 1 / 8, atUs), ...fewer });
  }

  /** What cannot be selected shows its tooltip instead. @param {MouseEvent} event */
  function tap(event) {
    const exact = pointOf(event);
    const near = TAP_OFFSETS_PX.map((px) => ({ ...exact, xPx: exact.xPx + px }));
    const call = near.find((at) => {
      const span = spanUnder(scene, at);
      return span && selecting(span);
    });
    const isOnHeat = scene.heat && placeAt(scene, exact).row >= -0.5;
    setPoint(call || isOnHeat ? null : exact);
    if (call || isOnHeat) click(call ?? exact);
  }
  const touch = useTouch(stretch, tap);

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
    change({ ...zoomTo({ startUs, endUs }), ...(narrowed && narrowedTo(chosen)) });
    setDrags(drags + 1); // Plotly has moved the axes, even if the address stays the same
  }

  /** @param {MouseEvent} event */
  function press(event) {
    if (event.button !== 0) return;
    setPressed(event);
    if (event.detail === 1) callBeforeClick.current = address.value.query.get("call");
    // Plotly's own double click is timed in script, and so is missed while the page draws.
    // What its first click selected is taken back.
    if (event.detail === 2) change({ ...unzoomed(), call: callBeforeClick.current });
  }

  /** Ctrl and the wheel, or a pinch. The bare wheel scrolls the page. @param {WheelEvent} event */
  function turn(event) {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    const { atUs } = placeAt(scene, pointOf(event));
    wheel.current.factor *= Math.exp(Math.max(-40, Math.min(40, event.deltaY)) / 100);
    wheel.current.timer ||= setTimeout(() => {
      change(scaled(stretch, wheel.current.factor, atUs), GRADUALLY);
      wheel.current = { factor: 1, timer: 0 };
    }, WHEEL_PAUSE_MS);
  }

  const selectedUs = scene.selection?.near_us ?? -1;
  const isSelectedInSight = selectedUs >= stretch.startUs && selectedUs <= stretch.endUs;
  const pivotUs = point ? placeAt(scene, point).atUs : isSelectedInSight ? selectedUs : undefined;
  /** @param {number} share of the window */
  const pan = (share) => change(shifted(stretch, share * (stretch.endUs - stretch.startUs)), GRADUALLY);
  useKeys({
    w: () => change(scaled(stretch, 0.5, pivotUs), GRADUALLY),
    s: () => change(scaled(stretch, 2, pivotUs), GRADUALLY),
    a: () => pan(-0.25),
    d: () => pan(0.25),
    0: resetZoom,
  });

  /** @param {KeyboardEvent} event */
  function type(event) {
    const isStart = event.key === "Enter" && !scene.selection;
    const arrow = isStart ? ARROWS.ArrowRight : ARROWS[event.key];
    if (!arrow || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    step(...arrow);
  }

  /** @param {PointerEvent} event */
  function hover(event) {
    const isMove = event.type === "pointermove";
    if (event.pointerType !== "touch") setPoint(isMove ? pointOf(event) : null);
    else if (isMove) setPoint(null);
  }

  return html`<div class="chart" ref=${holder} tabindex="0" role="group"
    aria-label="The chart. Enter or the arrow keys select a collective" onKeyDown=${type}
    onMouseDownCapture=${press} onWheel=${turn} onPointerMove=${hover} onPointerLeave=${hover} ...${touch}>
    <${Plot} label="Timeline" heightPx=${scene.heightPx} inputs=${[scene, drags]} held=${pressed !== null}
      build=${(/** @type {number} */ widthPx) => buildFigure(scene, originUs, widthPx)}
      events=${{ plotly_relayout: dragged }} />
    ${point && !pressed && html`<${Tooltip} ...${{ scene, point }} />`}
  </div>`;
}
