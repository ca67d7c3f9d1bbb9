/** Keeps a Plotly chart in step with a scene, and reports where the person zooms. */

import { html } from "../ui.js";
import { useEffect, useMemo, useRef, useState } from "../vendor/hooks.js";
import { buildFigure, heightPx } from "./figure.js";
import { Tooltip } from "./tooltip.js";

/** @import { Scene } from "./figure.js" */
/** @typedef {Pick<Scene, "stretch" | "rows">} Zoom */

const CONFIG = {
  showSendToCloud: false, // or plotly.js offers to upload the chart
  displayModeBar: false,
  showTips: false,
  showAxisRangeEntryBoxes: false,
  doubleClick: false,
};
const MIN_STRETCH_US = 20;
const RETRY_MS = 1000;

/** Plotly is several megabytes, so the verdict does not wait for it. @returns {Promise<void>} */
function loadPlotly() {
  return new Promise((resolve) => {
    if (globalThis.Plotly) return resolve();
    const script = document.createElement("script");
    script.src = "/static/plotly.min.js";
    script.onload = () => resolve();
    script.onerror = () => {
      script.remove();
      setTimeout(() => resolve(loadPlotly()), RETRY_MS);
    };
    document.head.append(script);
  });
}

/**
 * @param {Record<string, number | undefined>} change what Plotly says of a drag
 * @param {Scene} scene
 * @returns {Zoom}
 */
function zoomAfter(change, { stretch, rows, originUs }) {
  const [startUs, endUs] = [stretch.startUs, stretch.endUs].map((beforeUs, end) => {
    const seconds = change[`xaxis.range[${end}]`];
    return seconds === undefined ? beforeUs : Math.round(originUs + seconds * 1e6);
  });
  return {
    stretch: { startUs, endUs: Math.max(endUs, startUs + MIN_STRETCH_US) },
    rows: [change["yaxis.range[1]"] ?? rows[0], change["yaxis.range[0]"] ?? rows[1]],
  };
}

/** @param {{view: Omit<Scene, "widthPx">, onZoom: (zoom: Zoom) => void, onReset: () => void}} props */
export function Chart({ view, onZoom, onReset }) {
  const holder = useRef(/** @type {HTMLElement | null} */ (null));
  const [ready, setReady] = useState(false);
  const [widthPx, setWidthPx] = useState(0);
  const [themeChanges, setThemeChanges] = useState(0);
  const [pointer, setPointer] = useState(/** @type {{xPx: number, yPx: number} | null} */ (null));
  const [dragging, setDragging] = useState(false);
  const scene = useMemo(() => ({ ...view, widthPx }), [view, widthPx, themeChanges]);
  const drawn = useRef(/** @type {Scene | null} */ (null));

  useEffect(() => {
    const element = /** @type {HTMLElement} */ (holder.current);
    const listening = new AbortController();
    const { signal } = listening;
    const observer = new ResizeObserver(() => setWidthPx(element.clientWidth));
    observer.observe(element);
    const dark = matchMedia("(prefers-color-scheme: dark)");
    dark.addEventListener("change", () => setThemeChanges((count) => count + 1), { signal });
    for (const name of ["pointerup", "pointercancel"]) {
      addEventListener(name, () => setDragging(false), { signal });
    }
    loadPlotly().then(() => setReady(true));
    return () => {
      listening.abort();
      observer.disconnect();
      globalThis.Plotly?.purge(element);
    };
  }, []);

  useEffect(() => {
    // Drawing in the middle of a drag would move the axis under the pointer.
    if (!ready || !widthPx || dragging || !holder.current || drawn.current === scene) return;
    drawn.current = scene;
    const { data, layout } = buildFigure(scene);
    Plotly.react(holder.current, data, layout, CONFIG).then((plot) => {
      plot.removeAllListeners("plotly_relayout");
      plot.on("plotly_relayout", (change) => {
        if (Object.keys(change).some((key) => key.includes(".range["))) {
          onZoom(zoomAfter(change, scene));
        }
      });
    });
  }, [ready, dragging, scene]);

  /** @param {PointerEvent & {currentTarget: HTMLElement}} event */
  function track({ currentTarget, clientX, clientY }) {
    const { left, top } = currentTarget.getBoundingClientRect();
    setPointer({ xPx: clientX - left, yPx: clientY - top });
  }
  /** @param {MouseEvent} event */
  function press({ button, detail: clicks }) {
    setDragging(button === 0);
    // Plotly's own double click is timed in script, and so is missed while the page draws.
    if (clicks === 2) onReset();
  }
  return html`<div
    class="chart"
    onPointerMove=${track}
    onPointerLeave=${() => setPointer(null)}
    onMouseDownCapture=${press}
  >
    <div ref=${holder} style=${{ height: `${heightPx(view.timeline.world_size)}px` }} />
    ${ready && pointer && !dragging && html`<${Tooltip} scene=${scene} ...${pointer} />`}
  </div>`;
}
