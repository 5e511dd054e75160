/** Small pieces that the views share. */

import { html, nothing, svg } from "lit";
import { ref } from "lit/directives/ref.js";
import type { Words } from "./words.js";

const ICONS = {
  alert: "M12 8v5m0 3.5v.01M12 3a9 9 0 1 0 0 18 9 9 0 0 0 0-18",
  chat: "M7 4h10a4 4 0 0 1 4 4v5a4 4 0 0 1-4 4h-5l-5 4v-4a4 4 0 0 1-4-4V8a4 4 0 0 1 4-4",
  check: "m5 12.5 4.5 4.5L19 7.5",
  chevron: "m6 9 6 6 6-6",
  clock: "M12 7.5V12l3 2M12 3a9 9 0 1 0 0 18 9 9 0 0 0 0-18",
  close: "m6 6 12 12M18 6 6 18",
  copy: "M11 9h7a2 2 0 0 1 2 2v7a2 2 0 0 1-2 2h-7a2 2 0 0 1-2-2v-7a2 2 0 0 1 2-2M5 15a2 2 0 0 1-1-2V6a2 2 0 0 1 2-2h7a2 2 0 0 1 2 1",
  denied: "m5.6 5.6 12.8 12.8M12 3a9 9 0 1 0 0 18 9 9 0 0 0 0-18",
  down: "M12 5v14m-6-6 6 6 6-6",
  edit: "m4 20 1-4.5L16 4.5a2.4 2.4 0 0 1 3.5 3.5L8.5 19zM14 6.5l3.5 3.5",
  file: "M14 3H7a2 2 0 0 0-2 2v14a2 2 0 0 0 2 2h10a2 2 0 0 0 2-2V8zv5h5M9 13h6m-6 4h4",
  panel: "M6 4h12a3 3 0 0 1 3 3v10a3 3 0 0 1-3 3H6a3 3 0 0 1-3-3V7a3 3 0 0 1 3-3m3.5 0v16",
  plus: "M12 5v14m-7-7h14",
  clip: "m20 11.5-7.8 7.8a5 5 0 0 1-7.1-7.1l8-8a3.4 3.4 0 0 1 4.8 4.8l-8 8a1.7 1.7 0 0 1-2.4-2.4L15 7.2",
  redo: "M20 4v5h-5m4.5 0A8 8 0 1 0 20 13",
  spinner: "M12 4a8 8 0 1 1-8 8",
  stop: "M8 6h8a2 2 0 0 1 2 2v8a2 2 0 0 1-2 2H8a2 2 0 0 1-2-2V8a2 2 0 0 1 2-2",
  trash: "M4 7h16M9 7V4h6v3M6 7l1 13h10l1-13m-8 4v5m4-5v5",
  up: "M12 19V5m-6 6 6-6 6 6",
};

export type Icon = keyof typeof ICONS;

export function icon(name: Icon) {
  return html`<svg class="icon i-${name}" viewBox="0 0 24 24" aria-hidden="true">${svg`<path d=${ICONS[name]}/>`}</svg>`;
}

export function iconButton(
  name: Icon,
  label: string,
  click: (event: MouseEvent) => void,
  kind = "",
) {
  return html`<button type="button" class="tool ${kind}" aria-label=${label} title=${label} @click=${click}>${icon(name)}</button>`;
}

export function textButton(label: string, click: () => void, kind = "") {
  // The second click of a double click may land on a button that has just moved under it.
  const once = ({ detail }: MouseEvent) => detail < 2 && click();
  return html`<button type="button" class="button ${kind}" dir="auto" @click=${once}>${label}</button>`;
}

export function copyButton(words: Words, label: string, text: () => string) {
  // The clipboard is closed to pages served over plain HTTP.
  if (!navigator.clipboard) return nothing;
  const copy = async (event: Event) => {
    const button = event.currentTarget as HTMLElement;
    const mark = (copied: boolean) => {
      button.classList.toggle("copied", copied);
      button.ariaLabel = copied ? words.copied : label;
    };
    await navigator.clipboard.writeText(text());
    mark(true);
    setTimeout(mark, 1500, false);
  };
  return html`<button type="button" class="tool" aria-label=${label} title=${label} @click=${copy}>${icon("copy")}${icon("check")}</button>`;
}

/** A link in a new tab, or just its content if the address could run a script. */
export function link(address: string | undefined, content: unknown, title?: string | null) {
  const url = address && URL.canParse(address, location.href) && new URL(address, location.href);
  if (!url || !/^(https?|mailto|tel):$/.test(url.protocol)) return content;
  return html`<a href=${url.href} title=${title || nothing} target="_blank" rel="noopener noreferrer">${content}</a>`;
}

export function problem(message: string | undefined) {
  return message ? html`<p class="problem" role="alert" dir="auto">${message}</p>` : nothing;
}

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}

/** On a touch screen, focus raises a keyboard over the conversation, and Enter is a new line. */
export function isTouch(): boolean {
  return matchMedia("(pointer: coarse)").matches;
}

/** Whether an input method owns this key. Safari marks the confirming Enter only as 229. */
export function isComposing(event: KeyboardEvent): boolean {
  return event.isComposing || event.keyCode === 229;
}

export function isSubmit(event: KeyboardEvent): boolean {
  return event.key === "Enter" && !event.shiftKey && !isComposing(event) && !isTouch();
}

/** Makes a text area as tall as its text. */
export function fit(area: HTMLTextAreaElement): void {
  if (CSS.supports("field-sizing", "content")) return;
  area.style.height = "0";
  area.style.height = `${area.scrollHeight}px`;
}

function focusLater(element?: Element): void {
  queueMicrotask(() => {
    if (element instanceof HTMLElement) element.focus();
    if (element instanceof HTMLTextAreaElement) fit(element);
    if (element instanceof HTMLInputElement) element.select();
  });
}

/** Focuses an element when it appears. */
export const autofocus = () => ref(focusLater);

/** `order_id` and `orderId` become "Order id". */
export function humanize(key: string): string {
  const spaced = key
    .replace(/[_-]+/g, " ")
    .replace(/(?<=[a-z])[A-Z](?=[a-z])/g, (c) => ` ${c.toLowerCase()}`);
  return spaced.charAt(0).toUpperCase() + spaced.slice(1);
}

/** In runs of `size`. There is always at least one. */
export function batches<T>(all: T[], size: number): T[][] {
  const length = Math.ceil(all.length / size) || 1;
  return Array.from({ length }, (_, index) => all.slice(index * size, (index + 1) * size));
}
