import { html, nothing } from "lit";
import { AsyncDirective, directive } from "lit/async-directive.js";
import { keyed } from "lit/directives/keyed.js";
import { createRef, ref } from "lit/directives/ref.js";
import type { Activity } from "../client/index.js";
import { Form } from "./form.js";
import { markdown } from "./markdown.js";
import { type Icon, icon, messageOf, textButton } from "./parts.js";
import type { Session } from "./session.js";
import type { Words } from "./words.js";

const ICONS: Record<Activity["state"], Icon> = {
  running: "spinner",
  waiting: "spinner",
  done: "check",
  failed: "alert",
  denied: "denied",
  stopped: "stop",
  unknown: "alert",
};

/** Whether the person must act. A browser tool waits too, but on the page. */
export function isQuestion({ state, ask }: Activity): boolean {
  return state === "waiting" && !ask?.tool;
}

/** `since` is when it began to run, if this page saw that. */
export function activity(item: Activity, session: Session, since: number | undefined) {
  // Keyed, so that a click or an answer meant for one question never lands on the next.
  if (isQuestion(item))
    return keyed(`${item.id} ${item.ask?.id} ${item.label}`, question(item, session));
  const words = session.host.phrases;
  const { state, label, progress, approved, answer } = item;
  const active = state === "running" || state === "waiting";
  const note = (text: unknown) => html`<div class="note" dir="auto">${text}</div>`;
  return html`<div class="activity ${state}">
    ${icon(ICONS[state] ?? "alert")}
    <div class="line">
      <span class="label" dir="auto">${label}</span>
      <span class=${active || state === "done" ? "unseen" : "state"}>${words[state]}</span>
      ${active && since ? html`<span class="elapsed" aria-hidden="true">${elapsed(since)}</span>` : nothing}
    </div>
    ${approved ? note(html`<b>${words.approved}</b> ${approved}`) : nothing}
    ${answer ? note(html`<b>${words.you}</b> ${answer}`) : nothing}
    ${progress && active ? note(progress) : nothing}
  </div>`;
}

/** A status line that shows the latest line of `text`, and opens to show it all. */
export function thinking(text: string, open: boolean, words: Words) {
  const latest = text.trimEnd().split("\n").at(-1)?.slice(0, 200).replace(/[*#`]/g, "");
  return html`<details class="thinking">
    <summary class="activity ${open ? "running" : "done"}">
      ${icon(open ? "spinner" : "check")}
      <span class="line">${words.thinking}${icon("chevron")}<span class="note" dir="auto">${latest}</span></span>
    </summary>
    ${markdown(text, open, { words, sources: [] })}
  </details>`;
}

function question({ id, label, ask, progress }: Activity, { conversation, host, focus }: Session) {
  const words = host.phrases;
  const element = createRef<HTMLFormElement>();
  const reply = async (command: () => Promise<void>) => {
    const fields = element.value?.querySelector("fieldset");
    const problem = element.value?.querySelector(".problem");
    if (!fields || !problem) return;
    try {
      const sent = command();
      problem.replaceChildren();
      focus();
      fields.disabled = true;
      await sent;
    } catch (error) {
      problem.replaceChildren(messageOf(error));
    }
    fields.disabled = false;
  };
  const button = (text: string, command: () => Promise<void>, kind = "") =>
    textButton(text, () => reply(command), kind);
  const form = ask && new Form(ask.schema ?? { type: "string" }, label, words);
  const choices = form?.buttons;
  const submit = (event: Event) => {
    event.preventDefault();
    const target = event.target as HTMLFormElement;
    if (ask) reply(() => conversation.answer(ask.id, form?.read(target)));
  };
  const actions = ask
    ? [
        choices?.map((choice) =>
          button(choice.label, () => conversation.answer(ask.id, choice.value)),
        ) ?? html`<button class="button primary">${words.submit}</button>`,
        button(words.skip, () => conversation.decline(ask.id), "quiet"),
      ]
    : [
        button(words.approve, () => conversation.decide(id, true), "primary"),
        button(words.deny, () => conversation.decide(id, false)),
      ];
  return html`<form class="question" ${ref(element)} @submit=${submit}>
    <fieldset>
      <legend dir="auto">${label}</legend>
      ${progress ? html`<div class="note" dir="auto">${progress}</div>` : nothing}
      ${choices ? nothing : form?.view()}
      <p class="problem" role="alert" dir="auto"></p>
      <div class="choices">${actions}</div>
    </fieldset>
  </form>`;
}

class Elapsed extends AsyncDirective {
  #timer: ReturnType<typeof setTimeout> | undefined;

  render(since: number): string {
    const ms = performance.now() - since;
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => this.setValue(this.render(since)), 1000 - (ms % 1000));
    const seconds = Math.floor(ms / 1000);
    return seconds ? `${Math.floor(seconds / 60)}:${String(seconds % 60).padStart(2, "0")}` : "";
  }

  override disconnected(): void {
    clearTimeout(this.#timer);
  }
}

const elapsed = directive(Elapsed);
