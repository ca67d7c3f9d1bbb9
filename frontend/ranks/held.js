/** What a rank has made and not released, over time. */

import { formatCount } from "../format.js";
import { axis, Plot, timeTicks } from "../plot.js";
import { colourOf } from "../theme.js";
import { Card, code, Empty, html, swatch, Table } from "../ui.js";

/** @import { HeldKind, RankDetail } from "../types.js" */

/** @type {Record<HeldKind, {label: string, colour: string, dash: string}>} */
const KINDS = {
  group: { label: "live groups", colour: "--op-blue", dash: "solid" },
  cuda_event: { label: "live CUDA events", colour: "--op-green", dash: "dash" },
  unwaited_work: { label: "handles not waited on", colour: "--op-orange", dash: "dot" },
  dropped_work: { label: "handles dropped", colour: "--op-pink", dash: "dashdot" },
};

/** @param {{detail: RankDetail}} props */
export function Held({ detail: { held, held_history: history, reported_us, started_us } }) {
  const kinds = /** @type {HeldKind[]} */ (Object.keys(KINDS)).filter((kind) =>
    history[kind].some(Boolean),
  );
  const startUs = Math.min(started_us ?? Infinity, history.at_us[0], reported_us - 1e6);
  const endUs = Math.max(reported_us, history.at_us.at(-1) ?? 0);
  const most = Math.max(1, ...kinds.flatMap((kind) => history[kind]));
  /** @param {number} widthPx */
  const build = (widthPx) => ({
    data: kinds.map((kind) => ({
      name: KINDS[kind].label,
      mode: "lines",
      x: [...history.at_us, endUs].map((us) => (us - startUs) / 1e6),
      y: [...history[kind], history[kind].at(-1)],
      line: { shape: "hv", color: colourOf(KINDS[kind].colour), dash: KINDS[kind].dash, width: 2 },
      hovertemplate: `%{y:,} ${KINDS[kind].label}<extra></extra>`,
    })),
    layout: {
      margin: { l: 44, r: 8, t: 6, b: 24 },
      xaxis: axis(timeTicks({ startUs, endUs }, startUs, widthPx)),
      yaxis: axis({ range: [0, most * 1.15], ...(most < 6 && { dtick: 1 }) }),
    },
  });
  /** @param {RankDetail["held"][number]} row */
  const cells = ({ kind, site, count }) => [KINDS[kind].label, code(site), formatCount(count)];
  const legend = html`<div class="legend">${kinds.map((kind) => swatch(KINDS[kind].colour, KINDS[kind].label))}</div>`;
  return html`<${Card} title="Live groups, events and handles" tools=${legend}>
    ${
      kinds.length
        ? html`<${Plot} label="Unreleased things over time" heightPx=${150} build=${build} inputs=${[history]} />`
        : held.length === 0 && html`<${Empty}>Nothing unreleased has been reported.<//>`
    }
    ${held.length > 0 && html`<${Table} label="Held" headings=${["What", "Made at", "#Count"]} rows=${held} cells=${cells} limit=${4} />`}
  <//>`;
}
