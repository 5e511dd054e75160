import { html, nothing } from "lit";
import { guard } from "lit/directives/guard.js";
import { repeat } from "lit/directives/repeat.js";
import type { Done, Item, Outgoing, ServerEvent, User } from "../client/index.js";
import { activity, thinking } from "./activity.js";
import { card } from "./cards.js";
import type { Files } from "./files.js";
import { markdown } from "./markdown.js";
import {
  autofocus,
  copyButton,
  fit,
  icon,
  iconButton,
  isComposing,
  isSubmit,
  textButton,
} from "./parts.js";
import type { Session } from "./session.js";
import { type Part, partsOf, turnsBefore, turnsOf, uncited } from "./turns.js";

const TURNS_PER_PAGE = 12;

interface Editing {
  id: string;
  text: string;
  saving?: boolean;
}

/** The conversation. Only its latest turns are drawn, until the person scrolls back. */
export class Thread {
  /** When each activity began to run, for those that this page saw begin. */
  #started = new Map<string, number>();
  #session: Session;
  #files: Files;
  #start: number | undefined;
  #editing: Editing | undefined;

  constructor(session: Session, files: Files) {
    this.#session = session;
    this.#files = files;
  }

  /** Hears a live event, before the conversation's state shows it. */
  hear(event: ServerEvent): void {
    if (event.type === "done") this.#started.clear();
    if (event.type !== "activity") return;
    // One that was running when the page loaded began at a time we don't know.
    const running = (item: Item) =>
      item.type === "activity" && item.id === event.id && item.state === "running";
    if (!running(event)) this.#started.delete(event.id);
    else if (!this.#session.conversation.state.items.some(running)) {
      this.#started.set(event.id, performance.now());
    }
  }

