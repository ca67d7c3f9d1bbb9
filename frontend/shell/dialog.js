/** A modal dialog, open for as long as it is drawn. */

import { icon } from "../icons.js";
import { html } from "../ui.js";
import { useLayoutEffect, useRef } from "../vendor/hooks.js";

/** @param {{title: string, onClose: () => void, children?: unknown}} props */
export function Dialog({ title, onClose, children }) {
  const dialog = useRef(/** @type {HTMLDialogElement | null} */ (null));
  useLayoutEffect(() => {
    const element = /** @type {HTMLDialogElement} */ (dialog.current);
    element.showModal();
    return () => element.close(); // which gives the focus back to what opened it
  }, []);
  /** @param {{currentTarget: HTMLElement}} event */
  const closed = ({ currentTarget }) => currentTarget.isConnected && onClose();
  return html`<dialog ref=${dialog} aria-label=${title} onClose=${closed}>
    <header>
      <h2>${title}</h2>
      <button class="quiet" aria-label="Close" onClick=${() => dialog.current?.close()}>
        ${icon("close")}
      </button>
    </header>
    <div class="column">${children}</div>
  </dialog>`;
}
