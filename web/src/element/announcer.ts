import { html } from "lit";
import { repeat } from "lit/directives/repeat.js";
import type { ServerEvent } from "../client/index.js";
import type { Host } from "./session.js";

/** Tells a screen reader of each new status and each finished answer, and never of a delta. */
export class Announcer {
  #host: Host;
  #labels = new Map<string, string>();
  #said: { text: string }[] = [];

  constructor(host: Host) {
    this.#host = host;
  }

  hear(event: ServerEvent): void {
    const words = this.#host.phrases;
    if (event.type === "activity" && event.state !== "done") {
      const text =
        event.state === "running" ? event.label : `${words[event.state]}: ${event.label}`;
      if (this.#labels.get(event.id) !== text) this.#say(text);
      this.#labels.set(event.id, text);
    } else if (event.type === "done") {
      this.#labels.clear();
      // It is read from the page once that is drawn, so that Markdown's marks are not spoken.
      setTimeout(() => {
        const ended = [...(this.#host.shadowRoot?.querySelectorAll(".turn:has(> .end)") ?? [])].at(
          -1,
        );
        const parts = [...(ended?.querySelectorAll<HTMLElement>(":scope > .prose") ?? [])];
        const answer = parts
          .flatMap((part) => [...part.children])
          .map((block) => block.textContent)
          .join(" ");
        const ending = event.reason === "stopped" ? words.stopped : event.message;
        this.#say([words.reply, answer.slice(0, 2000), ending].filter(Boolean).join(" "));
      }, 100);
    }
  }

  view() {
    return html`<div class="unseen announcer" aria-live="polite">${repeat(
      this.#said,
      (said) => said,
      ({ text }) => html`<p>${text}</p>`,
    )}</div>`;
  }

  #say(text: string): void {
    const said = { text };
    this.#said.push(said);
    this.#host.requestUpdate();
    // Left in place, it would be met a second time when reading through the page.
    setTimeout(() => {
      this.#said.shift();
      this.#host.requestUpdate();
    }, 3000);
  }
}
