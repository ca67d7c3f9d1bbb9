/** What the hosts' GPUs, ports and cgroups reported, as a finding's evidence. */

import { nameRanks } from "../format.js";
import { code, html, Table } from "../ui.js";

/** @import { HardwareEntry } from "../types.js" */

/** @type {Record<string, string>} */
const SOURCES = {
  xid: "NVIDIA driver",
  nvml: "NVML",
  infiniband: "InfiniBand",
  ethernet: "Ethernet",
  kernel: "Kernel log",
};
/** @type {Record<string, string>} */
const BLAMES = {
  hardware: "The hardware",
  program: "The program",
  memory: "Lack of memory",
  setup: "The job's limits",
  network: "The network's settings",
  nobody: "No fault",
};

/** Its sentence, and the kernel's line if there is one. @param {HardwareEntry} entry */
export const linesOf = ({ summary, text }) => [...new Set([summary ?? text, text])];

/** @param {{entries: HardwareEntry[]}} props */
export function HardwareTable({ entries }) {
  /** @param {HardwareEntry} entry */
  const cells = (entry) => {
    const [sentence, line] = linesOf(entry);
    return [
      html`${sentence}${line && html`<div class="muted">${code(line)}</div>`}`,
      entry.blame === "hardware"
        ? html`<mark class="bad">${BLAMES.hardware}</mark>`
        : (BLAMES[entry.blame ?? ""] ?? "Not known"),
      entry.ranks?.length ? nameRanks(entry.ranks) : "",
      code(entry.device),
      SOURCES[entry.source] ?? entry.source,
    ];
  };
  const headings = ["What happened", "Points at", "Used by", "Device", "Source"];
  return html`<${Table} label="Hardware" rows=${entries} limit=${4} ...${{ headings, cells }} />`;
}
