/** What stands above every view of a job: its name, its particulars and what limits the verdict. */

import { attemptUrl, go, jobUrl } from "../address.js";
import { getJson, jobPath, nowUs, usePoll } from "../api.js";
import { formatAge, formatCount, formatMoment, formatStepRate, plural, spaced } from "../format.js";
import { renamedImport } from "../shell/importing.js";
import { hasEnded, html, StatusBadge, wrappable } from "../ui.js";
import { Actions } from "./actions.js";

/** @import { Health, HostList, JobSummary } from "../types.js" */
/** @typedef {{health: Health, query: URLSearchParams, hosts: HostList | null}} Props */

const STALE_AFTER_S = 15;
/** @type {Record<string, string>} */
const HOOK_NAMES = { python: "Python", native: "native (C++)", nccl: "NCCL plugin" };

/** @param {string} hook */
export const nameHook = (hook) => HOOK_NAMES[hook] ?? hook;

/** @param {Omit<Props, "hosts">} props */
function Attempts({ health, query }) {
  const { data } = usePoll(
    /** @returns {Promise<{jobs: JobSummary[]}>} */
    () => getJson(`${jobPath(health.job)}/attempts`, { team: health.team ?? "" }),
    [health.attempts, health.status],
    { everyMs: 30_000 },
  );
  /** @param {{currentTarget: HTMLSelectElement}} event */
  function open({ currentTarget: { value } }) {
    const chosen = data?.jobs.find(({ attempt }) => attempt === Number(value)) ?? health;
    go(attemptUrl(chosen, { view: query.get("view") }));
  }
  return html`<select aria-label="Attempt" value=${health.attempt} onChange=${open}>
    ${(data?.jobs ?? [health]).map(
      ({ attempt, status }) =>
        html`<option key=${attempt} value=${attempt}>${`Attempt ${attempt}: ${status}`}</option>`,
    )}
  </select>`;
}

/** @param {Props} props */
function Particulars({ health, hosts }) {
  const { steps_per_s, imported } = health;
  // The verdict's step is saved only every few seconds, and would lag behind the ranks' own.
  const step = (hosts?.hosts ?? []).flatMap(({ steps }) => steps).reduce((a, b) => Math.max(a, b), health.step ?? 0);
  const hostCount = hosts?.hosts.filter(({ host }) => host).length;
  const hooks = Object.keys(hosts?.hooks ?? {})
    .map(nameHook)
    .join(", ");
  const quietS = (nowUs() - health.updated_us) / 1e6;
  const parts = [
    health.team && html`team <strong>${health.team}</strong>`,
    html`<strong>${plural(health.world_size, "rank")}</strong>${hostCount ? ` on ${plural(hostCount, "host")}` : ""}`,
    step && html`step <strong>${formatCount(step)}</strong>`,
    !hasEnded(health) && steps_per_s !== null && html`<strong>${formatStepRate(steps_per_s)}</strong>`,
    imported ? "imported from files" : `started ${formatMoment(health.started_us)}`,
    !imported && hasEnded(health) && `ended ${formatMoment(health.updated_us)}`,
    !hasEnded(health) &&
      quietS > STALE_AFTER_S &&
      html`last report <strong>${formatAge(quietS)} ago</strong>`,
    !imported && hooks && html`hook: <strong>${hooks}</strong>`,
  ];
  return html`<p class="particulars">${parts.filter(Boolean).map((part) => html`<span>${part}</span>`)}</p>`;
}

/** @param {Props} props */
export function Title(props) {
  const { health, query } = props;
  return html`<div class="title">
    <h1>${wrappable(health.job)}</h1>
    <${StatusBadge} status=${health.status} />
    <${Particulars} ...${props} />
    <div class="tools">
      ${health.attempts > 1 && html`<${Attempts} ...${{ health, query }} />`}
      <${Actions} ...${{ health, query }} />
    </div>
  </div>`;
}

/** @param {Props} props */
export function Caveats({ health, query }) {
  const reasons = Object.entries(health.dropped_by_reason)
    .filter(([, count]) => count > 0)
    .map(([reason, count]) => `${spaced(reason)}: ${formatCount(count)}`);
  const others = health.concurrent_attempts.map(
    ({ attempt, status }, at) =>
      html`${at > 0 && ", "}<a href=${jobUrl(health.job, { team: health.team, attempt })}>attempt ${attempt}</a> (${status})`,
  );
  const beside = others.length > 0 && !hasEnded(health);
  const renamed = renamedImport.use();
  return html`
    ${renamed?.job === health.job && renamed.team === health.team && html`<p class="notice calm">${renamed.note}</p>`}
    ${beside && html`<p class="notice calm">Also running under this name: ${others}.</p>`}
    ${
      !beside &&
      health.attempt < health.attempts &&
      html`<p class="notice calm">
        This is an earlier attempt. <a href=${jobUrl(health.job, { team: health.team, attempt: query.has("attempt") ? null : health.attempts })}>Go to the latest</a>.
      </p>`
    }
    ${
      health.dropped_events > 0 &&
      html`<p class="notice warn">
        <strong>${plural(health.dropped_events, "event")} dropped</strong>
        ${reasons.length > 0 && ` (${reasons.join(", ")})`}. The timeline has gaps.
      </p>`
    }
  `;
}