  showEarlier(): void {
    if (!this.#start) return;
    this.#start = turnsBefore(this.#session.conversation.state.items, this.#start, TURNS_PER_PAGE);
    this.#session.host.requestUpdate();
  }

  view() {
    const { host, conversation } = this.#session;
    const { items, turn, sending } = conversation.state;
    const words = host.phrases;
    if (items.length && (this.#start ?? Infinity) >= items.length) {
      this.#start = turnsBefore(items, items.length, TURNS_PER_PAGE);
    }
    if (!items.length) this.#start = undefined;
    const turns = turnsOf(items, this.#start ?? 0);
    const drawn = (own: Item[], index: number) => {
      const last = index === turns.length - 1;
      const editing = idOf(own) === this.#editing?.id && this.#editing;
      return guard([last, editing, editing && turn, words, host.cards, ...own], () =>
        this.#turn(own, last),
      );
    };
    return html`
      ${this.#start ? textButton(words.showEarlier, () => this.showEarlier(), "quiet earlier") : nothing}
      ${repeat(turns, idOf, drawn)}
      ${turn ? nothing : sending.map((message) => html`<div class="turn unsent">${this.#bubble(message, html`<small>${words.sending}</small>`)}</div>`)}`;
  }

  #turn(items: Item[], last: boolean) {
    const parts = partsOf(items);
    const end = parts.at(-1);
    const open = last && end?.type !== "done";
    const active = parts.some(
      (part) => part.type === "activity" && /running|waiting/.test(part.state),
    );
    return html`<div class="turn ${last ? "last" : ""}">
      ${parts.map((part) => this.#part(part, parts, open && part === end, last))}
      ${open && !active && end?.type !== "thinking" ? html`<div class="pulse"><span class="unseen">${this.#session.host.phrases.working}</span></div>` : nothing}
    </div>`;
  }

  #part(part: Part, turn: Part[], open: boolean, last: boolean): unknown {
    const { host } = this.#session;
    const words = host.phrases;
    switch (part.type) {
      case "user":
        return this.#user(part);
      case "prose":
        return guard([part.text, open, words], () =>
          markdown(part.text, open, { words, sources: part.sources }),
        );
      case "thinking":
        return guard([part, open, words], () => thinking(part.text, open, words));
      case "activity":
        return guard([part, words], () =>
          activity(part, this.#session, this.#started.get(part.id)),
        );
      case "card":
        return html`<div class="shown">${guard([part, host.cards, words], () => card(part, host.cards, host, words))}</div>`;
      case "done":
        return this.#done(part, turn, last);
    }
  }

  #user(message: User) {
    const words = this.#session.host.phrases;
    if (message.origin === "server") {
      return html`<div class="divider">${message.text ? html`<span dir="auto">${message.text}</span>` : nothing}</div>`;
    }
    if (message.steered) return this.#bubble(message, html`<small>${words.steered}</small>`);
    if (message.id === this.#editing?.id) return this.#editor(this.#editing);
    const edit = () => this.#edit({ id: message.id, text: message.text });
    return this.#bubble(
      message,
      html`<div class="actions">${message.text ? copyButton(words, words.copy, () => message.text) : nothing}${iconButton("edit", words.edit, edit)}</div>`,
    );
  }

  #bubble({ text, attachments = [] }: Outgoing, footer: unknown) {
    const words = this.#session.host.phrases;
    const long = text.length > 2000 || text.split("\n").length > 20;
    return html`<div class="user">
      <h2 class="unseen">${words.you}</h2>
      ${attachments.length ? html`<div class="files">${attachments.map((file) => this.#files.view(file))}</div>` : nothing}
      ${text.trim() ? html`<div class="bubble" part="message" tabindex=${long ? 0 : nothing}>${text.trim()}</div>` : nothing}
      <div class="under">${footer}</div>
      <h2 class="unseen">${words.reply}</h2>
    </div>`;
  }

  #edit(editing: Editing | undefined): void {
    this.#editing = editing;
    if (!editing) this.#session.focus();
    this.#session.host.requestUpdate();
  }

  #editor(editing: Editing) {
    const { conversation, host, attempt } = this.#session;
    const words = host.phrases;
    const blocked = editing.saving || !!conversation.state.turn;
    const save = async (event: Event) => {
      event.preventDefault();
      if (blocked) return;
      this.#edit({ ...editing, saving: true });
      const saved = await attempt(conversation.edit(editing.id, editing.text));
      this.#edit(saved ? undefined : { ...editing, saving: false });
    };
    const input = (event: Event) => {
      const area = event.target as HTMLTextAreaElement;
      editing.text = area.value;
      fit(area);
    };
    const key = (event: KeyboardEvent) => {
      if (isSubmit(event)) save(event);
      if (event.key === "Escape" && !isComposing(event)) {
        event.stopPropagation();
        this.#edit(undefined);
      }
    };
    return html`<form class="box editor" @submit=${save}>
      <textarea ${autofocus()} dir="auto" aria-label=${words.edit} .value=${editing.text} ?readonly=${editing.saving} @input=${input} @keydown=${key}></textarea>
      <small>${words.editHint}</small>
      <div class="buttons">${textButton(words.cancel, () => this.#edit(undefined))}<button class="button primary" ?disabled=${blocked}>${words.save}</button></div>
    </form>`;
  }

  #done({ reason, message }: Done, turn: Part[], last: boolean) {
    const { conversation, host, attempt, focus } = this.#session;
    const words = host.phrases;
    const { id, origin } = turn[0] as User;
    const again = (command: "retry" | "regenerate") => (event?: MouseEvent) => {
      if ((event?.detail ?? 0) < 2) attempt(conversation[command](id));
      focus();
    };
    const said = turn.flatMap((part) => (part.type === "prose" ? uncited(part.text).trim() : []));
    return html`
      ${
        message
          ? html`<div class="banner ${reason === "error" ? "bad" : ""}">${icon("alert")}<p dir="auto">${message}</p>${reason === "error" && last ? textButton(words.retry, again("retry")) : nothing}</div>`
          : nothing
      }
      <div class="end">
        ${reason === "stopped" ? html`<small>${words.stopped}</small>` : nothing}
        <div class="actions">
          ${said.length ? copyButton(words, words.copy, () => said.join("\n\n")) : nothing}
          ${last && !origin && reason !== "error" ? iconButton("redo", words.regenerate, again("regenerate")) : nothing}
        </div>
      </div>`;
  }
}

function idOf([first]: Item[]): string | undefined {
  return first?.type === "user" ? first.id : undefined;
}
