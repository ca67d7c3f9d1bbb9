/** A job opens on this: the verdict, the ranks and the timeline. */

import { changedUrl } from "../address.js";
import { plural } from "../format.js";
import { icon } from "../icons.js";
import { RankGrid } from "../ranks/grid.js";
import { Timeline } from "../timeline/view.js";
import { html, STATUSES } from "../ui.js";
import { FindingCard } from "../verdict/finding.js";
import { LinkNotice, useLinkedFinding } from "../verdict/linked.js";

/** @import { Health, Status } from "../types.js" */

/** What to say when there is no open finding. @type {Record<Status, string>} */
const PLAIN_VERDICTS = {
  starting: "The ranks are starting and connecting.",
  healthy: "No hang, mismatch, straggler, slowdown or leak.",
  degraded: "The job is degraded.",
  hung: "The job is hung.",
  finished: "The job has ended, with no open finding.",
  failed: "The job has failed, and no single rank caused it.",
  unknown: "There is too little data for a verdict.",
};

/** @param {{health: Health}} props */
function PlainVerdict({ health: { status, closed_findings, note, imported } }) {
  const { tone, sign } = STATUSES[status];
  // No kind of file can rule out every fault; the note says what these cannot show.
  const verdict =
    imported && status === "healthy" ? "These files show no fault." : PLAIN_VERDICTS[status];
  return html`<article class="card verdict plain ${tone}">
    ${icon(status === "healthy" ? "check" : sign)}
    <div><h2>${verdict}</h2><p class="muted">${note}</p></div>
    ${
      closed_findings > 0 &&
      html`<a class="last unbroken" href=${changedUrl({ view: "findings", finding: null })}>
        ${plural(closed_findings, "earlier finding")}
      </a>`
    }
  </article>`;
}

/** @param {import("./page.js").ViewProps} props */
export function Overview(props) {
  const { health, hostOf, query } = props;
  const linked = useLinkedFinding(health, query);
  const open = health.findings.filter((finding) => finding.open);
  const others = open.filter(({ id }) => id !== linked.id);
  const shown = linked.finding ? [linked.finding, ...others] : others;
  return html`
    <${LinkNotice} health=${health} ...${linked} />
    ${shown.map((finding) => html`<${FindingCard} key=${finding.id} ...${{ health, finding, hostOf }} />`)}
    ${open.length === 0 && html`<${PlainVerdict} health=${health} />`}
    ${open.length > 0 && health.note && html`<p class="notice calm">${health.note}</p>`}
    <${RankGrid} key="grid" ...${props} />
    <${Timeline} key="timeline" ...${props} />
  `;
}
