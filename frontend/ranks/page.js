/** One rank: where it runs, what it is in, its stack, and what it holds. */

import { changedUrl, go, rankUrl } from "../address.js";
import { getPart, usePoll } from "../api.js";
import {
  formatClock,
  formatCount,
  formatData,
  formatDuration,
  formatMoment,
  nameCall,
} from "../format.js";
import { icon } from "../icons.js";
import { nameHook } from "../job/heading.js";
import { useKeys } from "../keys.js";
import { callUrl } from "../timeline/selection.js";
import { Card, code, Empty, Fields, hasEnded, html, Progress, Table } from "../ui.js";
import { Exception, stackCaption, Threads } from "../verdict/stack.js";
import { Held } from "./held.js";
import { nameActivity, nameHost, stateMark, STATES } from "./states.js";

/** @import { Event, Health, Membership, RankDetail } from "../types.js" */

/** @param {RankDetail["exit"]} exit */
function describeExit(exit) {
  if (exit?.signal != null) return `by signal ${exit.signal}`;
  if (exit?.code == null) return exit?.site && `at ${exit.site}`;
  return `with status ${exit.code}${exit.site ? `, at ${exit.site}` : ""}`;
}

/** @param {{detail: RankDetail}} props */
function Process({ detail }) {
  const { host, pid, activity, step, operations, hook, started_us, progress_us, reported_us } =
    detail;
  const pairs = [
    ["Host", nameHost(host)],
    ["PID", pid || null],
    ["Process", nameActivity(activity)],
    ["Exited", describeExit(detail.exit)],
    ["Step", step ? formatCount(step) : null],
    ["Operations", formatCount(operations)],
    ["Last progress", progress_us && formatMoment(progress_us)],
    ["Last report", formatMoment(reported_us)],
    ["Started", started_us && formatMoment(started_us)],
    ["Hook", hook && nameHook(hook)],
    ["Dropped events", detail.dropped_events ? formatCount(detail.dropped_events) : null],
  ];
  return html`<${Fields} pairs=${pairs} />`;
}

/** @param {{detail: RankDetail, imported: boolean}} props */
function StackCard({ detail: { stack, error, state }, imported }) {
  const age =
    stack && `${formatMoment(stack.taken_us)}${stack.current ? "" : "; it has moved on since"}`;
  return html`<${Card} title="Stack" note=${stack && `${stackCaption(stack.source)} at ${age}`}>
    ${error && html`<${Exception} error=${error} />`}
    ${stack && html`<div class=${state === "culprit" ? "bad" : ""}><${Threads} ...${stack} /></div>`}
    ${!stack && !error && html`<${Empty}>${imported ? "These files hold no stack of this rank." : "None is stored. A stack is taken only while a rank stands still."}<//>`}
  <//>`;
}

/** @param {{title: string, events: Event[], untilUs: number | null, none: string}} props */
function Operations({ title, events, untilUs, none }) {
  /** @param {Event} event */
  function cells(event) {
    const startUs = event.started_us ?? event.enqueued_us;
    const endUs = event.finished_us ?? untilUs;
    const url = callUrl({ ...event, start_us: startUs, end_us: endUs ?? startUs });
    const name = nameCall(event);
    return [
      url ? html`<a class="unbroken" href=${url}>${name}</a>` : name,
      event.group,
      formatData(event),
      code(event.site),
      event.state,
      formatClock(startUs, 3),
      endUs && formatDuration((endUs - startUs) / 1e6),
    ];
  }
  const headings = [
    "Operation",
    "Group",
    "Data",
    "Call site",
    "State",
    "#Began",
    untilUs ? "#Open for" : "#Took",
  ];
  return html`<${Card} title=${title} note=${events.length ? "" : none}>
    ${events.length > 0 && html`<${Table} label=${title} rows=${events} limit=${8} ...${{ headings, cells }} />`}
  <//>`;
}

/** @param {{groups: Membership[]}} props */
function Groups({ groups }) {
  /** @param {Membership} one */
  const cells = ({ group, description, members, backend, entered, finished, destroyed }) => [
    html`<a href=${changedUrl({ view: "timeline", rank: null, ranks: null, group })}>${group}</a>
      <span class="muted"> ${description}${destroyed && " (destroyed)"}</span>`,
    html`<span class="clamped">${members}</span>`,
    backend || null,
    formatCount(entered),
    formatCount(finished),
  ];
  const headings = ["Group", "Members", "Backend", "#Entered", "#Finished"];
  return html`<${Card} title="Groups" note=${groups.length ? "" : "None is known."}>
    ${groups.length > 0 && html`<${Table} label="Groups" rows=${groups} limit=${8} ...${{ headings, cells }} />`}
  <//>`;
}

/** @param {{detail: RankDetail}} props */
function Environment({ detail: { versions, settings } }) {
  const pairs = Object.entries(settings)
    .sort()
    .map(([name, value]) => [name, code(value)]);
  return html`<${Card} title="Versions and settings" note="Secrets are never collected">
    <${Fields} pairs=${Object.entries(versions)} />
    <${Fields} layout="list" pairs=${pairs} />
  <//>`;
}

/** @param {{health: Health, rank: number}} props */
export function RankPage({ health, rank }) {
  const { data: detail, failure } = usePoll(
    /** @returns {Promise<RankDetail>} */
    () => getPart(health, `ranks/${rank}`),
    [],
    { everyMs: hasEnded(health) ? 10_000 : 1000 },
  );
  /** @param {number} by */
  const neighbour = (by) => rankUrl((rank + by + health.world_size) % health.world_size);
  useKeys({ "[": () => go(neighbour(-1)), "]": () => go(neighbour(1)) });
  const unheard = failure?.status === 404;
  const { imported, world_size } = health;
  const nothing = imported ? "These files say nothing of this rank." : "Nothing has been heard from this rank.";
  const why = rank < world_size ? nothing : `This job has only ranks 0 to ${world_size - 1}.`;
  const noneOpen = imported ? "These files show none." : "None at its last report.";
  return html`
    <section class="card rank" aria-label="Rank ${rank}">
      <header>
        <h2>Rank ${rank}</h2>
        ${detail && html`<span>${stateMark(detail.state)}${STATES[detail.state].label}</span>`}
        <div class="tools">
          <a class="button" href=${changedUrl({ view: "timeline", rank: null, group: null, ranks: rank })}>On the timeline</a>
          <a class="button" aria-label="Previous rank" href=${neighbour(-1)}>${icon("left")}</a>
          <a class="button" aria-label="Next rank" href=${neighbour(1)}>${icon("right")}</a>
        </div>
      </header>
      ${unheard ? html`<${Empty}>${why}<//>` : html`<${Progress} data=${detail} failure=${failure} what="this rank" />`}
      ${detail && html`<${Process} detail=${detail} />`}
    </section>
    ${
      detail &&
      html`<${Operations} title="Open operations" events=${detail.open} untilUs=${detail.reported_us} none=${noneOpen} />
        <div class="halves"><${StackCard} ...${{ detail, imported }} /><${Held} detail=${detail} /></div>
        <div class="halves"><${Groups} groups=${detail.groups} /><${Environment} detail=${detail} /></div>
        <${Operations} title="Latest operations" events=${detail.recent} untilUs=${null} none="None is stored." />`
    }
  `;
}
