/** The hosts across jobs: each suspect with its reasons, and then all of them. */

import { jobUrl } from "../address.js";
import { getJson, nowUs, request, usePoll } from "../api.js";
import { formatAge, formatCount, formatMoment, plural, spaced } from "../format.js";
import { mayWrite, ownTeam } from "../shell/caller.js";
import { Dialog } from "../shell/dialog.js";
import { useTask } from "../shell/task.js";
import { WriteFailure } from "../shell/token.js";
import { Card, Empty, html, More, Progress, Search, Table, useTitle } from "../ui.js";
import { useState } from "../vendor/hooks.js";

/** @import { ClusterHost, ClusterHosts, RecentFault } from "../types.js" */

const PAGE_HOSTS = 100;
const MAX_CARDS = 12;
const HEADINGS = ["Host", "#Attempts", "#Faults", "Latest fault", "#Last job"];

/** @param {RecentFault} fault */
function faultLine({ kind, at_us, job, team, attempt, finding, imported }) {
  const url = job && jobUrl(job, { team, attempt, view: "findings", finding });
  return html`<span class="fault">
    <span class="tag calm">${spaced(kind)}</span>
    ${url ? html`<a href=${url}>${job}</a>` : html`<span class="muted">a deleted job</span>`}
    <span class="muted unbroken">${formatMoment(at_us)}${imported && ", imported"}</span>
  </span>`;
}

/** @param {{host: string, onClose: () => void, onCleared: () => void}} props */
function ClearDialog({ host, onClose, onCleared }) {
  const { busy, failed, run } = useTask();
  const clear = () =>
    run(async (options) => {
      await request(`/hosts/${encodeURIComponent(host)}/clear`, {}, { method: "POST", ...options });
      onCleared();
      onClose();
    });
  return html`<${Dialog} title="Clear ${host}?" onClose=${onClose}>
    <p>Do this once it is repaired. Its faults stay listed, but only new ones can make it suspect.</p>
    ${failed && html`<${WriteFailure} outcome="It was not cleared" ...${failed} />`}
    <div class="tools">
      <button onClick=${onClose}>Cancel</button>
      <button class="primary" aria-disabled=${busy} onClick=${clear}>Clear the host</button>
    </div>
  <//>`;
}

/** @param {{suspect: ClusterHost, onClear: () => void}} props */
function SuspectCard({ suspect: { host, reasons, suspect_until_us, recent_faults }, onClear }) {
  const [writes, team] = [mayWrite.use(), ownTeam.use()];
  const mayClear = writes && team === null; // all teams share the hosts
  return html`<article class="card suspect bad" aria-label=${host}>
    <header>
      <h2>${host}</h2>
      <span class="muted">suspect until ${formatMoment(suspect_until_us ?? 0)}</span>
      ${mayClear && html`<div class="tools"><button onClick=${onClear}>Clear after repair</button></div>`}
    </header>
    ${reasons.map((reason) => html`<p>${reason}</p>`)}
    <div>${recent_faults.map(faultLine)}</div>
  </article>`;
}

/** @param {ClusterHost} each */
function cellsOf({ host, suspect, attempts, faults, recent_faults, cleared_us, last_seen_us }) {
  return [
    html`<strong>${host}</strong> ${suspect && html`<span class="tag bad">suspect</span>`}
      ${cleared_us && html`<small>cleared ${formatMoment(cleared_us)}</small>`}`,
    formatCount(attempts),
    formatCount(faults),
    recent_faults.length ? faultLine(recent_faults[0]) : null,
    last_seen_us && `${formatAge((nowUs() - last_seen_us) / 1e6)} ago`,
  ];
}

/** @param {{query: URLSearchParams}} props */
export function HostsPage({ query }) {
  const search = query.get("search") ?? "";
  const [limit, setLimit] = useState(PAGE_HOSTS);
  const [clearing, setClearing] = useState("");
  const [clears, setClears] = useState(0);
  const { data, failure } = usePoll(
    /** @returns {Promise<ClusterHosts>} */
    () => getJson("/hosts", { search: search.trim(), limit }),
    [search, limit, clears],
    { everyMs: 5000, vital: true },
  );
  useTitle(data?.suspects ? `${data.suspects} suspect · Hosts` : "Hosts");
  const suspects = data?.hosts.filter((each) => each.suspect).slice(0, MAX_CARDS) ?? [];
  const more = (data?.suspects ?? 0) - suspects.length;
  return html`
    <div class="title">
      <h1>Hosts</h1>
      <span class="muted">${data && `${plural(data.total, "host")}, ${data.suspects || "none"} suspect`}</span>
      <div class="tools">
        <${Search} label="Search hosts" value=${search} />
      </div>
    </div>
    <${Progress} ...${{ data, failure }} what="the hosts" />
    ${suspects.map((suspect) => html`<${SuspectCard} key=${suspect.host} suspect=${suspect} onClear=${() => setClearing(suspect.host)} />`)}
    ${more > 0 && html`<p class="muted">And ${plural(more, "more suspect")}. Search for one to see why.</p>`}
    ${
      data &&
      html`<${Card} title="The last 30 days">
          ${
            data.total
              ? html`<${Table} label="Hosts" headings=${HEADINGS} rows=${data.hosts} cells=${cellsOf} limit=${Infinity} />`
              : html`<${Empty}>${search ? "No host matches." : "No host has run a job."}<//>`
          }
          <${More} left=${data.total - data.hosts.length} onClick=${() => setLimit(2 * limit)} />
        <//>
        <p class="caption">
          A host is suspect for a week after hardware evidence, or after being the culprit of
          different jobs far more often than chance. To keep a job off the suspects:
          ${" "}<code>sbatch --exclude=$(rankwatch hosts --suspect)</code>
        </p>`
    }
    ${clearing && html`<${ClearDialog} host=${clearing} onClose=${() => setClearing("")} onCleared=${() => setClears(clears + 1)} />`}
  `;
}
