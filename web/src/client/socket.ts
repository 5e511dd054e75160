import type { ServerEvent } from "./protocol.js";

export interface SocketOwner {
  address(): URL;
  /** `refused` is true when the server turned down the last token. */
  token(refused: boolean): Promise<string | undefined>;
  received(event: ServerEvent): void;
  dropped(status: "reconnecting" | "unauthorized" | "closed"): void;
}

const CONNECT_MS = 15_000;

/** A WebSocket that comes back: after a close, after silence, and at once when a tab wakes. */
export class Socket {
  #owner: SocketOwner;
  #socket: WebSocket | undefined;
  #attempt: AbortController | undefined;
  #wakeListeners = new AbortController();
  #timer: ReturnType<typeof setTimeout> | undefined;
  #silenceMs = CONNECT_MS;
  #deadline = 0;
  #failures = 0;
  #refused = false;

  constructor(owner: SocketOwner) {
    this.#owner = owner;
    // Timers stand still while a device sleeps, so the deadline is checked by the clock.
    const wake = () => {
      if (!this.#attempt || Date.now() > this.#deadline) this.#connect();
    };
    for (const type of ["online", "visibilitychange", "pageshow"]) {
      globalThis.addEventListener?.(type, wake, { signal: this.#wakeListeners.signal });
    }
    this.#connect();
  }

  send(frame: string): void {
    this.#socket?.send(frame);
  }

  close(): void {
    this.#wakeListeners.abort();
    this.#hangUp();
  }

  async #connect(): Promise<void> {
    if (this.#attempt) this.#drop();
    this.#hangUp();
    this.#attempt = new AbortController();
    const { signal } = this.#attempt;
    this.#silenceMs = CONNECT_MS;
    this.#expect();
    try {
      const token = await this.#owner.token(this.#refused);
      if (signal.aborted) return;
      const protocols = token ? ["backstream", `bearer.${base64url(token)}`] : [];
      const socket = new WebSocket(this.#owner.address(), protocols);
      this.#socket = socket;
      socket.addEventListener("message", ({ data }) => this.#hear(JSON.parse(data)), { signal });
      socket.addEventListener("close", ({ code }) => this.#drop(code), { signal });
    } catch (error) {
      console.error(error);
      if (!signal.aborted) this.#drop();
    }
  }

  #hear(event: ServerEvent): void {
    if (event.type === "hello") this.#silenceMs = (event.heartbeat_s ?? 15) * 2000 + 2000;
    if (event.type === "synced") {
      this.#failures = 0;
      this.#refused = false;
    }
    this.#expect();
    this.#owner.received(event);
  }

  #expect(): void {
    clearTimeout(this.#timer);
    this.#deadline = Date.now() + this.#silenceMs;
    this.#timer = setTimeout(() => this.#drop(), this.#silenceMs);
  }

  #drop(code?: number): void {
    const refusedAgain = this.#refused && code === 4401;
    this.#refused = code === 4401;
    this.#hangUp();
    // The jitter keeps a restarted server from meeting all of its clients at once.
    const wait = Math.min(250 * 2 ** this.#failures++, 10_000) * (0.5 + Math.random());
    this.#timer = setTimeout(() => this.#connect(), wait);
    this.#owner.dropped(code === 4400 ? "closed" : refusedAgain ? "unauthorized" : "reconnecting");
  }

  #hangUp(): void {
    clearTimeout(this.#timer);
    this.#attempt?.abort();
    this.#socket?.close();
    this.#attempt = this.#socket = undefined;
  }
}

function base64url(text: string): string {
  const base64 = btoa(String.fromCharCode(...new TextEncoder().encode(text)));
  return base64.replaceAll("+", "-").replaceAll("/", "_").replaceAll("=", "");
}
