/**
 * Keeps the keyboard's focus when the page is drawn again. A browser drops it when its element is
 * moved or removed, and leaves it in place when a list's rows change under it.
 */

import { address, isSameView } from "./address.js";

const CONTROLS = "a[href], button, input, select, summary, [tabindex='0']";

/** @param {Element} control */
const identityOf = (control) => `${control.tagName} ${control.ariaLabel ?? control.textContent}`;

/** @param {HTMLElement} control */
function describe(control) {
  const ancestors = [];
  for (let next = control.parentElement; next; next = next.parentElement) ancestors.push(next);
  const href = control.getAttribute("href");
  return { control, ancestors, href, identity: identityOf(control), address: address.value };
}

/** Focuses any element, so that Tab goes on from there. @param {HTMLElement} element */
export function focusOn(element) {
  if (!element.matches(`${CONTROLS}, [tabindex]`)) element.tabIndex = -1;
  element.focus({ preventScroll: true });
}

/** @param {Element} scope @param {(control: HTMLElement) => boolean} isWanted */
const findControl = (scope, isWanted) =>
  /** @type {HTMLElement[]} */ ([...scope.querySelectorAll(CONTROLS)]).find(isWanted);

/** The same control drawn anew, or else what held it. @param {ReturnType<typeof describe>} lost */
function successorOf({ control, ancestors, href, identity, address: before }) {
  const main = /** @type {HTMLElement} */ (document.querySelector("main"));
  const holder = ancestors.find((one) => one.isConnected && one.matches("section, article, dialog"));
  const stayed = before === address.value;
  /** @param {HTMLElement} other */
  const isTwin = (other) =>
    identityOf(other) === identity && (!stayed || other.getAttribute("href") === href);
  // A control with a label, such as "Next rank", means the same in the next view.
  const mayHaveTwin = isSameView(before, address.value) || control.ariaLabel;
  return (mayHaveTwin && findControl(holder ?? main, isTwin)) || holder || main;
}

/**
 * Where a table's link is now. Its row may have moved, or only the times in its address changed.
 * @param {ReturnType<typeof describe>} link @param {HTMLElement} rows
 */
function followRow({ control, href, identity }, rows) {
  const moved = findControl(rows, (other) => other.getAttribute("href") === href);
  if (moved || identityOf(control) === identity) return moved ?? control;
  return findControl(rows, (other) => identityOf(other) === identity) ?? rows;
}

/** @param {HTMLElement} control @param {HTMLElement} successor */
function handOver(control, successor) {
  if (control instanceof HTMLInputElement && successor instanceof HTMLInputElement) {
    successor.value = control.value; // what was being typed
  }
  focusOn(successor);
}

/** @param {HTMLElement} root */
export function keepFocus(root) {
  /** @type {ReturnType<typeof describe> | null} */
  let held = null;
  root.addEventListener("focusin", ({ target }) => {
    held = describe(/** @type {HTMLElement} */ (target));
  });
  root.addEventListener("focusout", () =>
    // The observer runs first, so only a focus that the person gave up is forgotten.
    setTimeout(() => document.activeElement === document.body && (held = null)),
  );

  /** @param {MutationRecord[]} records */
  function restore(records) {
    if (!held) return;
    const { control, href } = held;
    if (document.activeElement === control) {
      const rows = control.closest("tbody");
      const hasChanged = held.address === address.value && control.getAttribute("href") !== href;
      if (rows && hasChanged) focusOn(followRow(held, rows));
      if (document.activeElement === control) held = describe(control);
    } else if (document.activeElement === document.body) {
      const removed = records.flatMap((record) => [...record.removedNodes]);
      if (!control.isConnected) handOver(control, successorOf(held));
      else if (removed.some((node) => node.contains(control))) focusOn(control);
    }
  }
  const watched = { subtree: true, childList: true, attributeFilter: ["href"] };
  new MutationObserver(restore).observe(root, watched);
}
