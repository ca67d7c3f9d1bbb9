/** Narrowing a view to some ranks or one group. */

import { change } from "../address.js";
import { getPart, usePoll } from "../api.js";
import { plural } from "../format.js";
import { parseRanks, writeRanks } from "../rank_sets.js";
import { Choice, html } from "../ui.js";
import { useLayoutEffect, useRef } from "../vendor/hooks.js";
import { typedRanks } from "./zoom.js";

/** @import { GroupInfo, Health } from "../types.js" */

/** @param {Health} health @returns {GroupInfo[]} */
export function useGroups(health) {
  const everyMs = health.status === "starting" ? 2000 : 15_000;
  return usePoll(() => getPart(health, "groups"), [health.status], { everyMs }).data?.groups ?? [];
}

/** @param {{groups: GroupInfo[], value: string, all?: string}} props */
export function GroupFilter({ groups, value, all = "All groups" }) {
  const choices = groups.map(({ group, description, size }) => {
    const purpose = description && description !== "undefined" ? `${description}, ` : "";
    return [group, `Group ${group} (${purpose}${plural(size, "rank")})`];
  });
  /** @param {string} group */
  const choose = (group) => change({ group, ranks: typedRanks() });
  return html`<${Choice} label="Group" choices=${[...new Map(/** @type {[string, string][]} */ (choices))]} ...${{ all, value }} onChoose=${choose} />`;
}

/** @param {{value: string, worldSize: number}} props */
export function RanksFilter({ value, worldSize }) {
  const input = useRef(/** @type {HTMLInputElement | null} */ (null));
  // Set here and not in the template, where each update of the page would undo the typing.
  useLayoutEffect(() => {
    if (input.current) input.current.value = value;
    input.current?.setCustomValidity("");
  }, [value]);
  /** @param {{currentTarget: HTMLInputElement}} event */
  function choose({ currentTarget: field }) {
    const ranks = parseRanks(field.value, worldSize);
    const valid = ranks && (ranks.length > 0 || field.value.trim() === "");
    field.setCustomValidity(
      valid ? "" : `Give ranks below ${worldSize}, such as 0-3,8, or 0-56:8 for every eighth.`,
    );
    if (valid) change({ ranks: writeRanks(ranks) });
    else field.reportValidity();
  }
  return html`<input ref=${input} class=${value && "set"} aria-label="Ranks" size="13"
    placeholder="Ranks: 0-3,8" spellcheck=${false} autocapitalize="off" onChange=${choose}
    onKeyDown=${(/** @type {KeyboardEvent & {currentTarget: HTMLInputElement}} */ event) => event.key === "Enter" && choose(event)} />`;
}
