/** The team and role of this browser's token, so that the pages offer only what it may do. */

import { hasToken } from "../api.js";
import { Shared } from "../store.js";
import { useLayoutEffect } from "../vendor/hooks.js";
import { useServer } from "./help.js";

/** Whether it may import and delete. With no token, whoever can read may. */
export const mayWrite = new Shared(!hasToken());
export const ownTeam = new Shared(/** @type {string | null} */ (null));

/** Keeps the two up to date. It draws nothing. */
export function CallerWatch() {
  const { data: server, failure } = useServer();
  useLayoutEffect(() => {
    if (server) ownTeam.set(server.team);
    // While the role cannot be read, the server's refusal has to do.
    mayWrite.set(server ? server.role === "admin" : failure !== null || !hasToken());
  }, [server, failure]);
  return null;
}
