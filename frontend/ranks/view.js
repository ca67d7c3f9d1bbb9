/** The ranks' view: the grid and a list to search, or one rank's page. */

import { change, wholeNumber } from "../address.js";
import { formatCount, plural } from "../format.js";
import { Card, Choice, ClearFilters, Empty, html, rankLink, Search, Table } from "../ui.js";
import { useMemo } from "../vendor/hooks.js";
import { RankGrid } from "./grid.js";
import { RankPage } from "./page.js";
import { searchMatcher } from "./search.js";
import { nameActivity, nameHost, rowsOf, stateMark, STATES } from "./states.js";

/** @import { ViewProps } from "../job/page.js" */
/** @import { RankRow } from "./states.js" */

const URGENCY = Object.keys(STATES);

/** @param {string} search @param {string} state @param {number} worldSize @returns {import("./grid.js").Matcher} */
function matcher(search, state, worldSize) {
  const matches = searchMatcher(search, worldSize);
  return (host, at) => (!state || host.states[at] === state) && matches(host, at);
}

/** @param {RankRow} row */
const cells = ({ rank, host, state, activity, step }) => [
  rankLink(rank),
  nameHost(host),
  html`${stateMark(state)}${STATES[state].label}`,
  nameActivity(activity),
  step ? formatCount(step) : null,
];

/** @param {ViewProps} props */
function RankList(props) {
  const { health, hosts, query } = props;
  const [search, state] = ["search", "state"].map((name) => query.get(name) ?? "");
  const matches = useMemo(() => matcher(search.trim(), state, health.world_size), [search, state]);
  const rows = useMemo(
    () =>
      (hosts?.hosts ?? [])
        .flatMap((host) => rowsOf(host).filter((_, at) => matches(host, at)))
        .sort((a, b) => URGENCY.indexOf(a.state) - URGENCY.indexOf(b.state) || a.rank - b.rank),
    [hosts, matches],
  );
  const tools = html`
    <${Search} label="Ranks, such as 0-7, or a host" value=${search} />
    <${Choice} label="State" all="Any state" value=${state}
      choices=${Object.entries(STATES).map(([name, { label }]) => [name, label])}
      onChoose=${(/** @type {string} */ name) => change({ state: name })} />
  `;
  const headings = ["Rank", "Host", "State", "Process", "#Step"];
  return html`
    <${RankGrid} ...${props} matches=${matches} />
    <${Card} title="All ranks" note=${hosts && `${plural(rows.length, "rank")}, trouble first`} tools=${tools}>
      ${rows.length > 0 && html`<${Table} label="Ranks" ...${{ headings, rows, cells }} limit=${32} />`}
      ${hosts && rows.length === 0 && html`<${Empty}>No rank matches. Search for ranks up to ${health.world_size - 1}, a host or a state. <${ClearFilters} names=${["search", "state"]} /><//>`}
    <//>
  `;
}

/** @param {ViewProps} props */
export function Ranks(props) {
  const rank = wholeNumber(props.query, "rank");
  if (rank === null) return html`<${RankList} ...${props} />`;
  return html`<${RankPage} key=${rank} rank=${rank} health=${props.health} />`;
}
