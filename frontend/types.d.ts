/**
 * The REST API's documents. Times are epoch microseconds. Most are generated from
 * server/api/schemas: run `.venv/bin/python -m tests.frontend.api_types` before tsc, as `make lint` does.
 */

import type * as Api from "../build/api.js";

export type * from "../build/api.js";
export type Status = Api.Health["status"];
export type RankState = Api.RankDetail["state"];
export type HeldKind = Api.Holding["kind"];
export type Part = keyof Api.Shares;

/** A finding's evidence, which the schemas leave open. */
export interface Evidence {
  stuck_s?: number | null;
  timeout_in_s?: number | null;
  cut_short?: string;
  ranks?: Culprit[];
  calls?: Call[];
  chain?: Wait[];
  stacks?: SharedStack[];
  splits?: Split[];
  leaks?: Leak[];
  lateness?: Lateness[];
  late_at?: string | null;
  hosts?: string[];
  lines?: LogLine[];
  settings?: Record<string, string>;
  addresses?: Record<string, string>;
  links?: { sender: number; receiver: number; sender_host: string; receiver_host: string }[];
  ras?: string[];
  kill?: { at_us: number; after_s: number; ranks: number[]; stacks: number; dumps: number };
  hardware?: HardwareEntry[];
}

export type HardwareEntry = {
  host: string | null;
  device: string;
  source: string;
  code: number | string;
  text: string;
  blame?: string;
  ranks?: number[];
  summary?: string;
};
export type LogLine = { file: string; line: number; text: string };
export type SharedStack = { ranks: number[]; site: string | null; frames: string[] };
export type Split = {
  sender: number;
  receiver: number;
  surplus: number;
  sent: number | null;
  expected: number | null;
};
export type Leak = {
  ranks: number[];
  what: string;
  site: string;
  count: number;
  per_minute: number | null;
};
export type Lateness = {
  rank: number;
  group: string;
  late_ms: number;
  share: number;
  gc_share: number;
};
export interface Culprit {
  rank: number;
  host: string | null;
  pid: number | null;
  state: string | null;
  site: string | null;
  stack: string[] | null;
  stack_source: string | null;
  thread?: string | null;
  threads?: Api.ThreadStack[];
  omitted_threads?: number;
  error: Api.Error | null;
}

export interface Call {
  ranks: number[];
  op: string | null;
  group: string | null;
  seq: number | null;
  dtype: string | null;
  count: number | null;
  shape: number[] | null;
  reduction: string | null;
  peer: number | null;
  site: string | null;
  thread?: string | null;
}

export interface Wait extends Pick<Call, "ranks" | "op" | "group" | "seq" | "site"> {
  waits_for: number[];
}

/** The part of plotly.js that the dashboard uses. */
export interface Plotly {
  react(element: HTMLElement, data: object[], layout: object, config: object): Promise<Plot>;
  purge(element: HTMLElement): void;
}

export interface Plot extends HTMLElement {
  on?(name: string, listener: (detail: unknown) => void): void;
}

declare global {
  var Plotly: Plotly;
}
