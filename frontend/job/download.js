/** Saves one of the export route's files. */

import { urlOf } from "../address.js";
import { hasToken, jobPath, request } from "../api.js";

/**
 * @param {import("../types.js").Health} health
 * @param {{format: string, start_us?: number, end_us?: number}} what
 * @param {string} suffix
 * @param {import("../shell/task.js").TaskOptions} options
 */
export async function download({ job, team, attempt }, what, suffix, options) {
  const path = `${jobPath(job)}/export`;
  const wanted = { ...what, team: team ?? "", attempt };
  // A plain link streams to disk, but cannot carry a token, and does not tell us if it fails.
  const response = await request(path, wanted, options);
  let href = urlOf(`api/v1${path}`, wanted);
  if (hasToken()) href = URL.createObjectURL(await response.blob());
  else await response.body?.cancel();
  Object.assign(document.createElement("a"), { href, download: `${job}.${suffix}` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
