/** A request that a dialog makes. It ends when the dialog closes, and can be tried again. */

import { Failure, rememberToken } from "../api.js";
import { useLayoutEffect, useRef, useState } from "../vendor/hooks.js";

/** @typedef {{signal: AbortSignal, token?: string}} TaskOptions */
/** @typedef {{failure: Failure, onRetry: (token?: string) => void}} FailedTask */

/** Runs one task at a time. A token given for a retry is kept only if the task then succeeds. */
export function useTask() {
  const [busy, setBusy] = useState(false);
  const [failed, setFailed] = useState(/** @type {FailedTask | null} */ (null));
  const running = useRef(/** @type {AbortController | null} */ (null));
  useLayoutEffect(() => () => running.current?.abort(), []);

  /** @param {(options: TaskOptions) => Promise<void>} task @param {string} [token] */
  async function run(task, token) {
    if (running.current) return;
    const { signal } = (running.current = new AbortController());
    setBusy(true);
    try {
      await task({ signal, token });
      if (token) rememberToken(token);
    } catch (error) {
      const failure = error instanceof Failure ? error : new Failure(0, "the answer was cut off");
      if (!signal.aborted) setFailed({ failure, onRetry: (other) => run(task, other ?? token) });
    }
    running.current = null;
    setBusy(false);
  }
  return { busy, failed, run };
}
