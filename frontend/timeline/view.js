/** The timeline's card: its window and filters, the chart, the legend, and what is selected. */

import { change } from "../address.js";
import { usePoll } from "../api.js";
import { formatClock, formatDuration, formatMoment, formatShare } from "../format.js";
import { icon } from "../icons.js";
import { useKeys } from "../keys.js";
import { periodOf, PeriodPicker } from "../period.js";
import { usePlotly } from "../plot.js";
import { Card, Choice, ClearFilters, hasEnded, html, Progress, Segments } from "../ui.js";
import { useMemo, useRef } from "../vendor/hooks.js";
import { Chart } from "./chart.js";
import { CollectiveCard } from "./collective.js";
import { whyEmpty } from "./empty.js";
import { MAX_ROOMY_RANKS } from "./figure.js";
import { GroupFilter, RanksFilter, useGroups } from "./filters.js";
import { culpritRows } from "./labels.js";
import { sceneOf } from "./scene.js";
import { selectionOf } from "./selection.js";
import { OPERATIONS } from "./spans.js";
import { useStepping } from "./stepping.js";
import { loadTimeline } from "./window.js";
import { narrowedAround, resetZoom, scaled, typedRanks } from "./zoom.js";

/** @import { Scene } from "./scene.js" */
/** @import { Loaded } from "./window.js" */

const PERIODS = [
  ["1", "1 s"],
  ["60", "1 min"],
  ["600", "10 min"],
  ["all", "All"],
];
const MEASURES = [
  ["", "All communication"],
  ["waiting", "Waiting"],
  ["transfer", "Transfer"],
];
/** What the page shows above and below the rows, when the timeline has a view to itself. */
const SURROUNDINGS_PX = 345;

/** @param {{scene: Scene, measure: string, emptiness: string | null}} props */
function Legend({ scene, measure, emptiness }) {
  const { heat, pieces, timeline, stretch } = scene;
  const expiredUs = timeline.expired_us ?? 0;
  return html`<div class="legend">
    ${
      heat &&
      html`<${Segments} label="Colour by" choices=${MEASURES} value=${measure}
          onChoose=${(/** @type {string} */ key) => change({ heat: key }, { series: "heat" })} />
        <span>0% <i class="scale ${heat.tint}" /> ${formatShare(heat.ceiling)} of the time</span>`
    }
    ${pieces.map(
      ([
        {
          label,
          colour,
          hatch,
          band: [top, bottom],
        },
      ]) => {
        const style = { color: `var(${colour})`, height: `${Math.max(4, 18 * (bottom - top))}px` };
        return html`<span><i class="swatch" data-hatch=${hatch} style=${style} />${label}</span>`;
      },
    )}
    ${emptiness && html`<strong>${emptiness}</strong>`}
    ${timeline.truncated && html`<strong>Too many to draw: some operations are left out.</strong>`}
    ${expiredUs > stretch.startUs && html`<strong>Single operations before ${formatMoment(expiredUs)} have expired.</strong>`}
    <span class="last touch-only">${heat ? "Tap to zoom in" : "Tap an operation to see all its members"} · Swipe to pan · Pinch to zoom</span>
    <span class="last mouse-only">
      ${heat ? "Click or drag to zoom in to single operations" : "Click an operation to see all its members · Drag to zoom"}
      ${" "}· Double-click to go back
    </span>
  </div>`;
}

/** @param {Scene} scene @param {number | null} stoppedUs @param {boolean} zoomed */
function describeWindow({ stretch }, stoppedUs, zoomed) {
  const length = formatDuration((stretch.endUs - stretch.startUs) / 1e6);
  if (zoomed) return `Zoomed to ${length} from ${formatClock(stretch.startUs)}`;
  if (stoppedUs === null) return `${length} up to ${formatMoment(stretch.endUs)}`;
  return `Around where the job stopped, at ${formatMoment(stoppedUs)}`;
}

