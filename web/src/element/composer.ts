import { html, nothing } from "lit";
import { live } from "lit/directives/live.js";
import { createRef, ref } from "lit/directives/ref.js";
import {
  type Attachment,
  BackstreamError,
  newId,
  type Outgoing,
  type Queued,
} from "../client/index.js";
import { isQuestion } from "./activity.js";
import { type Files, label } from "./files.js";
import { fit, icon, iconButton, isSubmit, messageOf, textButton } from "./parts.js";
import type { Memory, Session } from "./session.js";
import { fill } from "./words.js";

interface Draft {
  text: string;
  files: Attachment[];
  /** Sent, but not yet acknowledged. */
  unsent: Outgoing[];
}

/** The message box. Words leave it for good only once the server has stored them. */
export class Composer {
  #session: Session;
  #files: Files;
  #memory: Memory;
  #draft: Draft;
  #orphans: Outgoing[];
  #uploads = new Set<File>();
  #afterUploads: (() => void) | undefined;
  #problems: string[] = [];
  #area = createRef<HTMLTextAreaElement>();
  #picker = createRef<HTMLInputElement>();

  constructor(session: Session, files: Files, memory: Memory) {
    this.#session = session;
    this.#files = files;
    this.#memory = memory;
    this.#draft = memory.get(session.conversation.id) ?? { text: "", files: [], unsent: [] };
    this.#orphans = this.#draft.unsent;
  }

  /** Takes back what an earlier page sent and the server, now in sync, turns out not to have. */
  recover(): void {
    const { items, queue } = this.#session.conversation.state;
    for (const message of this.#orphans.toReversed()) {
      if (![...items, ...queue].some((item) => "id" in item && item.id === message.id)) {
        this.#restore(message);
      }
      this.#forget(message);
    }
    this.#orphans = [];
  }

  focus(): void {
    this.#area.value?.focus();
  }

  async attempt(action: Promise<unknown>): Promise<boolean> {
    this.#dismiss();
    try {
      await action;
      return true;
    } catch (error) {
      this.#fail(error);
      return false;
    }
  }

