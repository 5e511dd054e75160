import { BackstreamChat } from "./chat.js";

export type { Cards } from "./cards.js";
export type { Words } from "./words.js";
export { BackstreamChat };

// Two agents on one page each bring a copy of this script.
if (!customElements.get("backstream-chat"))
  customElements.define("backstream-chat", BackstreamChat);

declare global {
  interface HTMLElementTagNameMap {
    "backstream-chat": BackstreamChat;
  }
}
