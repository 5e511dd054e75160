import type { Backstream, Conversation } from "../client/index.js";
import type { Cards } from "./cards.js";
import type { Words } from "./words.js";

/** What the views need of the element. */
export interface Host extends HTMLElement {
  readonly phrases: Words;
  cards: Cards;
  nofiles: boolean;
  context?: () => object;
  requestUpdate(): void;
}

/** One open conversation, as its views share it. */
export interface Session {
  host: Host;
  client: Backstream;
  conversation: Conversation;
  /** Whether the action succeeded. If not, the reason is shown above the message box. */
  attempt(action: Promise<unknown>): Promise<boolean>;
  /** Moves the focus to the message box, when the button that had it is about to go. */
  focus(): void;
}

/** Values that outlive a refresh, in this tab only. Storage can be full or forbidden. */
export class Memory {
  constructor(readonly prefix: string) {}

  get<T>(key: string): T | undefined {
    try {
      return JSON.parse(sessionStorage.getItem(this.prefix + key) ?? "null") ?? undefined;
    } catch {
      return undefined;
    }
  }

  set(key: string, value: unknown): void {
    try {
      sessionStorage.removeItem(this.prefix + key);
      if (value) sessionStorage.setItem(this.prefix + key, JSON.stringify(value));
    } catch {
      // The value is still on the page.
    }
  }
}
