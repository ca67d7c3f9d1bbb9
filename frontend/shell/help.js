/** The keys, and how this server is set. */

import { getJson, hasToken, rememberToken, usePoll } from "../api.js";
import { formatBytes, formatDuration } from "../format.js";
import { Fields, html, Progress } from "../ui.js";
import { Dialog } from "./dialog.js";
import { TokenForm } from "./token.js";

const GENERAL = [
  ["1 – 8", "A job's views"],
  ["g", "All jobs"],
  ["/", "Search the jobs, hosts or ranks"],
  ["c", "Copy the report in view"],
  ["[ ]", "From a rank's page to its neighbours"],
  ["t", "Light or dark"],
];
const ON_THE_TIMELINE = [
  ["w s", "Zoom in and out"],
  ["a d", "Earlier and later"],
  ["0", "Undo the zoom"],
  [", .", "Select the previous or next collective"],
  ["← → ↑ ↓", "Along a rank, and between ranks"],
  ["Esc", "Clear the selection"],
];

/** @param {string} title @param {string[][]} keys */
function keyList(title, keys) {
  /** @param {string} key */
  const cap = (key) => (key === "–" ? " – " : html`<kbd>${key}</kbd>`);
  const pairs = keys.map(([names, action]) => [names.split(" ").map(cap), action]);
  return html`<section><h3>${title}</h3><${Fields} layout="list" pairs=${pairs} /></section>`;
}

/** @returns {{data: import("../types.js").Server | null, failure: import("../api.js").Failure | null}} */
export const useServer = () => usePoll(() => getJson("/server"), [], { everyMs: 60_000 });

/** @param {import("../types.js").Server} server */
const describeToken = ({ team, role }) =>
  `It can ${role === "admin" ? "read, import and delete" : "read"} ${team ? `the jobs of team ${team}` : "all jobs"}.`;

/** @param {{onClose: () => void}} props */
export function Help({ onClose }) {
  const { data: server, failure } = useServer();
  const settings = server && [
    ["Version", server.version],
    ["A hang is reported after", formatDuration(server.hang_after_s)],
    ["A stuck start-up after", formatDuration(server.startup_after_s)],
    ["Retention", server.retention.summary],
    ["Stored", formatBytes(server.retention.used_bytes)],
  ];
  function forget() {
    rememberToken("");
    location.reload();
  }
  return html`<${Dialog} title="Keys and settings" onClose=${onClose}>
    <div class="halves keys">${keyList("General", GENERAL)}${keyList("On the timeline", ON_THE_TIMELINE)}</div>
    <section>
      <h3>This server</h3>
      <${Progress} data=${server} failure=${failure} what="its settings" />
      ${settings && html`<${Fields} layout="list" pairs=${settings} />`}
    </section>
    ${
      hasToken() &&
      html`<section class="column">
        <h3>This browser's token</h3>
        ${server && html`<p>${describeToken(server)}</p>`}
        <${TokenForm} action="Change the token" focused=${false} onKept=${() => location.reload()} />
        <div class="tools"><button onClick=${forget}>Forget the token</button></div>
      </section>`
    }
  <//>`;
}
