/** The frames of docs/protocol.md. */

export interface Attachment {
  id: string;
  name: string;
  media_type: string;
  size: number;
}

export interface Ask {
  id: string;
  schema?: Record<string, unknown>;
  tool?: string;
  input?: Record<string, unknown>;
  runner?: string;
}

interface Message {
  id: string;
  text: string;
  attachments?: Attachment[];
  origin?: "server";
}

export interface User extends Message {
  type: "user";
  steered?: boolean;
}

export interface Queued extends Message {
  type: "queued";
}

export interface Text {
  type: "text";
  text: string;
}

export interface Thinking {
  type: "thinking";
  text: string;
}

export interface Activity {
  type: "activity";
  id: string;
  state: "running" | "waiting" | "done" | "failed" | "denied" | "stopped" | "unknown";
  label: string;
  progress?: string;
  ask?: Ask;
  approved?: string;
  answer?: string;
}

export interface Card {
  type: "card";
  id: string;
  name: string;
  data: unknown;
}

export interface Source {
  type: "source";
  title: string;
  url?: string;
}

export interface Done {
  type: "done";
  reason: "complete" | "stopped" | "length" | "refused" | "limit" | "error";
  message?: string;
}

export type Item = User | Text | Thinking | Activity | Card | Source | Done;

export type ServerEvent =
  | Item
  | Queued
  | {
      type: "hello";
      conversation: string;
      resumed: boolean;
      heartbeat_s?: number;
      max_frame_bytes?: number;
    }
  | { type: "withdrawn"; id: string }
  | { type: "checkpoint"; cursor: string }
  | { type: "truncate" | "retrying"; turn: string }
  | { type: "error"; code: string; message: string; id?: string }
  | { type: "synced" | "rewind" | "ping" };

export type Command =
  | {
      type: "send";
      id: string;
      text: string;
      context?: object;
      attachments?: string[];
      steer?: boolean;
    }
  | { type: "edit"; id: string; turn: string; text: string }
  | { type: "regenerate"; id: string; turn: string }
  | { type: "withdraw"; id: string }
  | { type: "stop" | "retry"; turn: string }
  | { type: "decide"; id: string; approved: boolean }
  | { type: "answer"; id: string; value?: unknown; error?: string };

export interface Summary {
  id: string;
  title: string;
  /** Unix time, in seconds. */
  updated: number;
}

/** A refusal. `code` is the server's, or `network` or `closed`. */
export class BackstreamError extends Error {
  constructor(
    readonly code: string,
    message: string,
  ) {
    super(message);
  }
}

/** A random id. `crypto.randomUUID` is missing on pages served over plain HTTP. */
export function newId(): string {
  const bytes = crypto.getRandomValues(new Uint8Array(12));
  return Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");
}
