/** The timeline's card: the choice of a window, the chart and its legend. */

import { usePoll } from "../api.js";
import { formatClock, formatDuration } from "../format.js";
import { FailureNotice, html } from "../ui.js";
import { useMemo, useRef, useState } from "../vendor/hooks.js";
import { Chart } from "./chart.js";
import { spansByLook } from "./figure.js";
import { LIVE, loadTimeline, PRESETS } from "./window.js";

/** @import { Health } from "../types.js" */
/** @import { Scene } from "./figure.js" */
/** @import { Loaded, Preset } from "./window.js" */

/** @param {{view: Omit<Scene, "widthPx">}} props */
function Legend({ view }) {
  const looks = spansByLook(view).map(([look]) => look);
  const { heatmap, truncated } = view.timeline;
  return html`<div class="legend">
    ${
      heatmap &&
      html`<span>Time in communication: 0% <i class="heat" /> 100%. Zoom in for single operations.</span>`
    }
    ${looks.map(({ label, colour, hatch, band: [top, bottom] }) => {
      const style = { color: `var(${colour})`, height: `${Math.max(4, 20 * (bottom - top))}px` };
      return html`<span><i data-hatch=${hatch} style=${style} />${label}</span>`;
    })}
    ${!heatmap && looks.length === 0 && html`<span>No operations in this window.</span>`}
    ${truncated && html`<strong>Too many to draw: some operations are left out.</strong>`}
    <span class="last">Drag to zoom · Shift-drag to pan · Double-click to go back</span>
  </div>`;
}

/** @param {Loaded} loaded @param {boolean} zoomed */
function describeWindow({ stretch, stoppedUs }, zoomed) {
  const length = formatDuration((stretch.endUs - stretch.startUs) / 1e6);
  if (zoomed) return `Zoomed to ${length} from ${formatClock(stretch.startUs)}`;
  if (stoppedUs === null) return `${length} up to ${formatClock(stretch.endUs)}`;
  return `Around where the job stopped, at ${formatClock(stoppedUs)}`;
}

/** @param {{health: Health}} props */
export function TimelineSection({ health }) {
  const [preset, setPreset] = useState(LIVE);
  const [zoom, setZoom] = useState(/** @type {import("./chart.js").Zoom | null} */ (null));
  const previous = useRef(/** @type {Loaded | null} */ (null));
  const { data: loaded, failure } = usePoll(
    () => loadTimeline(health, zoom?.stretch ?? preset, previous.current),
    [preset, zoom, health.status],
  );
  previous.current = loaded;

  const { findings, started_us: originUs } = health;
  const view = useMemo(() => {
    if (!loaded) return null;
    const { timeline, stretch } = loaded;
    const rows = /** @type {[number, number]} */ ([-0.5, timeline.world_size - 0.5]);
    return { timeline, findings, originUs, stretch, rows, ...zoom };
    // Findings come by a poll of their own. They are drawn with the next spans, or when they differ.
  }, [loaded, zoom, findings.map(({ id, kind, open }) => `${id} ${kind} ${open}`).join()]);

  /** @param {Preset} chosen */
  function choose(chosen) {
    setPreset(chosen);
    setZoom(null);
  }
  return html`<section class="card" aria-label="Timeline">
    <header>
      <h2>Timeline</h2>
      <span class="muted">${loaded && describeWindow({ ...loaded, ...zoom }, zoom !== null)}</span>
      <span class="last" />
      ${zoom && html`<button class="primary" onClick=${() => choose(LIVE)}>Back to live</button>`}
      <div class="presets" role="group" aria-label="Window">
        ${PRESETS.map(
          (
            one,
          ) => html`<button aria-pressed=${!zoom && one === preset} onClick=${() => choose(one)}>
            ${one.label}
          </button>`,
        )}
      </div>
    </header>
    ${!!failure?.status && html`<${FailureNotice} failure=${failure} what="the timeline" />`}
    ${
      view &&
      html`<${Chart} view=${view} onZoom=${setZoom} onReset=${() => setZoom(null)} />
      <${Legend} view=${view} />`
    }
  </section>`;
}