  #dismiss(): void {
    this.#problems = [];
    this.#session.host.requestUpdate();
  }

  #fail(error: unknown, about = ""): void {
    const message = messageOf(error);
    this.#problems.push(message.includes(about) ? message : `${about}: ${message}`);
    this.#change({});
  }

  async send(text: string, attachments: Attachment[] = [], steer = false): Promise<void> {
    const { conversation, host } = this.#session;
    const message = { id: newId(), text, attachments };
    this.#dismiss();
    this.#change({ unsent: [...this.#draft.unsent, message] });
    try {
      await conversation.send(text, {
        id: message.id,
        attachments,
        steer,
        context: host.context?.(),
      });
    } catch (error) {
      // It may have arrived. `recover` finds out when this conversation is next opened.
      if (error instanceof BackstreamError && error.code === "closed") return;
      this.#restore(message);
      this.#fail(error);
    }
    this.#forget(message);
  }

  async attach(files: Iterable<File>): Promise<void> {
    const { client, conversation } = this.#session;
    this.#dismiss();
    const upload = async (file: File) => {
      this.#uploads.add(file);
      this.#change({});
      try {
        return [await client.upload(conversation.id, file)];
      } catch (error) {
        this.#afterUploads = undefined;
        this.#fail(error, file.name);
        return [];
      }
    };
    const batch = [...files];
    const stored = (await Promise.all(batch.map(upload))).flat();
    for (const file of batch) this.#uploads.delete(file);
    // The person may have left, and be typing into a newer copy of this draft.
    if (conversation.state.status === "closed")
      this.#draft = this.#memory.get(conversation.id) ?? this.#draft;
    this.#change({ files: distinct([...this.#draft.files, ...stored]) });
    if (!this.#uploads.size && conversation.state.status !== "closed") this.#afterUploads?.();
  }

  view() {
    const { conversation, host } = this.#session;
    const { items, turn, queue, sending, status } = conversation.state;
    const words = host.phrases;
    const { text, files } = this.#draft;
    const ready = !!(text.trim() || files.length || this.#uploads.size);
    // A message ends a turn that waits for the person, so it has nothing to wait for or join.
    const queues = turn && !items.some((item) => item.type === "activity" && isQuestion(item));
    const verb = queues ? words.queue : words.send;
    // The second click of a double click on Send lands on Stop.
    const stop = ({ detail }: MouseEvent) => {
      if (detail < 2) this.attempt(conversation.stop());
      this.#session.focus();
    };
    return html`
      ${
        this.#problems.length
          ? html`<div class="banner bad">${icon("alert")}<div role="alert">${this.#problems.map((problem) => html`<p dir="auto">${problem}</p>`)}</div>${iconButton("close", words.dismiss, () => this.#dismiss())}</div>`
          : nothing
      }
      ${
        queue.length || (turn && sending.length)
          ? html`<ul class="queue" aria-label=${words.queued}>
              ${queue.map((message) => waiting(message, words.queued, message.origin ? nothing : textButton(words.withdraw, () => this.#withdraw(message), "quiet")))}
              ${turn ? sending.map((message) => waiting(message, words.sending, nothing)) : nothing}
            </ul>`
          : nothing
      }
      <div class="box" part="box" @click=${({ target, currentTarget }: Event) => target === currentTarget && this.focus()}>
        ${
          files.length || this.#uploads.size
            ? html`<div class="files">
                ${files.map((file) => html`<div class="staged">${this.#files.view(file)}${iconButton("close", fill(words.removeNamed, file.name), () => this.#remove(file))}</div>`)}
                ${[...this.#uploads].map((file) => html`<div class="file">${label(file.name, words.uploading, true)}</div>`)}
              </div>`
            : nothing
        }
        <textarea ${ref(this.#area)} rows="1" dir="auto" aria-label=${words.message} placeholder=${words.placeholder}
          ?disabled=${status === "closed"} .value=${live(text)}
          @input=${() => this.#change({ text: this.#area.value?.value ?? "" })}
          @keydown=${(event: KeyboardEvent) => this.#key(event)}
          @paste=${(event: ClipboardEvent) => this.#paste(event)}></textarea>
        <input ${ref(this.#picker)} type="file" multiple hidden @change=${() => this.#picked()}>
        ${host.nofiles ? nothing : iconButton("clip", words.attach, () => this.#picker.value?.click())}
        <div class="buttons">
          ${queues && ready ? textButton(words.steer, () => this.#submit(true), "quiet") : nothing}
          ${turn ? iconButton("stop", words.stop, stop, ready ? "round" : "round primary") : nothing}
          ${
            turn && !ready
              ? nothing
              : html`<button type="button" class="tool round primary" ?disabled=${!ready} aria-label=${verb} title=${verb} @click=${() => this.#submit(false)}>${icon(this.#afterUploads ? "spinner" : "up")}</button>`
          }
        </div>
      </div>`;
  }

  #submit(steer: boolean): void {
    const { text, files } = this.#draft;
    this.#afterUploads = this.#uploads.size ? () => this.#submit(steer) : undefined;
    if (this.#afterUploads || !(text.trim() || files.length)) {
      this.#change({});
      return;
    }
    this.#change({ text: "", files: [] });
    this.send(text, files, steer);
    this.#session.focus();
  }

  #key(event: KeyboardEvent): void {
    if (!isSubmit(event)) return;
    event.preventDefault();
    this.#submit(event.ctrlKey || event.metaKey);
  }

  #paste(event: ClipboardEvent): void {
    const data = event.clipboardData;
    // Office programs copy a picture of the selection along with its text.
    const isText = data?.types.includes("text/html") && data.types.includes("text/plain");
    if (!data?.files.length || isText || this.#session.host.nofiles) return;
    event.preventDefault();
    this.attach(data.files);
  }

  #picked(): void {
    const picker = this.#picker.value;
    if (!picker?.files) return;
    this.attach(picker.files);
    picker.value = ""; // Or picking the same file again would do nothing.
    this.#session.focus();
  }

  #remove(file: Attachment): void {
    this.#change({ files: this.#draft.files.filter((other) => other !== file) });
    this.#session.focus();
  }

  #withdraw(message: Queued): void {
    const { conversation, focus } = this.#session;
    this.attempt(
      conversation.withdraw(message.id).then((taken) => taken && this.#restore(message)),
    );
    focus();
  }

  #restore({ text, attachments = [] }: Outgoing): void {
    this.#change({
      text: [text, this.#draft.text].filter(Boolean).join("\n\n"),
      files: distinct([...attachments, ...this.#draft.files]),
    });
  }

  #forget({ id }: Outgoing): void {
    this.#change({ unsent: this.#draft.unsent.filter((message) => message.id !== id) });
  }

  #change(change: Partial<Draft>): void {
    const draft = { ...this.#draft, ...change };
    this.#draft = draft;
    const worthKeeping = draft.text || draft.files.length || draft.unsent.length;
    this.#memory.set(this.#session.conversation.id, worthKeeping && draft);
    this.#session.host.requestUpdate();
    queueMicrotask(() => this.#area.value && fit(this.#area.value));
  }
}

function waiting({ text, attachments = [] }: Outgoing, state: string, action: unknown) {
  const summary = text || attachments.map(({ name }) => name).join(", ");
  return html`<li>${icon("clock")}<small>${state}</small><span dir="auto">${summary.slice(0, 300)}</span>${action}</li>`;
}

function distinct(files: Attachment[]): Attachment[] {
  return [...new Map(files.map((file) => [file.id, file])).values()];
}
