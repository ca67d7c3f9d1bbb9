/**
 * Fingers on the chart: a tap selects, a swipe to the side pans, and a pinch zooms. A swipe up or
 * down scrolls the page. Plotly sees none of it, since it takes any swipe for a box to zoom to.
 */

import { change } from "../address.js";
import { useRef } from "../vendor/hooks.js";
import { MARGIN } from "./scene.js";
import { GRADUALLY, zoomTo } from "./zoom.js";

/** @import { Stretch } from "../plot.js" */
/** @typedef {Map<number, {startPx: number, nowPx: number}>} Fingers across the screen, by pointer */

const TAP_PX = 10;
const MIN_PINCH_PX = 24;
const REDRAW_MS = 90;

/**
 * The stretch that keeps the same times under the fingers.
 * @param {Stretch} stretch as they came down @param {Fingers} fingers @param {DOMRect} box the chart's
 */
function followed({ startUs, endUs }, fingers, box) {
  const [one, other = one] = fingers.values();
  /** @param {"startPx" | "nowPx"} when */
  const apartPx = (when) => Math.max(MIN_PINCH_PX, Math.abs(one[when] - other[when]));
  /** @param {"startPx" | "nowPx"} when */
  const share = (when) =>
    ((one[when] + other[when]) / 2 - box.left - MARGIN.l) / (box.width - MARGIN.l - MARGIN.r);
  const lengthUs = ((endUs - startUs) * apartPx("startPx")) / apartPx("nowPx");
  const fromUs = startUs + share("startPx") * (endUs - startUs) - share("nowPx") * lengthUs;
  return { startUs: fromUs, endUs: fromUs + lengthUs };
}

/** A tap may end with a click, which would land on whatever it has brought under the finger. */
function ignoreNextClick() {
  const listening = new AbortController();
  /** @param {Event} event */
  function end(event) {
    listening.abort();
    if (event.type !== "click") return;
    event.preventDefault();
    event.stopPropagation();
  }
  for (const type of ["click", "pointerdown", "keydown"]) {
    addEventListener(type, end, { capture: true, signal: listening.signal });
  }
}

/** The listeners to give the chart's element. @param {Stretch} shown @param {(event: MouseEvent) => void} onTap */
export function useTouch(shown, onTap) {
  const { current: gesture } = useRef({
    fingers: /** @type {Fingers} */ (new Map()),
    start: shown,
    latest: shown,
    hasMoved: false,
    timer: 0,
  });

  /** Measures from here, since a finger has come or gone. */
  function restart() {
    gesture.start = gesture.latest;
    for (const finger of gesture.fingers.values()) finger.startPx = finger.nowPx;
  }

  /** @param {PointerEvent & {currentTarget: HTMLElement}} event */
  function down(event) {
    if (event.pointerType !== "touch") return;
    event.preventDefault(); // or the browser would send a mouse's events too
    event.currentTarget.setPointerCapture(event.pointerId); // Plotly replaces what lies inside
    if (gesture.fingers.size === 0) gesture.latest = shown;
    gesture.hasMoved = gesture.fingers.size > 0;
    gesture.fingers.set(event.pointerId, { startPx: event.clientX, nowPx: event.clientX });
    restart();
  }

  /** @param {PointerEvent & {currentTarget: HTMLElement}} event */
  function move({ pointerId, clientX, currentTarget }) {
    const finger = gesture.fingers.get(pointerId);
    if (!finger) return;
    finger.nowPx = clientX;
    gesture.hasMoved ||= Math.abs(clientX - finger.startPx) > TAP_PX;
    if (!gesture.hasMoved) return;
    gesture.latest = followed(gesture.start, gesture.fingers, currentTarget.getBoundingClientRect());
    gesture.timer ||= setTimeout(() => {
      gesture.timer = 0;
      if (currentTarget.isConnected) change(zoomTo(gesture.latest), GRADUALLY);
    }, REDRAW_MS);
  }

  /** @param {PointerEvent} event a cancel means that the browser has begun to scroll */
  function up(event) {
    if (!gesture.fingers.delete(event.pointerId)) return;
    if (event.type === "pointerup" && !gesture.hasMoved) {
      ignoreNextClick();
      onTap(event);
    }
    restart();
  }

  return {
    onTouchStartCapture: (/** @type {TouchEvent} */ event) => event.stopPropagation(),
    onPointerDown: down,
    onPointerMoveCapture: move,
    onPointerUp: up,
    onPointerCancel: up,
  };
}
