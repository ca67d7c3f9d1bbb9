/** Line icons on a grid of 16 by 16. */

import { h } from "./vendor/preact.js";

const RING = "M8 1.75a6.25 6.25 0 1 0 0 12.5a6.25 6.25 0 1 0 0-12.5";
const PATHS = {
  check: "M3 8.5l3.2 3.2L13 4.8",
  close: "M4 4l8 8M12 4l-8 8",
  copy: "M5.5 5.5h8v8h-8zM10.5 3.5v-1h-8v8h1",
  dot: "M8 6a2 2 0 1 0 0 4a2 2 0 1 0 0-4M8 7.5v1M8 4.75a3.25 3.25 0 1 0 0 6.5a3.25 3.25 0 1 0 0-6.5",
  download: "M8 2.5v8M4.8 7.5L8 10.7l3.2-3.2M2.5 11.5v2h11v-2",
  help: `${RING}M6.2 6.3a1.85 1.85 0 1 1 2.7 1.6c-.6.3-.9.7-.9 1.3M8 11.3v.1`,
  left: "M10 3.5L5.5 8l4.5 4.5",
  lock: "M3.5 7.5h9v6h-9zM5.5 7.5V5a2.5 2.5 0 0 1 5 0v2.5",
  minus: "M3.5 8h9",
  moon: "M13.5 9.5A5.8 5.8 0 0 1 6.5 2.5a5.8 5.8 0 1 0 7 7z",
  pause: "M5.2 3.5v9M6 3.5v9M10 3.5v9M10.8 3.5v9",
  plus: "M3.5 8h9M8 3.5v9",
  right: "M6 3.5L10.5 8L6 12.5",
  ring: "M8 3.5a4.5 4.5 0 1 0 0 9a4.5 4.5 0 1 0 0-9",
  search: "M7 2.5a4.5 4.5 0 1 0 0 9a4.5 4.5 0 1 0 0-9M10.4 10.4l3.3 3.3",
  sun: "M8 5.2a2.8 2.8 0 1 0 0 5.6a2.8 2.8 0 1 0 0-5.6M8 1.2v1.3M8 13.5v1.3M1.2 8h1.3M13.5 8h1.3M3.2 3.2l.9.9M11.9 11.9l.9.9M3.2 12.8l.9-.9M11.9 4.1l.9-.9",
  trash: "M2.5 4.5h11M6 4.5v-2h4v2M4 4.5l.6 9h6.8l.6-9M6.7 7v4M9.3 7v4",
  upload: "M8 10.7v-8M4.8 5.7L8 2.5l3.2 3.2M2.5 11.5v2h11v-2",
  warning: "M8 2.5l6.2 11H1.8zM8 6.8v3M8 11.7v.1",
};

/** @typedef {keyof typeof PATHS} IconName */

/** @param {IconName} name */
export function icon(name) {
  const attributes = { class: "icon", viewBox: "0 0 16 16", "aria-hidden": "true" };
  return h("svg", attributes, h("path", { d: PATHS[name] }));
}
