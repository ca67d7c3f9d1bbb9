/** How the ranks connected: each phase of each group in brief, and rank by rank as a waterfall. */

import { changedUrl } from "../address.js";
import { getPart, usePoll } from "../api.js";
import { formatCount, formatDuration, nameRanks } from "../format.js";
import { parseRanks } from "../rank_sets.js";
import { GroupFilter, RanksFilter, useGroups } from "../timeline/filters.js";
import { Card, ClearFilters, code, Empty, html, Progress, rankLink, swatch, Table } from "../ui.js";
import { useMemo } from "../vendor/hooks.js";
import { PHASES } from "./phases.js";
import { ROWS_SHOWN, Waterfall } from "./waterfall.js";

/** @import { ConnectionList as Document, PhaseSummary } from "../types.js" */

const MAX_ERRORS = 3;
const PHASES_SHOWN = 8;
const HEADINGS = [
  "Phase",
  "Group",
  "#Ranks",
  "#Median",
  "#Longest",
  "Slowest",
  "Came last",
  "State",
];

/** @param {{phases: PhaseSummary[], worldSize: number, hostOf: (rank: number) => string | null}} props */
function Phases({ phases, worldSize, hostOf }) {
  /** @param {number} rank @param {string | null} host */
  const who = (rank, host) =>
    html`${rankLink(rank)}${host && html`<span class="muted"> on ${host}</span>`}`;
  /** @param {PhaseSummary} one */
  function cells(one) {
    const { group, slowest, last_rank } = one;
    const troubles = [
      ["Not arrived", one.absent],
      ["Failed", one.failed],
      ["Unfinished", one.unfinished],
    ]
      .filter(([, ranks]) => ranks)
      .map(([name, ranks]) => `${name}: ${nameRanks(parseRanks(ranks, worldSize) ?? [])}.`);
    const { colour, label } = PHASES[one.phase];
    return [
      swatch(colour, label),
      group && html`<a href=${changedUrl({ group })}>group ${group}</a>`,
      formatCount(one.ranks),
      formatDuration(one.median_ms / 1e3),
      formatDuration(slowest.duration_ms / 1e3),
      who(slowest.rank, slowest.host),
      who(last_rank, hostOf(last_rank)),
      troubles.length
        ? html`<strong class="bad toned">${troubles.join(" ")}</strong>`
        : html`<span class="muted">Done</span>`,
    ];
  }
  const few = phases.length <= PHASES_SHOWN;
  const rows = few ? phases.toSorted((a, b) => a.started_us - b.started_us) : phases;
  const note = `${few ? "" : "Troubled ones first, then the slowest. "}The slowest rank is often one that waited for the rank that came last.`;
  return html`<${Card} title="Phases" note=${note}>
    <${Table} label="Phases" headings=${HEADINGS} limit=${PHASES_SHOWN} ...${{ rows, cells }} />
  <//>`;
}

/** @param {import("../job/page.js").ViewProps} props */
export function Connections({ health, query, hostOf }) {
  const [ranks, group] = ["ranks", "group"].map((name) => query.get(name) ?? "");
  const worldSize = health.world_size;
  const groups = useGroups(health);
  const { data, failure } = usePoll(
    /** @returns {Promise<Document>} */
    () => getPart(health, "connections", { ranks, group, order: "slowest" }),
    [ranks, group, health.status],
    { everyMs: Math.min(10_000, 1000 + 5 * worldSize) },
  );
  const waterfall = useMemo(() => {
    if (!data?.connections.length) return null;
    const wanted = new Set(parseRanks(ranks, worldSize));
    const absent =
      parseRanks(
        data.phases
          .map((one) => one.absent)
          .filter(Boolean)
          .join(),
        worldSize,
      ) ?? [];
    const longest = data.phases.toSorted(
      (a, b) => b.slowest.duration_ms - a.slowest.duration_ms,
    )[0];
    return html`<${Waterfall} connections=${data.connections} hostOf=${hostOf} last=${longest ? [longest.last_rank] : []}
      absent=${absent.filter((rank) => !ranks || wanted.has(rank))} />`;
  }, [data, hostOf]);

  const connections = data?.connections ?? [];
  const seen = new Set(connections.map((one) => PHASES[one.phase]));
  const errors = connections.filter((one) => one.error).slice(0, MAX_ERRORS);
  const many = new Set(connections.map((one) => one.rank)).size > ROWS_SHOWN;
  const cut = data && data.total > connections.length;
  const none =
    ranks || group
      ? html`<${Empty}>No connection matches. <${ClearFilters} names=${["ranks", "group"]} /><//>`
      : html`<${Empty}>${health.imported ? "These files hold no times of connecting." : "No rank has reported a time of connecting."}<//>`;
  const tools = html`<${RanksFilter} value=${ranks} worldSize=${worldSize} /><${GroupFilter} groups=${groups} value=${group} />`;
  return html`
    ${!!data?.phases.length && html`<${Phases} phases=${data.phases} ...${{ worldSize, hostOf }} />`}
    <${Card} title="Waterfall" note=${many && "Troubled ranks first, then the slowest"} tools=${tools}>
      <${Progress} ...${{ data, failure }} what="the connections" />
      ${errors.map((one) => html`<p class="notice bad">${rankLink(one.rank)}: ${code(one.error)}</p>`)}
      ${waterfall ?? (data && none)}
      <div class="legend">
        ${Object.values(PHASES).map((look) => seen.has(look) && swatch(look.colour, look.label))}
        ${connections.some((one) => one.state !== "completed") && html`<span><i class="swatch hatched" />unfinished or failed</span>`}
        ${cut && html`<strong>The ${formatCount(connections.length)} slowest of ${formatCount(data.total)} timings. Choose a group to see all of its.</strong>`}
        ${waterfall && html`<span class="last">Long stretches in which nobody connects are left out</span>`}
      </div>
    <//>
  `;
}
