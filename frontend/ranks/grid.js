/** Every rank by host, coloured by state: tiles for a small job, a mosaic for a large one. */

import { changedUrl, rankUrl } from "../address.js";
import { formatCount } from "../format.js";
import { Card, html, Progress } from "../ui.js";
import { Mosaic } from "./mosaic.js";
import { nameActivity, nameHost, rowsOf, stateMark, STATES } from "./states.js";

/** @import { Host, RankState } from "../types.js" */
/** @typedef {(host: Host, at: number) => boolean} Matcher */

const MAX_ROOMY_RANKS = 8;
const MAX_TILED_RANKS = 128;

/** @param {{hosts: Host[], roomy: boolean, matches?: Matcher}} props */
function Tiles({ hosts, roomy, matches }) {
  /** @param {Host} host */
  const tiles = (host) =>
    rowsOf(host).map(({ rank, state, activity, step }, at) => {
      const { label } = STATES[state];
      // A healthy rank is asleep and computing by turns, which says nothing.
      const telling = ["culprit", "busy"].includes(state) || (state === "waiting" && activity === "ended");
      const detail = [
        label,
        telling ? nameActivity(activity) : step && `step ${formatCount(step)}`,
      ];
      const words = detail.filter(Boolean).join(" · ");
      return html`<a class="tile ${matches?.(host, at) === false ? "dimmed" : ""}" data-state=${state}
        href=${rankUrl(rank)} title="rank ${rank}: ${words}" style="--state: var(${STATES[state].colour})">
        ${roomy ? html`<strong>${stateMark(state)}rank ${rank}</strong><span>${words}</span>` : rank}
      </a>`;
    });
  return html`<div class="hosts ${roomy ? "roomy" : ""}">
    ${hosts.map(
      (host) => html`<div class="host" style="flex-grow:${roomy ? host.ranks.length : 0}">
        <h3>${nameHost(host.host)}</h3>
        <div>${tiles(host)}</div>
      </div>`,
    )}
  </div>`;
}

/** @param {import("../job/page.js").ViewProps & {matches?: Matcher}} props */
export function RankGrid({ health: { world_size, findings }, hosts, hostsFailure, matches }) {
  const counts = /** @type {RankState[]} */ (Object.keys(STATES)).flatMap((state) => {
    const count = hosts?.counts[state];
    if (!count) return [];
    return html`<a href=${changedUrl({ view: "ranks", state })}>
      ${stateMark(state)}<strong>${formatCount(count)}</strong> ${STATES[state].label}
    </a>`;
  });
  const shown = hosts?.hosts.length && { hosts: hosts.hosts, matches };
  return html`<${Card} title="Ranks by host" tools=${html`<div class="legend counts">${counts}</div>`}>
    <${Progress} data=${hosts} failure=${hostsFailure} what="the ranks" />
    ${
      !!shown &&
      (world_size > MAX_TILED_RANKS
        ? html`<${Mosaic} ...${shown} rootCause=${findings.find(({ open }) => open)?.culprits ?? []} />`
        : html`<${Tiles} ...${shown} roomy=${world_size <= MAX_ROOMY_RANKS} />`)
    }
  <//>`;
}
