/** This run against another: its step time, and the call sites and ranks that make the difference. */

import { getPart, usePoll } from "../api.js";
import { formatBytes, formatCount, formatDuration, formatMoment, plural } from "../format.js";
import { PARTS } from "../performance/figures.js";
import { Plot } from "../plot.js";
import { parseRanks } from "../rank_sets.js";
import { Card, code, Empty, Fields, hasEnded, html, Progress, rankLink, swatch, Table } from "../ui.js";
import { partsFigure, partsOf, SIDES, stepsFigure } from "./figures.js";
import { baseOf, Picker } from "./picker.js";

/** @import { ComparedRun, Comparison, RankChange, SiteChange, SiteTimes } from "../types.js" */
/** @typedef {{data: Comparison}} Props */

const HEIGHT_PX = 190;
/** A change of less than this part of a step is not coloured. */
const NOTABLE = 0.02;

/** @param {number} ms */
const time = (ms) => (ms < 0.0005 ? "0" : formatDuration(ms / 1e3));

/** @param {number} ms @param {Comparison} data */
function signed(ms, data) {
  const text = time(Math.abs(ms));
  const tone = Math.abs(ms) < NOTABLE * (data.base.step_ms ?? 0) ? "muted" : ms > 0 ? "bad toned" : "good toned";
  return html`<span class="unbroken ${tone}">${text === "0" ? "" : ms > 0 ? "+" : "−"}${text}</span>`;
}

/** @param {string} before @param {string} after */
const arrow = (before, after) =>
  before === after ? after : html`<span class="unbroken"><span class="muted">${before} →</span> ${after}</span>`;

/** Calls at the window's edges make a third digit untrue. @param {SiteTimes | null} times */
const callCount = (times) => (times?.calls ?? 0).toLocaleString("en-US", { maximumSignificantDigits: 2 });

/** @param {Props} props */
function Headlines({ data }) {
  const { base, run, unit } = data;
  /** @param {number | null | undefined} before @param {number | null | undefined} after */
  const tile = (before, after) =>
    before != null &&
    after != null &&
    html`${signed(after - before, data)} <small>${arrow(time(before), time(after))}</small>`;
  const pairs = [
    [unit === "step" ? "Mean step" : "Mean round", unit !== "second" && tile(base.step_ms, run.step_ms)],
    ["Median step", tile(base.median_step_ms, run.median_step_ms)],
    ...partsOf(data)
      .toReversed()
      .map((part) => [
        PARTS[part].label.replace(/^./, (letter) => letter.toUpperCase()),
        tile(base.parts_ms?.[part], run.parts_ms?.[part]),
      ]),
  ];
  return html`<${Fields} layout="tiles" pairs=${pairs} />`;
}

/** @param {Props} props */
function Charts({ data }) {
  const parts = partsOf(data).toReversed().map((part) => swatch(PARTS[part].colour, PARTS[part].label));
  const sides = SIDES.map(({ colour, label }) => swatch(colour, label));
  return html`<div class="halves charts">
    <${Card} title="Step time" tools=${html`<div class="legend">${sides}</div>`}>
      ${
        data.unit === "step"
          ? html`<${Plot} label="Step time of both runs" heightPx=${HEIGHT_PX} inputs=${[data]} build=${() => stepsFigure(data)} />`
          : html`<${Empty}>These runs do not both mark steps. Call <code>rankwatch.step()</code> at the start of each.<//>`
      }
    <//>
    <${Card} title="Where the time goes" tools=${html`<div class="legend">${parts}</div>`}>
      <${Plot} label="The parts of both runs' time" heightPx=${HEIGHT_PX} inputs=${[data]} build=${() => partsFigure(data)} />
    <//>
  </div>`;
}

/** @param {Comparison} data */
const forEach = ({ unit }) => (unit === "step" || unit === "second" ? `For each ${unit}` : "For each round");

/** @param {Props} props */
function Sites({ data }) {
  /** @param {keyof SiteTimes} name */
  const has = (name) => data.sites.some(({ base, run }) => base?.[name] || run?.[name]);
  const times = /** @type {const} */ ([
    ["compute_before_ms", "#Compute before it"],
    ["waiting_ms", "#Waiting"],
    ["transfer_ms", "#Transfer"],
    ["untimed_ms", "#Not timed"],
  ]).filter(([name]) => has(name));
  const headings = ["Call site", "Operation", "#Change", ...times.map(([, text]) => text), "#Calls", "#Mean size"];
  /** @param {SiteChange} change */
  function cells({ op, base, run, change_ms }) {
    const remark = !base ? "new" : !run ? "gone" : base.site !== run.site && `was ${base.site}`;
    const sizes = [base ?? run, run ?? base].map((one) => formatBytes(one?.bytes ?? 0));
    return [
      html`${code((run ?? base)?.site)}${remark && html` <small class="muted">${remark}</small>`}`,
      op,
      html`<strong>${signed(change_ms, data)}</strong>`,
      ...times.map(([name]) => arrow(time(base?.[name] ?? 0), time(run?.[name] ?? 0))),
      arrow(callCount(base), callCount(run)),
      arrow(sizes[0], sizes[1]),
    ];
  }
  const isSplit = data.sites.every(({ base, run }) => (run ?? base)?.compute_before_ms !== null);
  const unknown = isSplit ? "" : ". Compute is not split by site, which takes both runs' single events, on clocks that agree";
  return html`<${Card} title="Call sites" note="${forEach(data)}, as a mean over the ranks${unknown}">
    <${Table} label="Changes by call site" rows=${data.sites} limit=${8} ...${{ headings, cells }} />
  <//>`;
}

