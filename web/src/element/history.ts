import { html, nothing } from "lit";
import { repeat } from "lit/directives/repeat.js";
import type { Backstream, Summary } from "../client/index.js";
import { autofocus, iconButton, isComposing, messageOf, problem, textButton } from "./parts.js";
import type { Host } from "./session.js";
import { fill, type Words } from "./words.js";

const PAGE = 50;

export interface Navigation {
  open(id: string): void;
  deleted(id: string): void;
  /** The conversation's own URL, if it has one. */
  address(id: string): string | undefined;
}

/** The list of the person's conversations. */
export class History {
  #host: Host;
  #client: Backstream;
  #navigation: Navigation;
  #all: Summary[] | undefined;
  #more = false;
  #loads = 0;
  #problem: string | undefined;
  #asking: { id: string; to: "rename" | "delete" } | undefined;

  constructor(host: Host, client: Backstream, navigation: Navigation) {
    this.#host = host;
    this.#client = client;
    this.#navigation = navigation;
  }

  title(id: string): string | undefined {
    return this.#all?.find((summary) => summary.id === id)?.title;
  }

  /** A failure is not shown: the connection's own notice says it, and a reconnect loads again. */
  refresh(): void {
    const limit = Math.min(Math.max(PAGE, this.#all?.length ?? 0), 1000);
    this.#load([], limit).catch(() => {});
  }

  view(current: string) {
    const words = this.#host.phrases;
    const all = this.#all ?? [];
    const groups = new Map<string, Summary[]>();
    for (const summary of all) {
      const name = age(summary, words);
      if (!groups.get(name)?.push(summary)) groups.set(name, [summary]);
    }
    return html`
      ${problem(this.#problem)}
      ${this.#all?.length === 0 ? html`<p class="none">${words.noConversations}</p>` : nothing}
      ${[...groups].map(
        ([name, group]) =>
          html`<h2>${name}</h2><ul>${repeat(
            group,
            ({ id }) => id,
            (summary) => this.#row(summary, summary.id === current),
          )}</ul>`,
      )}
      ${this.#more ? textButton(words.more, () => this.#try(this.#load(all, PAGE)), "quiet") : nothing}`;
  }

  #row({ id, title }: Summary, current: boolean) {
    const words = this.#host.phrases;
    const name = title || words.untitled;
    const asking = this.#asking?.id === id && this.#asking.to;
    const ask = (to?: "rename" | "delete") => () => {
      this.#asking = to && { id, to };
      this.#host.requestUpdate();
    };
    const cancel = () => {
      ask()();
      queueMicrotask(() =>
        this.#host.shadowRoot?.querySelector<HTMLElement>(`[data-id="${id}"]`)?.focus(),
      );
    };
    const escaped = (event: KeyboardEvent) => {
      if (event.key !== "Escape" || isComposing(event)) return;
      event.stopPropagation();
      cancel();
    };
    if (asking === "rename") {
      const save = (event: Event) => {
        const changed = (event.target as HTMLInputElement).value.trim();
        if (this.#asking?.id !== id) return;
        if (changed && changed !== title)
          this.#try(this.#client.rename(id, changed).then(() => this.refresh()));
        event.type === "blur" ? ask()() : cancel();
      };
      const key = (event: KeyboardEvent) =>
        event.key === "Enter" && !isComposing(event) ? save(event) : escaped(event);
      return html`<li><input ${autofocus()} dir="auto" aria-label=${fill(words.renameNamed, name)} .value=${title} @keydown=${key} @blur=${save}></li>`;
    }
    if (asking === "delete") {
      const remove = async () => {
        ask()();
        await this.#client.delete(id);
        this.#navigation.deleted(id);
        this.refresh();
      };
      return html`<li class="confirm" @keydown=${escaped}><span dir="auto">${name}</span><small>${words.deleteQuestion}</small><div class="choices">${textButton(words.delete, () => this.#try(remove()), "danger")}<button ${autofocus()} type="button" class="button" @click=${cancel}>${words.cancel}</button></div></li>`;
    }
    const address = this.#navigation.address(id);
    const open = (event: MouseEvent) => {
      if (address && (event.ctrlKey || event.metaKey || event.shiftKey)) return;
      event.preventDefault();
      this.#navigation.open(id);
    };
    return html`<li class=${current ? "current" : ""}>
      <a href=${address ?? "#"} data-id=${id} dir="auto" aria-current=${current ? "page" : nothing} @click=${open}>${name}</a>
      ${iconButton("edit", fill(words.renameNamed, name), ask("rename"))}
      ${iconButton("trash", fill(words.deleteNamed, name), ask("delete"))}
    </li>`;
  }

  async #load(kept: Summary[], limit: number): Promise<void> {
    const load = ++this.#loads;
    const page = await this.#client.list({ before: kept.at(-1)?.updated, limit });
    if (load !== this.#loads) return; // A newer request is on its way.
    this.#all = [...kept, ...page];
    this.#more = page.length === limit;
    this.#host.requestUpdate();
  }

  async #try(action: Promise<unknown>): Promise<void> {
    this.#problem = await action.then(() => undefined, messageOf);
    this.#host.requestUpdate();
  }
}

function age({ updated }: Summary, words: Words): string {
  const days = (new Date().setHours(0, 0, 0, 0) / 1000 - updated) / 86_400;
  return days <= 0 ? words.today : days < 7 ? words.week : words.earlier;
}
