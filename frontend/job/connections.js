/** How long each rank took to connect: a panel for each phase of each group, a bar for each rank. */

import { getJson, jobPath, usePoll } from "../api.js";
import { formatDuration, nameRanks, plural, spaced } from "../format.js";
import { FailureNotice, html } from "../ui.js";
import { useState } from "../vendor/hooks.js";

/** @import { Connection, Health } from "../types.js" */

const PHASES_AT_FIRST = 6;
const RANKS_AT_FIRST = 8;
const MORE_FACTOR = 8;

/** @type {Record<string, string>} */
const PHASE_NAMES = {
  rendezvous: "Rendezvous",
  id_exchange: "ID exchange",
  create_group: "Creation",
  first_collective: "First collective",
  destroy_group: "Teardown",
  fleet_init: "fleet.init",
};

/** @type {Record<Connection["state"], {tone: string, word: string}>} */
const STATES = {
  completed: { tone: "good", word: "" },
  started: { tone: "warn", word: "unfinished" },
  failed: { tone: "bad", word: "failed" },
  unknown: { tone: "calm", word: "end unknown" },
};

/** @param {Connection} connection */
const isTroubled = (connection) => connection.state !== "completed";

/** Phases in the order in which they began, but those with trouble first. @param {Connection[]} all */
function byPhase(all) {
  /** @type {Map<string, Connection[]>} */
  const phases = new Map();
  for (const connection of [...all].sort((a, b) => a.started_us - b.started_us)) {
    const key = `${connection.phase}/${connection.group}/${connection.members}`;
    if (!phases.get(key)?.push(connection)) phases.set(key, [connection]);
  }
  return [...phases].sort(([, a], [, b]) => +b.some(isTroubled) - +a.some(isTroubled));
}

/** The group's members that have no timing. @param {Connection[]} connections */
function absentRanks(connections) {
  const seen = new Set(connections.map((connection) => connection.rank));
  const absent = [];
  // Members read like `0-3,9`, or `0-56:8` for every eighth.
  for (const run of connections[0].members?.split(",") ?? []) {
    const [first, last = first, stride = 1] = run.split(/[-:]/).map(Number);
    for (let rank = first; rank <= last; rank += stride) if (!seen.has(rank)) absent.push(rank);
  }
  return absent;
}

/** @param {Connection[]} connections in the order of their arrival */
function describeArrivals(connections) {
  const absent = absentRanks(connections);
  if (absent.length) return html`<strong>Not arrived: ${nameRanks(absent)}.</strong>`;
  const latest = connections[connections.length - 1];
  const spreadS = (latest.started_us - connections[0].started_us) / 1e6;
  if (spreadS === 0) return null;
  return `Last to arrive: rank ${latest.rank}, ${formatDuration(spreadS)} after the first.`;
}

/** @param {{connection: Connection, longestMs: number}} props */
function RankBar({ connection: { rank, host, state, duration_ms }, longestMs }) {
  const { tone, word } = STATES[state];
  return html`<li class=${tone} data-state=${state} title=${`rank ${rank} on ${host}`}>
    <span>rank ${rank}</span>
    <span class="track"><span style=${{ width: `${(100 * duration_ms) / (longestMs || 1)}%` }} /></span>
    <span class="figure">${word && html`<b>${word}</b> `}${formatDuration(duration_ms / 1e3)}</span>
  </li>`;
}

/** @param {{connections: Connection[]}} props in the order of their arrival */
function Phase({ connections }) {
  const [limit, setLimit] = useState(RANKS_AT_FIRST);
  const { phase, group, members } = connections[0];
  const slowest = connections.reduce((a, b) => (b.duration_ms > a.duration_ms ? b : a));
  const failure = connections.find((connection) => connection.error);
  const shown = [...connections]
    .sort((a, b) => +isTroubled(b) - +isTroubled(a) || b.duration_ms - a.duration_ms)
    .slice(0, limit)
    .sort((a, b) => a.rank - b.rank);
  const hidden = connections.length - shown.length;
  return html`<section class="panel phase" data-phase=${phase}>
    <h3>
      ${PHASE_NAMES[phase] ?? spaced(phase)}${" "}
      ${group && html`<span class="muted">group ${group}${members && ` · ranks ${members}`}</span>`}
    </h3>
    <ul>
      ${shown.map((one) => html`<${RankBar} connection=${one} longestMs=${slowest.duration_ms} />`)}
    </ul>
    ${
      hidden > 0 &&
      html`<button class="link" onClick=${() => setLimit(limit * MORE_FACTOR)}>
      Show more (${plural(hidden, "other rank")})
    </button>`
    }
    ${failure && html`<p class="exception">Rank ${failure.rank}: ${failure.error}</p>`}
    <p class="caption">
      Slowest: <strong>rank ${slowest.rank}</strong> on ${slowest.host}.
      <br />
      ${describeArrivals(connections)}
    </p>
  </section>`;
}

/** @param {{health: Health}} props */
export function ConnectionsSection({ health: { job, attempt } }) {
  const [limit, setLimit] = useState(PHASES_AT_FIRST);
  const { data: phases, failure } = usePoll(
    async () => byPhase((await getJson(`${jobPath(job)}/connections`, { attempt })).connections),
    [job, attempt],
  );
  return html`<section class="card" aria-label="Connections">
    <header>
      <h2>Connections</h2>
      <span class="muted">A rank's time can include its wait for those that arrive later.</span>
    </header>
    ${!!failure?.status && html`<${FailureNotice} failure=${failure} what="the connections" />`}
    ${phases?.length === 0 && html`<p class="muted">No rank has begun to connect.</p>`}
    <div class="phases">
      ${phases?.slice(0, limit).map(([key, all]) => html`<${Phase} key=${key} connections=${all} />`)}
    </div>
    ${
      phases &&
      phases.length > limit &&
      html`<button class="link" onClick=${() => setLimit(limit * MORE_FACTOR)}>
      Show more (${plural(phases.length - limit, "other phase")})
    </button>`
    }
  </section>`;
}