/** @param {Props} props */
function Ranks({ data }) {
  const apart = new Set(parseRanks(data.ranks_apart, data.run.world_size));
  /** @param {RankChange} one */
  const cells = ({ rank, base_compute_ms, compute_ms, base_waiting_ms, waiting_ms }) => [
    rankLink(rank),
    html`<strong>${signed(compute_ms - base_compute_ms, data)}</strong>`,
    arrow(time(base_compute_ms), time(compute_ms)),
    signed(waiting_ms - base_waiting_ms, data),
    arrow(time(base_waiting_ms), time(waiting_ms)),
  ];
  const against = data.base.world_size === data.run.world_size ? "" : ", against the base's median rank";
  return html`<${Card} title="Ranks" note="${forEach(data)}${against}. Compute is a rank's own work; waiting is for others'">
    <${Table} label="Changes by rank" rows=${data.ranks} limit=${8} cells=${cells}
      headings=${["Rank", "#Change in compute", "#Compute", "#Change in waiting", "#Waiting"]}
      classOf=${(/** @type {RankChange} */ { rank }) => (apart.has(rank) ? "marked warn" : "")} />
  <//>`;
}

/** What was measured of a run. @param {ComparedRun} run @param {string} unit */
function describeRun({ world_size, units, start_us, end_us, includes_warm_up }, unit) {
  const length = formatDuration((end_us - start_us) / 1e6);
  const counted = unit === "second" ? length : `${formatCount(Math.round(units))} ${unit === "step" ? "steps" : "rounds"} in ${length}`;
  return `${plural(world_size, "rank")}, ${counted} from ${formatMoment(start_us)}, ${includes_warm_up ? "with" : "after"} its warm-up`;
}

/** @param {Props} props */
function Result({ data }) {
  const { base, run, unit } = data;
  const hasTimes = base.parts_ms && run.parts_ms;
  return html`
    <article class="card verdict plain calm" aria-label="Difference"><div>
      <h2>${data.summary}</h2>
      ${
        base.step_ms && run.step_ms &&
        html`<p class="muted">This run: ${describeRun(run, unit)}.<br />Base: ${describeRun(base, unit)}.</p>`
      }
    </div></article>
    <${Headlines} data=${data} />
    ${hasTimes && html`<${Charts} data=${data} /><${Sites} data=${data} /><${Ranks} data=${data} />`}
  `;
}

/** @param {{health: import("../types.js").Health, base: import("./picker.js").Base}} props */
function Against({ health, base }) {
  const { data, failure } = usePoll(
    /** @returns {Promise<Comparison>} */
    () => getPart(health, "comparison", { base: base.job, base_attempt: base.attempt }),
    [base.job, base.attempt, health.status],
    { everyMs: hasEnded(health) ? 30_000 : 10_000 },
  );
  const isCurrent = data?.base.job === base.job && (base.attempt ?? data.base.attempt) === data.base.attempt;
  const current = isCurrent ? data : null;
  return html`
    <${Picker} ...${{ health, base }} compared=${current?.base ?? null} />
    <${Progress} data=${current} failure=${failure} what="the comparison" />
    ${current && html`<${Result} data=${current} />`}
  `;
}

/** @param {import("../job/page.js").ViewProps} props */
export function Compare({ health, query }) {
  const base = baseOf(health, query);
  if (base) return html`<${Against} ...${{ health, base }} />`;
  return html`
    <${Picker} ...${{ health, base }} compared=${null} />
    <${Card} title="Compare two runs">
      <${Empty}>Choose another job, to see how the step time differs, and which call sites and ranks account for it.<//>
    <//>
  `;
}
