/** A finding as text, to paste into a ticket or a chat. It reads well both plain and as Markdown. */

import { findingUrl } from "../address.js";
import { formatCount, formatDuration, nameCall, nameRanks, plural, spaced } from "../format.js";
import { answersOf } from "./answers.js";
import { compareCalls } from "./calls.js";
import { linesOf } from "./hardware.js";
import { nameThread } from "./stack.js";

/** @import { Finding, Health, Wait } from "../types.js" */

const MAX_STACKS = 3;

/** A block that no text inside it can close. @param {string} title @param {string[]} lines */
function block(title, lines) {
  if (lines.length === 0) return "";
  const text = lines.join("\n");
  const longest = (text.match(/`+/g) ?? []).reduce((most, run) => Math.max(most, run.length), 2);
  const fence = "`".repeat(longest + 1);
  return `${title}:\n${fence}\n${text}\n${fence}`;
}

/** @param {string[][]} rows */
function aligned(rows) {
  const widths = rows[0].map((_, at) => Math.max(...rows.map((row) => row[at].length)));
  return rows.map((row) =>
    row
      .map((cell, at) => cell.padEnd(widths[at]))
      .join("  ")
      .trimEnd(),
  );
}

/** @param {Wait} wait */
function waitLine(wait) {
  const whom = wait.waits_for.length ? ` for ${nameRanks(wait.waits_for)}` : "";
  const where = `${wait.group ? ` of group ${wait.group}` : ""}${wait.site ? ` at ${wait.site}` : ""}`;
  const verb = wait.ranks.length === 1 ? "waits" : "wait";
  return `${nameRanks(wait.ranks)} ${verb}${whom} in ${nameCall(wait)}${where}`;
}

/** @param {Health} health @param {Finding} finding @param {(rank: number) => string | null} hostOf */
export function reportOf(health, finding, hostOf) {
  const { culprits, waiting, evidence } = finding;
  const { ranks = [], calls = [], chain = [], leaks = [], lateness = [], stuck_s } = evidence;
  const { hosts, sites, only } = answersOf(finding, hostOf);
  const facts = [
    ["Culprit", culprits.length ? nameRanks(culprits) : "no single rank"],
    ["Host", hosts.slice(0, 16).join(", ") + (only?.pid ? ` (pid ${only.pid})` : "")],
    ["Line", sites.join("; ")],
    ["Waiting", waiting.length && nameRanks(waiting)],
    ["Stuck for", finding.open && stuck_s && formatDuration(stuck_s)],
    ["Lasted", finding.lasted_s && formatDuration(finding.lasted_s)],
    ["Began", !health.imported && new Date(finding.began_us / 1000).toISOString()],
    ["Found", new Date(finding.opened_us / 1000).toISOString()],
    [evidence.cut_short ? "Last seen" : "Recovered", finding.ended_us && new Date(finding.ended_us / 1000).toISOString()],
    ["Still open when", evidence.cut_short],
    ["Dropped events", health.dropped_events && formatCount(health.dropped_events)],
    ["Note", health.note],
  ];
  const comparison = aligned([
    ["", ...calls.map((call) => nameRanks(call.ranks))],
    ...compareCalls(calls).map(({ name, values, differ }) => [
      name + (differ ? " ≠" : ""),
      ...values,
    ]),
  ]);
  const size = `${plural(health.world_size, "rank")}, attempt ${health.attempt}`;
  return [
    `${health.job}: ${health.status}, ${spaced(finding.kind)} (${size})`,
    finding.summary,
    `What to do: ${finding.advice}`,
    facts.flatMap(([name, value]) => (value ? [`- ${name}: ${value}`] : [])).join("\n"),
    block(
      "The lines that show it",
      (evidence.lines ?? []).map(({ file, line, text }) => `${file}:${line}: ${text}`),
    ),
    block("What the hosts reported", (evidence.hardware ?? []).flatMap(linesOf)),
    block("The calls", calls.length ? comparison : []),
    ...ranks
      .slice(0, MAX_STACKS)
      .flatMap(({ rank, error, stack, threads = [] }) => [
        error
          ? block(`Exception of rank ${rank}`, [
              error.traceback.trim() || `${error.type}: ${error.message}`,
            ])
          : block(`Stack of rank ${rank}, innermost call last`, stack ?? []),
        ...threads
          .filter(({ role }) => role !== "other")
          .map((thread) => block(nameThread(thread), thread.frames)),
      ]),
    block("Who waits for whom", chain.map(waitLine)),
    block(
      "What leaks",
      leaks.map(
        (leak) => `${nameRanks(leak.ranks)}: ${leak.count} × ${spaced(leak.what)} at ${leak.site}`,
      ),
    ),
    block(
      "Who is late",
      lateness.map(
        (late) =>
          `rank ${late.rank}: by ${formatDuration(late.late_ms / 1e3)} in group ${late.group}`,
      ),
    ),
    block(
      "Settings",
      Object.entries(evidence.settings ?? {}).map((pair) => pair.join("=")),
    ),
    findingUrl(health, finding),
  ]
    .filter(Boolean)
    .join("\n\n");
}
