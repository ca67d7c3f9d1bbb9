/** Single keys that work anywhere outside a field or a dialog. */

import { focusOn } from "./focus.js";
import { useLayoutEffect, useRef } from "./vendor/hooks.js";

/** @param {Record<string, () => void>} actions by `KeyboardEvent.key` */
export function useKeys(actions) {
  const newest = useRef(actions);
  newest.current = actions;
  useLayoutEffect(() => {
    /** @param {KeyboardEvent} event */
    function press(event) {
      const target = /** @type {HTMLElement} */ (event.target);
      // AltGr, which many layouts need for brackets, also reports Ctrl and Alt.
      const modified = (event.ctrlKey || event.altKey) && !event.getModifierState("AltGraph");
      if (modified || event.metaKey || event.defaultPrevented) return;
      if (document.querySelector("dialog")) return;
      if (target.closest?.("input, select, textarea")) {
        // Escape leaves the field, so that the keys work again. It must not empty a search.
        const { parentElement: holder } = target.closest("label") ?? target;
        if (event.key !== "Escape" || !holder) return;
        event.preventDefault();
        focusOn(holder);
        return;
      }
      if (!Object.hasOwn(newest.current, event.key)) return;
      event.preventDefault();
      newest.current[event.key]();
    }
    addEventListener("keydown", press);
    return () => removeEventListener("keydown", press);
  }, []);
}
