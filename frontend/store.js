/** Values that live outside any component, and what this browser remembers. */

import { useLayoutEffect, useState } from "./vendor/hooks.js";

/** @template T */
export class Shared {
  /** @type {Set<() => void>} */
  #listeners = new Set();

  /** @param {T} value */
  constructor(value) {
    this.value = value;
  }

  /** @param {T} value */
  set(value) {
    if (value === this.value) return;
    this.value = value;
    for (const listener of this.#listeners) listener();
  }

  /** The value, as a hook: the component is drawn again when it changes. */
  use() {
    const [, setSeen] = useState(this.value);
    useLayoutEffect(() => {
      const listener = () => setSeen(this.value);
      this.#listeners.add(listener);
      listener();
      return () => this.#listeners.delete(listener);
    }, []);
    return this.value;
  }
}

/** @param {string} key */
export function recall(key) {
  try {
    return localStorage.getItem(`rankwatch.${key}`) ?? "";
  } catch {
    return ""; // storage may be switched off
  }
}

/** @param {string} key @param {string} value */
export function remember(key, value) {
  try {
    localStorage.setItem(`rankwatch.${key}`, value);
  } catch {
    // The value then lasts as long as the page.
  }
}
