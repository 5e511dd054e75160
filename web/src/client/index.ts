/** The Backstream client. It has no dependencies. */

import { Conversation, type OpenOptions } from "./conversation.js";
import { type Attachment, BackstreamError, newId, type Summary } from "./protocol.js";

export * from "./conversation.js";
export * from "./protocol.js";
export { Transcript } from "./transcript.js";

/** A function is asked once, and again, with `refused` true, after the server turns it down. */
export type Token = string | ((refused: boolean) => string | Promise<string>);

export interface Options {
  /** Where the app is mounted. It may be relative to the page. */
  url: string | URL;
  /** Leave it out to use cookies. */
  token?: Token;
}

/** One person's view of a server. */
export class Backstream {
  #options: Options;
  #token: Promise<string | undefined> | undefined;

  constructor(options: Options) {
    this.#options = options;
  }

  /** Connects to a conversation: a new one, unless `id` is given. */
  open(id = newId(), options: OpenOptions = {}): Conversation {
    return new Conversation(id, this.#base(), (refused) => this.#credentials(refused), options);
  }

  /** Newest first. For the next page, pass the last one's `updated` as `before`. */
  async list(page: { before?: number; limit?: number } = {}): Promise<Summary[]> {
    return (await (await this.#fetch("GET", [], page)).json()).conversations;
  }

  async rename(id: string, title: string): Promise<void> {
    const body = new Blob([JSON.stringify({ title })], { type: "application/json" });
    await this.#fetch("PATCH", [id], {}, body);
  }

  async delete(id: string): Promise<void> {
    await this.#fetch("DELETE", [id]);
  }

  async upload(id: string, file: File): Promise<Attachment> {
    return (await this.#fetch("POST", [id, "files"], { name: file.name }, file)).json();
  }

  async download(id: string, file: string): Promise<Blob> {
    return (await this.#fetch("GET", [id, "files", file])).blob();
  }

  #base(): URL {
    const url = new URL(this.#options.url, globalThis.location?.href);
    if (!url.pathname.endsWith("/")) url.pathname += "/";
    return url;
  }

  async #credentials(refused: boolean): Promise<string | undefined> {
    const { token } = this.#options;
    if (typeof token !== "function") return token;
    // Callers share one answer: asking twice could make two guests of one person.
    if (refused || !this.#token) this.#token = Promise.resolve(token(refused));
    try {
      return await this.#token;
    } catch (error) {
      this.#token = undefined;
      throw error;
    }
  }

  async #fetch(method: string, path: string[], query: object = {}, body?: Blob): Promise<Response> {
    const url = new URL(["conversations", ...path].map(encodeURIComponent).join("/"), this.#base());
    for (const [key, value] of Object.entries(query)) {
      if (value !== undefined) url.searchParams.set(key, value);
    }
    const attempt = async (refused: boolean) => {
      const token = await this.#credentials(refused);
      const access: RequestInit = token
        ? { headers: { Authorization: `Bearer ${token}` } }
        : { credentials: "include" };
      return fetch(url, { method, body, ...access }).catch(() => {
        throw new BackstreamError("network", "The server could not be reached.");
      });
    };
    let response = await attempt(false);
    if (response.status === 401 && this.#token) response = await attempt(true);
    if (response.ok) return response;
    // A proxy's refusal is not JSON.
    const { code, message } = await response.json().catch(() => ({}));
    throw new BackstreamError(
      code ?? (response.status === 413 ? "too_large" : "unavailable"),
      message ?? `The server answered ${response.status} ${response.statusText}`.trim(),
    );
  }
}