/** @param {import("../job/page.js").ViewProps} props */
export function Timeline({ health, query }) {
  const [ranks, group, op, measure] = ["ranks", "group", "op", "heat"].map(
    (name) => query.get(name) ?? "",
  );
  const period = periodOf(query);
  const { zoom } = period;
  const selection = selectionOf(query);
  const groups = useGroups(health);
  const previous = useRef(/** @type {Loaded | null} */ (null));
  const settled = hasEnded(health) || health.status === "hung";
  const heavy = previous.current?.timeline.heatmap;
  const filters = { ranks, group, op };
  const wanted = JSON.stringify([period, filters]);
  const { data: loaded, failure } = usePoll(
    async () => ({ ...(await loadTimeline(health, period, filters, previous.current)), wanted }),
    [wanted, health.status],
    { everyMs: hasEnded(health) ? 10_000 : heavy ? (settled ? 5000 : 2000) : 1000 },
  );
  previous.current = loaded;
  usePlotly(); // while the server works on the first answer

  const { findings } = health;
  const members = groups
    .filter((one) => one.group === loaded?.filters.group)
    .map((one) => one.members)
    .join();
  const alone = query.get("view") === "timeline";
  const maxRowsPx = alone && !selection ? Math.max(300, innerHeight - SURROUNDINGS_PX) : 352;
  const scene = useMemo(
    () => loaded && sceneOf(loaded, { zoom, members, measure, findings, selection, maxRowsPx }),
    // Findings come by a poll of their own. They are drawn with the next spans, or when they differ.
    [
      loaded,
      String(query),
      members,
      maxRowsPx,
      findings.map(({ id, kind, open }) => `${id} ${kind} ${open}`).join(),
    ],
  );

  // Until the answer to a new window or filter has come, nothing is known about it.
  const isBlank = scene && loaded?.wanted === wanted && !scene.heat && scene.pieces.length === 0;
  const emptiness = isBlank ? whyEmpty(health, loaded, scene.ranks) : null;
  const { step, obstacle } = useStepping(health, scene);
  useKeys({ ",": () => step(-1, "group"), ".": () => step(1, "group") });

  const [culpritRow] = scene && scene.rowCount > MAX_ROOMY_RANKS ? culpritRows(scene).keys() : [];
  /** @param {string} label @param {"plus" | "minus"} sign @param {number} factor */
  const zoomButton = (label, sign, factor) =>
    html`<button class="quiet" aria-label=${label} title=${label} onClick=${() => scene && change(scaled(scene.stretch, factor))}>
      ${icon(sign)}
    </button>`;
  const tools = html`
    ${(zoom || query.has("unzoomed")) && html`<button key="reset" class="primary" onClick=${resetZoom}>${hasEnded(health) ? "Reset zoom" : "Back to live"}</button>`}
    ${
      scene &&
      culpritRow !== undefined &&
      html`<button key="culprit" onClick=${() => change(narrowedAround(scene.ranks, culpritRow))}>Zoom to rank ${scene.ranks[culpritRow]}</button>`
    }
    ${(typedRanks() || group || op) && html`<${ClearFilters} key="clear" names=${["ranks", "group", "op"]} />`}
    <${RanksFilter} key="ranks" value=${ranks} worldSize=${health.world_size} />
    <${GroupFilter} groups=${groups} value=${group} />
    <${Choice} label="Operation" all="All operations" value=${op} choices=${OPERATIONS.map((name) => [name, name])}
      onChoose=${(/** @type {string} */ name) => change({ op: name })} />
    <${PeriodPicker} query=${query} otherwise="" choices=${[["", hasEnded(health) ? "Auto" : "Live"], ...PERIODS]} />
    <span class="unbroken">${zoomButton("Zoom out", "minus", 2)}${zoomButton("Zoom in", "plus", 0.5)}</span>
  `;
  const note = scene && loaded && describeWindow(scene, loaded.stoppedUs, zoom !== null);
  return html`
    <${Card} title="Timeline" note=${note} tools=${tools}>
      <${Progress} data=${loaded} failure=${failure} what="the timeline" />
      ${scene && html`<${Chart} ...${{ scene, step }} originUs=${health.started_us} /><${Legend} ...${{ scene, measure, emptiness }} />`}
    <//>
    ${selection && html`<${CollectiveCard} ...${{ health, selection, step, obstacle }} />`}
  `;
}
