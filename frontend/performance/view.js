/** Where a job's time goes: steps, shares, lateness, bandwidth, call sites and pipeline bubbles. */

import { change, go, rankUrl } from "../address.js";
import { getPart, usePoll } from "../api.js";
import {
  formatBytes,
  formatCount,
  formatDuration,
  formatMoment,
  formatShare,
  plural,
} from "../format.js";
import { periodOf, PeriodPicker } from "../period.js";
import { Plot } from "../plot.js";
import {
  Card,
  code,
  Empty,
  Fields,
  hasEnded,
  html,
  meter,
  Progress,
  rankLink,
  Segments,
  swatch,
  Table,
} from "../ui.js";
import * as figures from "./figures.js";

/** @import { Performance as Document, SiteCost } from "../types.js" */

const HEIGHT_PX = 190;
/** A rank whose lateness costs less of the time gets no headline. */
const MIN_LATE_SHARE = 0.01;
const PERIODS = [
  ["60", "1 min"],
  ["600", "10 min"],
  ["3600", "1 h"],
  ["all", "All"],
];
const MEASURES = [
  ["", "Bus"],
  ["algorithm", "Algorithm"],
];
const TO_RANK = {
  plotly_click: (/** @type {any} */ { points }) => go(rankUrl(points[0].customdata)),
};

/** A legend's entry. Plotly's own would take half of a phone's chart. @param {{label: string, colour: string, sign: string}} series */
const seriesLabel = ({ label, colour, sign }) =>
  html`<span><span style=${{ color: `var(${colour})` }}>${sign}</span> ${label}</span>`;

/** @param {{data: Document}} props */
function Headlines({ data: { step_ms, shares, ranks, bubbles } }) {
  const latest = figures.highest(ranks.late_share);
  const alike = ranks.late_share.filter((share) => share >= 0.9 * ranks.late_share[latest]).length - 1;
  const pairs = [
    ["Median step", step_ms ? formatDuration(step_ms / 1e3) : null],
    [
      "Compute",
      shares && html`${formatShare(shares.compute)}${shares.untimed > 0 && html` <small>or more</small>`}`,
    ],
    ["Waiting for peers", shares && formatShare(shares.waiting)],
    ["Transfer", shares && formatShare(shares.transfer)],
    ["Not timed", shares?.untimed ? formatShare(shares.untimed) : null],
    [
      "Latest to arrive",
      ranks.late_share[latest] >= MIN_LATE_SHARE &&
        html`${rankLink(ranks.rank[latest])} <small>by ${formatDuration(ranks.late_ms[latest] / 1e3)}${alike > 0 && `, like ${plural(alike, "other")}`}</small>`,
    ],
    ["Pipeline bubble", bubbles && formatShare(bubbles.share)],
  ];
  return html`<${Fields} layout="tiles" pairs=${pairs} />`;
}

/** @param {{sites: SiteCost[]}} props */
function Sites({ sites }) {
  const headings = [
    "Call site",
    "Operation",
    "#Calls",
    "#Mean size",
    "#Mean wait",
    "#Mean transfer",
    "#Share of all time",
  ];
  /** @param {SiteCost} one */
  function cells({ site, stack, op, calls, untimed_calls, bytes, share, ...took }) {
    const timed = calls - untimed_calls;
    return [
      html`<span title=${stack.join("\n")}>${code(site)}</span>`,
      op,
      formatCount(calls),
      formatBytes(bytes / calls),
      timed ? formatDuration(took.waiting_s / timed) : "not timed",
      timed
        ? formatDuration(took.transfer_s / timed)
        : `at most ${formatDuration(took.untimed_s / calls)}`,
      meter(share),
    ];
  }
  return html`<${Card} title="The call sites that cost most">
    <${Table} label="Call sites" rows=${sites} limit=${10} ...${{ headings, cells }} />
  <//>`;
}

/** @param {import("../types.js").Health} health */
function whyNoSteps({ step, imported }) {
  if (step) return `No whole step lies in this window. The job has reached step ${formatCount(step)}.`;
  if (imported) return "These files mark no steps.";
  return html`No step has been seen yet. Where no optimizer marks them, call ${code("rankwatch.step()")} at the start of each.`;
}

