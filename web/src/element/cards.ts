import { html, nothing } from "lit";
import { AsyncDirective, directive } from "lit/async-directive.js";
import { type Card, newId } from "../client/index.js";
import { humanize, link } from "./parts.js";
import type { Words } from "./words.js";

// biome-ignore lint/suspicious/noExplicitAny: each renderer names the data that its tool shows.
export type Cards = Record<string, (data: any) => Node | string>;

type Fields = Record<string, unknown>;

/** Puts an application's card in the host's own DOM, where the page's CSS reaches it. */
class Slotted extends AsyncDirective {
  #holder = Object.assign(document.createElement("div"), { slot: newId() });
  #host: Element | undefined;

  render(host: Element, content: Node | string) {
    this.#host = host;
    this.#holder.replaceChildren(content);
    if (this.isConnected) this.reconnected();
    return html`<slot name=${this.#holder.slot}></slot>`;
  }

  override disconnected(): void {
    this.#holder.remove();
  }

  override reconnected(): void {
    this.#host?.append(this.#holder);
  }
}

const slotted = directive(Slotted);

export function card({ name, data }: Card, cards: Cards, host: Element, words: Words) {
  try {
    const content = Object.hasOwn(cards, name) ? cards[name]?.(data) : undefined;
    if (content !== undefined) return slotted(host, content);
  } catch (error) {
    reportError(error); // The person still gets the data, below.
  }
  return html`<div class="card"><div class="name" dir="auto">${humanize(name)}</div>${value(data, words)}</div>`;
}

function isFields(data: unknown): data is Fields {
  return typeof data === "object" && data !== null && !Array.isArray(data);
}

function value(data: unknown, words: Words): unknown {
  if (isFields(data)) {
    return html`<dl>${Object.entries(data).map(
      ([key, field]) =>
        html`<div><dt dir="auto">${humanize(key)}</dt><dd>${value(field, words)}</dd></div>`,
    )}</dl>`;
  }
  if (Array.isArray(data)) {
    const columns = Object.keys(isFields(data[0]) ? data[0] : {});
    const alike = (row: unknown) => isFields(row) && `${Object.keys(row)}` === `${columns}`;
    if (!columns.length || !data.every(alike)) {
      return html`<ul>${data.map((entry) => html`<li>${value(entry, words)}</li>`)}</ul>`;
    }
    return html`<div class="table" tabindex="0" role="group" aria-label=${words.table}><table><thead><tr>${columns.map(
      (key) => html`<th>${humanize(key)}</th>`,
    )}</tr></thead><tbody>${data.map(
      (row: Fields) =>
        html`<tr>${columns.map((key) => html`<td>${value(row[key], words)}</td>`)}</tr>`,
    )}</tbody></table></div>`;
  }
  if (data === undefined) return nothing;
  const text = typeof data === "boolean" ? words[data ? "yes" : "no"] : String(data ?? "—");
  return html`<bdi>${/^https?:\/\/\S+$/.test(text) ? link(text, text) : text}</bdi>`;
}
