/** A process's stacks, or the exception that it raised. */

import { plural } from "../format.js";
import { html, wrappable } from "../ui.js";
import { useLayoutEffect, useRef } from "../vendor/hooks.js";

/** @import { ThreadStack } from "../types.js" */

const FRAMES_SHOWN = 6;
const LIBRARY_FOLDER = /^.*\/(?:site-packages|dist-packages|lib\/python[\d.]+t?)\//;

/** @param {string} frame @param {boolean} own */
function frameLine(frame, own) {
  const short = frame.replace(LIBRARY_FOLDER, "");
  const cut = short.lastIndexOf("/") + 1;
  return html`<div class="frame ${own ? "own" : short === frame ? "" : "muted"}" title=${frame}>
    <span class="folder">${wrappable(short.slice(0, cut))}</span><span>${short.slice(cut)}</span>
  </div>`;
}

/**
 * Outermost first, like a traceback. The user's own line is always in sight; what lies far above
 * it, and between it and the innermost frames, is folded.
 * @param {{frames: string[], site: string | null}} props
 */
export function Stack({ frames, site }) {
  const own = site ? frames.findLastIndex((frame) => frame.endsWith(site)) : -1;
  const lines = frames.map((frame, at) => frameLine(frame, at === own));
  /** @param {number} start @param {number} end @param {string} noun */
  const fold = (start, end, noun) =>
    end - start < 2
      ? lines.slice(start, end)
      : html`<details><summary>${plural(end - start, noun)}</summary>${lines.slice(start, end)}</details>`;
  const launched = frames.findLastIndex((frame) => frame.startsWith("<frozen runpy>")) + 1;
  const last = Math.max(0, frames.length - FRAMES_SHOWN, launched < frames.length ? launched : 0);
  if (own < 0 || own >= last) {
    return html`<div class="stack">${fold(0, last, "outer frame")}${lines.slice(last)}</div>`;
  }
  const [first, inner] = [Math.max(0, own - 1), frames.length - FRAMES_SHOWN / 2];
  return html`<div class="stack">
    ${fold(0, first, "outer frame")}${lines.slice(first, own + 1)}
    ${fold(own + 1, inner, "library frame")}${lines.slice(inner)}
  </div>`;
}

/** @param {ThreadStack} thread */
export function nameThread({ name, role, pid }) {
  if (role === "worker") return `It waits for ${name}, pid ${pid}`;
  return `${name ? `Thread ${name}` : "A native thread"}${role === "waiting" ? " waits for it" : ""}`;
}

/**
 * The leading thread and an awaited worker in full. Each other thread is one line that unfolds.
 * @param {{frames: string[], site: string | null, thread?: string | null, threads?: ThreadStack[],
 *   omitted_threads?: number}} props
 */
export function Threads({ frames, site, thread, threads = [], omitted_threads = 0 }) {
  /** @param {ThreadStack} other */
  const show = (other) => {
    const stack = html`<${Stack} frames=${other.frames} site=${other.site} />`;
    if (other.role !== "worker") {
      return html`<details class="thread" key=${other.name + other.site}>
        <summary>${nameThread(other)} <code>${other.site}</code></summary>
        ${stack}
      </details>`;
    }
    const unread = other.frames.length === 0;
    return html`<p class="thread">${nameThread(other)}${unread && ", whose stack was not taken"}</p>
      ${!unread && stack}`;
  };
  return html`${thread && threads.length > 0 && html`<p class="thread">Thread ${thread}</p>`}
    <${Stack} frames=${frames} site=${site} />
    ${threads.map(show)}
    ${omitted_threads > 0 && html`<p class="thread">${plural(omitted_threads, "more thread")}</p>`}`;
}

/** @param {{error: import("../types.js").Error}} props */
export function Exception({ error: { type, message, traceback } }) {
  const box = useRef(/** @type {HTMLElement | null} */ (null));
  // The end of a traceback is where it went wrong.
  useLayoutEffect(() => box.current?.scrollTo(0, box.current.scrollHeight), [traceback]);
  return html`<p class="exception"><strong>${type}</strong>${message && `: ${message}`}</p>
    ${traceback && html`<pre class="stack traceback" tabindex="0" ref=${box}>${traceback.trimEnd()}</pre>`}`;
}

/** @param {string | null | undefined} source */
export function stackCaption(source) {
  const how = source === "inside" ? "from inside the process" : `by ${source}`;
  return `Innermost call last${source ? `, taken ${how}` : ""}`;
}