/** @param {{data: Document, health: import("../types.js").Health, measure: string, stragglers: number[]}} props */
function Charts({ data, health, measure, stragglers }) {
  const { steps, ranks, bandwidth, bubbles } = data;
  /** @param {string} label @param {(widthPx: number) => import("../plot.js").Figure} build @param {object} [events] */
  const plot = (label, build, events) =>
    html`<${Plot} heightPx=${HEIGHT_PX} inputs=${[data, measure, stragglers.join()]} ...${{ label, build, events }} />`;
  const legend = figures.partsOf(data).toReversed().map((part) =>
    swatch(figures.PARTS[part].colour, figures.PARTS[part].label),
  );
  const picker = html`<${Segments} label="Bandwidth" choices=${MEASURES} value=${measure}
    onChoose=${(/** @type {string} */ key) => change({ bandwidth: key }, { series: "bandwidth" })} />`;
  const untimed = html`<${Empty}>No operation in this window has times.<//>`;
  return html`
    ${
      Boolean(data.shares?.untimed) &&
      html`<p class="notice calm">
        The end of some operations was seen late, as that of DDP's is on NCCL under the Python hook.
        Their time is “not timed”: it may be waiting, transfer or compute.
      </p>`
    }
    <div class="halves charts">
      <${Card} title="Step time">
        ${
          steps.step.length
            ? plot("Step time", (widthPx) => figures.stepFigure(data, widthPx))
            : html`<${Empty}>${whyNoSteps(health)}<//>`
        }
      <//>
      <${Card} title="Where the time goes" tools=${html`<div class="legend">${legend}</div>`}>
        ${ranks.rank.length ? plot("Shares of time by rank", (widthPx) => figures.shareFigure(data, widthPx), TO_RANK) : untimed}
      <//>
      <${Card} title="Lateness" note=${ranks.rank.length && !ranks.late_ms.some(Boolean) ? "No rank was late in this window" : "How late each rank typically is, where it is late"}>
        ${ranks.rank.length ? plot("Lateness by rank", (widthPx) => figures.latenessFigure(data, new Set(stragglers), widthPx), TO_RANK) : untimed}
      <//>
      <${Card} title="Bandwidth by message size" note="As nccl-tests counts it, without waiting" tools=${picker}>
        ${
          figures.bandwidthSeries(bandwidth).length
            ? plot("Bandwidth by message size", (widthPx) =>
                figures.bandwidthFigure(bandwidth, measure ? "algorithm_gb_per_s" : "bus_gb_per_s", widthPx),
              )
            : untimed
        }
        <div class="legend">${figures.bandwidthSeries(bandwidth).map(seriesLabel)}</div>
      <//>
    </div>
    ${data.sites.length > 0 && html`<${Sites} sites=${data.sites} />`}
    ${
      bubbles &&
      html`<${Card} title="Pipeline bubbles" note="The share of a pipeline's runs in which a rank worked on no micro-step">
        ${plot("Idle share by rank", (widthPx) => figures.bubbleFigure(bubbles, widthPx), TO_RANK)}
      <//>`
    }
  `;
}

/** What was counted. @param {Document} data @param {boolean} isZoomed */
function describeWindow({ operations, start_us, end_us, exact }, isZoomed) {
  const length = formatDuration((end_us - start_us) / 1e6);
  const counted = `${plural(operations, "operation")} in ${length} from ${formatMoment(start_us)}`;
  if (!isZoomed) return counted;
  return exact
    ? `${counted}, where the timeline is zoomed`
    : `${counted}: the nearest stretch around the zoom that is summed up`;
}

/** @param {import("../job/page.js").ViewProps} props */
export function Performance({ health, query }) {
  const { zoom, lastS } = periodOf(query);
  const wanted = zoom ? { start_us: zoom.startUs, end_us: zoom.endUs } : { last_s: lastS };
  const { data, failure } = usePoll(
    /** @returns {Promise<Document>} */
    () => getPart(health, "performance", wanted),
    [JSON.stringify(wanted), health.status],
    { everyMs: hasEnded(health) ? 15_000 : 3000 },
  );
  const stragglers = health.findings.flatMap(({ kind, open, culprits }) =>
    open && kind === "straggler" ? culprits : [],
  );
  return html`
    <div class="title">
      <span class="muted">${data && describeWindow(data, Boolean(zoom))}</span>
      <div class="tools"><${PeriodPicker} query=${query} choices=${PERIODS} otherwise="all" /></div>
    </div>
    <${Progress} ...${{ data, failure }} what="the performance figures" />
    ${data && html`<${Headlines} data=${data} /><${Charts} ...${{ data, health }} measure=${query.get("bandwidth") ?? ""} stragglers=${stragglers} />`}
  `;
}
