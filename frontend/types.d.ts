/** The REST API's documents, as far as the dashboard reads them. Times are epoch microseconds. */

export type Status =
  "starting" | "healthy" | "degraded" | "hung" | "failed" | "finished" | "unknown";

export interface Job {
  job: string;
  status: Status;
  world_size: number;
  attempt: number;
  started_us: number;
  updated_us: number;
  summary: string | null;
}

export interface Health extends Omit<Job, "summary"> {
  attempts: number;
  note: string;
  dropped_events: number;
  dropped_by_reason: Record<string, number>;
  findings: Finding[];
}

export interface Finding {
  id: number;
  kind: string;
  open: boolean;
  culprits: number[];
  waiting: number[];
  group: string | null;
  seq: number | null;
  op: string | null;
  summary: string;
  advice: string;
  evidence: Evidence;
  opened_us: number;
  closed_us: number | null;
}

export interface Evidence {
  stuck_s?: number | null;
  timeout_in_s?: number | null;
  ranks?: Culprit[];
  calls?: Call[];
  chain?: Wait[];
  stacks?: { ranks: number[]; site: string | null; frames: string[] }[];
  leaks?: { ranks: number[]; what: string; site: string; count: number; per_minute: number }[];
  lateness?: { rank: number; group: string; late_ms: number; share: number; gc_share: number }[];
  settings?: Record<string, string>;
}

export interface Culprit {
  rank: number;
  host: string | null;
  pid: number | null;
  state: string | null;
  site: string | null;
  step: number | null;
  stack: string[] | null;
  stack_source: string | null;
  error: { type: string; message: string; site: string; traceback: string } | null;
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
}

export interface Wait extends Pick<Call, "ranks" | "op" | "group" | "seq" | "site"> {
  waits_for: number[];
}

export interface Connection {
  rank: number;
  host: string;
  group: string | null;
  members: string | null;
  phase: string;
  state: "started" | "completed" | "failed" | "unknown";
  started_us: number;
  duration_ms: number;
  error: string | null;
}

export interface Span {
  rank: number;
  group: string | null;
  seq: number | null;
  op: string;
  dtype: string | null;
  count: number | null;
  bytes: number | null;
  state: string;
  site: string | null;
  step: number | null;
  start_us: number;
  end_us: number;
  open: boolean;
}

export interface Heatmap {
  ranks_per_row: number;
  bin_us: number;
  share: number[][];
}

export interface Timeline {
  start_us: number;
  end_us: number;
  first_us: number;
  now_us: number;
  world_size: number;
  truncated: boolean;
  spans: Span[];
  heatmap: Heatmap | null;
}

/** The part of plotly.js that the dashboard uses. */
export interface Plotly {
  react(element: HTMLElement, data: object[], layout: object, config: object): Promise<Plot>;
  purge(element: HTMLElement): void;
}

export interface Plot extends HTMLElement {
  on(name: string, listener: (change: Record<string, number | undefined>) => void): void;
  removeAllListeners(name: string): void;
}

declare global {
  var Plotly: Plotly;
}
