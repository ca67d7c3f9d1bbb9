/** The frame of every page: the top bar, and the page that the address names or the token's form. */

import { address, wholeNumber } from "./address.js";
import { refusal } from "./api.js";
import { keepFocus } from "./focus.js";
import { HostsPage } from "./hosts/page.js";
import { JobPage } from "./job/page.js";
import { JobsPage } from "./jobs/list.js";
import { Bar } from "./shell/bar.js";
import { CallerWatch } from "./shell/caller.js";
import { Importing } from "./shell/importing.js";
import { TokenPage } from "./shell/token.js";
import { html } from "./ui.js";
import { UsagePage } from "./usage/page.js";
import { render } from "./vendor/preact.js";

const PAGES = new Map([
  ["hosts", HostsPage],
  ["usage", UsagePage],
]);

function App() {
  const { job, page: name, query } = address.use();
  const refused = refusal.use();
  const attempt = wholeNumber(query, "attempt");
  const team = query.get("team");
  const page =
    job === null
      ? html`<${PAGES.get(name) ?? JobsPage} query=${query} />`
      : html`<${JobPage} key="${team} ${job}" ...${{ job, team, attempt, query }} />`;
  return html`
    <${Bar} job=${job} locked=${refused !== null} />
    <main class="column">${refused ? html`<${TokenPage} ...${refused} />` : page}</main>
    ${!refused && html`<${CallerWatch} /><${Importing} />`}
  `;
}

const root = /** @type {HTMLElement} */ (document.getElementById("app"));
keepFocus(root);
render(html`<${App} />`, root);
