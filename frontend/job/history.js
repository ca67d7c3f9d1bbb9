/** Every finding that the attempt has had, newest first, and the chosen one in full. */

import { changedUrl } from "../address.js";
import { getPart, usePoll } from "../api.js";
import { formatDuration, formatMoment, formatRanks, plural, spaced } from "../format.js";
import { Card, Empty, html, Progress, Table } from "../ui.js";
import { toneOf } from "../verdict/answers.js";
import { FindingCard } from "../verdict/finding.js";
import { LinkNotice, useLinkedFinding } from "../verdict/linked.js";

/** @import { Finding } from "../types.js" */

/** @param {import("./page.js").ViewProps} props */
export function History({ health, query, hostOf }) {
  const { data, failure } = usePoll(
    /** @returns {Promise<{findings: Finding[], total: number}>} */
    () => getPart(health, "findings"),
    [],
    { everyMs: 2000 },
  );
  const linked = useLinkedFinding(health, query);
  if (!data) return html`<${Progress} ...${{ data, failure }} what="the findings" />`;
  const rows = data.findings;
  const chosen = linked.id === null ? rows.at(0) : linked.finding;
  if (rows.length === 0) {
    return html`<${Card} title="Findings"><${Empty}>Nothing has been found in this attempt.<//><//>`;
  }
  const firstUs = Math.min(health.started_us, ...rows.map((one) => one.began_us));
  const lastUs = Math.max(health.updated_us, ...rows.map((one) => one.ended_us ?? one.opened_us));
  /** @param {number} us */
  const percent = (us) => `${(100 * us) / Math.max(1, lastUs - firstUs)}%`;

  /** @param {Finding} finding */
  function cells(finding) {
    const { id, kind, culprits, summary, began_us, ended_us, lasted_s } = finding;
    const lastedUs = (ended_us ?? lastUs) - began_us;
    const from = Math.max(firstUs, began_us - 10e6);
    const around = { from, to: began_us + Math.min(lastedUs, 50e6) + 2e6 };
    const stretch = { right: percent(lastUs - began_us - lastedUs), width: percent(lastedUs) };
    return [
      html`<span class="tag ${toneOf(finding)}">${spaced(kind)}</span>`,
      html`<a class="clamped" href=${changedUrl({ attempt: health.attempt, finding: id })}>${summary}</a>`,
      culprits.length ? formatRanks(culprits) : null,
      formatMoment(began_us),
      lasted_s === null ? html`<strong>open</strong>` : lasted_s ? formatDuration(lasted_s) : "under 1 s",
      html`<a class="lifetime ${toneOf(finding)}" aria-label="Show on the timeline" title="Show on the timeline"
        href=${changedUrl({ view: "timeline", finding: null, ...around })}><i style=${stretch} /></a>`,
    ];
  }
  const open = health.findings.filter((finding) => finding.open).length;
  const cut = data.total > rows.length ? `; the latest ${rows.length} are listed` : "";
  return html`
    <${Card} title="Findings" note="${plural(data.total, "finding")}, ${open || "none"} open${cut}">
      <${Table} label="History" rows=${rows} cells=${cells} limit=${8}
        headings=${["Kind", "Summary", "Culprits", "#Began", "#Lasted", "In the job's life"]}
        classOf=${(/** @type {Finding} */ row) => (row.id === chosen?.id ? "marked good" : "")} />
    <//>
    ${
      chosen
        ? html`<${FindingCard} key=${chosen.id} finding=${chosen} ...${{ health, hostOf }} />`
        : html`<${LinkNotice} health=${health} ...${linked} />`
    }
  `;
}
