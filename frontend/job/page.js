/** A job's page: its heading, and the view that the address names. */

import { changedUrl, go, jobUrl, ROOT, urlOf } from "../address.js";
import { getJson, getPart, jobPath, usePoll } from "../api.js";
import { Compare } from "../compare/view.js";
import { Connections } from "../connections/view.js";
import { spaced } from "../format.js";
import { useKeys } from "../keys.js";
import { Performance } from "../performance/view.js";
import { Ranks } from "../ranks/view.js";
import { ownTeam } from "../shell/caller.js";
import { Timeline } from "../timeline/view.js";
import { hasEnded, html, Progress, useTitle } from "../ui.js";
import { UsageView } from "../usage/view.js";
import { useMemo } from "../vendor/hooks.js";
import { toneOf } from "../verdict/answers.js";
import { Caveats, Title } from "./heading.js";
import { History } from "./history.js";
import { Overview } from "./overview.js";

/** @import { Health, HostList } from "../types.js" */
/**
 * @typedef {object} ViewProps
 * @property {Health} health
 * @property {URLSearchParams} query
 * @property {HostList | null} hosts
 * @property {import("../api.js").Failure | null} hostsFailure
 * @property {(rank: number) => string | null} hostOf
 */

const VIEWS = [
  { name: "", label: "Overview", View: Overview },
  { name: "timeline", label: "Timeline", View: Timeline },
  { name: "ranks", label: "Ranks", View: Ranks },
  { name: "connections", label: "Connections", View: Connections },
  { name: "performance", label: "Performance", View: Performance },
  { name: "findings", label: "Findings", View: History },
  { name: "usage", label: "Usage", View: UsageView },
  { name: "compare", label: "Compare", View: Compare },
];

/** Zoom and filters go along to another view. @param {string} view */
const viewUrl = (view) =>
  changedUrl({ view, rank: null, finding: null, search: null, state: null });

/** @param {Health} health @returns {Promise<HostList>} */
async function loadHosts(health) {
  const first = await getPart(health, "hosts");
  for (let page = first; page.next_cursor; first.hosts.push(...page.hosts)) {
    page = await getPart(health, "hosts", { cursor: page.next_cursor });
  }
  return first;
}

/** @param {{health: Health, query: URLSearchParams}} props */
function Attempt({ health, query }) {
  const open = health.findings.filter((finding) => finding.open);
  const { data: hosts, failure: hostsFailure } = usePoll(
    () => loadHosts(health),
    [health.status, open[0]?.id],
    { everyMs: hasEnded(health) ? 10_000 : Math.min(5000, 1000 + health.world_size) },
  );
  const hostOf = useMemo(() => {
    /** @type {(string | null)[]} */
    const names = new Array(health.world_size);
    for (const { host, ranks } of hosts?.hosts ?? []) for (const rank of ranks) names[rank] = host;
    return (/** @type {number} */ rank) => names[rank] ?? null;
  }, [hosts]);
  useKeys({
    ...Object.fromEntries(VIEWS.map(({ name }, at) => [at + 1, () => go(viewUrl(name))])),
    c: () => /** @type {HTMLElement | null} */ (document.querySelector(".verdict .copy"))?.click(),
  });

  const current = VIEWS.find(({ name }) => name === query.get("view")) ?? VIEWS[0];
  const props = { health, query, hosts, hostsFailure, hostOf };
  const [cause] = open;
  /** @param {(typeof VIEWS)[number]} view @param {number} at */
  const tab = (view, at) =>
    html`<a href=${viewUrl(view.name)} aria-current=${view === current ? "page" : undefined} aria-keyshortcuts=${at + 1}>
      ${view.label}${view.View === History && cause && html`<span class="count ${toneOf(cause)}">${open.length}</span>`}
    </a>`;
  return html`
    <div class="heading">
      <${Title} ...${props} />
      <nav class="tabs" aria-label="Views">${VIEWS.map(tab)}</nav>
    </div>
    <${Caveats} ...${props} />
    ${
      cause &&
      ![Overview, History].includes(current.View) &&
      html`<a class="notice reminder clipped ${toneOf(cause)}" href=${viewUrl("")}>
        <span class="tag">${spaced(cause.kind)}</span>${cause.summary}
      </a>`
    }
    <${current.View} key=${current.name} ...${props} />
  `;
}

/** @param {{job: string, team: string | null, attempt: number | null, query: URLSearchParams}} props */
export function JobPage({ job, team, attempt, query }) {
  const { data: health, failure } = usePoll(
    /** @returns {Promise<Health>} */
    () => getJson(`${jobPath(job)}/health`, { team, attempt }),
    [attempt],
    { vital: true },
  );
  const missing = failure?.status === 404;
  const wasHere = missing && !failure.isUnanswered;
  useTitle(health && !missing ? `${health.status} · ${job}` : job);
  const own = ownTeam.use();
  if (missing && own && team && team !== own) {
    return html`<section class="card lone">
      <h1>This link is to a job of team ${team}</h1>
      <p class="muted">This browser's token is of team ${own}. You can change it under Help.</p>
      <p><a href=${ROOT}>See your team's jobs</a></p>
    </section>`;
  }
  if (failure?.status === 409) {
    return html`<section class="card lone">
      <h1>Several teams have a job named ${job}</h1>
      <p><a href=${urlOf("./", { search: job })}>Choose one</a></p>
    </section>`;
  }
  if (missing) {
    const name = attempt ? `attempt ${attempt} of ${job}` : job;
    return html`<section class="card lone">
      <h1>${wasHere ? `The server no longer has ${name}` : `Waiting for ${name}`}</h1>
      <p class="muted">
        ${wasHere ? "It was deleted, or has expired." : "The server has not heard of it yet, or has deleted it."}
        ${" "}This page opens by itself once a rank reports.
      </p>
      ${attempt !== null && html`<p><a href=${jobUrl(job, { team })}>Go to the job's latest attempt</a></p>`}
      <p><a href=${ROOT}>See the jobs that it has</a></p>
    </section>`;
  }
  return html`
    <${Progress} data=${health} failure=${failure} what="the verdict" />
    ${health && html`<${Attempt} key="${health.team} ${health.attempt}" ...${{ health, query }} />`}
  `;
}
