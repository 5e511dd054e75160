import { html, LitElement, nothing, type PropertyValues, unsafeCSS } from "lit";
import { classMap } from "lit/directives/class-map.js";
import { keyed } from "lit/directives/keyed.js";
import { ref } from "lit/directives/ref.js";
import { Backstream, newId, type ServerEvent, type Token, type Tools } from "../client/index.js";
import { Announcer } from "./announcer.js";
import type { Cards } from "./cards.js";
import { Composer } from "./composer.js";
import { Files } from "./files.js";
import { History } from "./history.js";
import { icon, iconButton, isComposing, isTouch } from "./parts.js";
import { Follower } from "./scroll.js";
import { type Host, Memory, type Session } from "./session.js";
import styles from "./styles.css";
import { Thread } from "./thread.js";
import { WORDS, type Words } from "./words.js";

const WIDE_PX = 820;

/** The page's other scripts get their chance to set `token` and `tools` before we connect. */
const scriptsRan = new Promise((resolve) => {
  const [timing] = performance.getEntriesByType("navigation") as PerformanceNavigationTiming[];
  if (document.readyState === "complete" || timing?.domContentLoadedEventStart) resolve(0);
  document.addEventListener("DOMContentLoaded", resolve);
});

interface Open extends Session {
  composer: Composer;
  thread: Thread;
  files: Files;
  /** Nothing has been said in it yet, so there is no history to wait for. */
  fresh: boolean;
}

/** `<backstream-chat>`. docs/web.md lists its attributes, properties and events. */
export class BackstreamChat extends LitElement implements Host {
  static override styles = unsafeCSS(styles);
  static override properties = {
    url: {},
    token: { attribute: false },
    conversation: {},
    heading: {},
    greeting: {},
    notice: {},
    suggestions: { type: Array },
    words: { type: Object },
    cards: { attribute: false },
    routed: { type: Boolean },
    launcher: { type: Boolean, reflect: true },
    open: { type: Boolean, reflect: true },
    single: { type: Boolean },
  };

  url = new URL("..", import.meta.url).href;
  token: Token | undefined = undefined;
  conversation: string | undefined = undefined;
  heading = "Assistant";
  greeting = "How can I help?";
  notice = "";
  suggestions: string[] = [];
  words: Partial<Words> = {};
  cards: Cards = {};
  routed = false;
  launcher = false;
  open = false;
  single = false;
  declare tools: Tools | undefined;
  declare context: (() => object) | undefined;
  phrases = WORDS;

  #ready = false;
  #memory = new Memory("");
  #server: { client: Backstream; history: History } | undefined;
  #session: Open | undefined;
  #early: (() => void)[] = [];
  #follower = new Follower(() => this.requestUpdate());
  #announcer = new Announcer(this);
  #listeners = new AbortController();
  #sizes = new ResizeObserver(([frame]) => this.#resized(frame?.contentRect.width));
  #wide = false;
  #listed = false;
  #dragging = false;

  /** Sends a message as the person, and opens the launcher. */
  send(text: string): void {
    if (this.launcher) this.open = true;
    this.#early.push(() => this.#session?.composer.send(text));
    this.requestUpdate();
  }

  override focus(): void {
    this.#session?.composer.focus();
  }

  override connectedCallback(): void {
    super.connectedCallback();
    this.#listeners = new AbortController();
    const { signal } = this.#listeners;
    const navigated = () => {
      if (this.routed) this.conversation = this.#inUrl() ?? this.#fresh();
    };
    addEventListener("popstate", navigated, { signal });
    addEventListener("focus", () => this.#refreshList(), { signal });
    scriptsRan.then(() => {
      this.#ready = !signal.aborted;
      this.requestUpdate();
    });
  }

  override disconnectedCallback(): void {
    super.disconnectedCallback();
    this.#ready = false;
    this.#listeners.abort();
    this.#leave();
  }

  override willUpdate(changed: PropertyValues): void {
    if (changed.has("words")) this.phrases = { ...WORDS, ...this.words };
    if (changed.has("url") || changed.has("token")) {
      this.#leave();
      this.#server = undefined;
    }
    if (!this.#ready) return;
    if (!this.#server) this.#meetServer();
    else if (changed.has("open")) this.#memory.set("/open", this.open);
    // A launcher that nobody opens costs the server nothing.
    if (this.launcher && !this.open && !this.#session) return;
    this.conversation ||=
      (this.routed ? this.#inUrl() : this.#memory.get<string>("/last")) ?? this.#fresh();
    if (this.conversation !== this.#session?.conversation.id) this.#enter(this.conversation);
    for (const send of this.#early.splice(0)) send();
  }

  #meetServer(): void {
    const client = new Backstream({ url: this.url, token: this.token });
    const history = new History(this, client, {
      open: (id) => this.#go(id),
      deleted: (id) => {
        this.#memory.set(id, undefined);
        if (id === this.conversation) this.#go(this.#fresh());
      },
      address: (id) => (this.routed ? this.#address(id) : undefined),
    });
    this.#server = { client, history };
    this.#memory = new Memory(`backstream ${this.url} ${this.id} `);
    if (this.launcher && !isTouch()) this.open ||= !!this.#memory.get("/open");
  }

  #enter(id: string): void {
    this.#leave();
    if (!this.#server) return;
    const { client } = this.#server;
    const host = this;
    const conversation = client.open(id, {
      get tools() {
        return host.tools;
      },
      onEvent: (event) => this.#heard(event),
    });
    const shared: Session = {
      host,
      client,
      conversation,
      fail: (error) => composer.fail(error),
      focus: () => isTouch() || composer.focus(),
    };
    const files = new Files(shared);
    const composer = new Composer(shared, files, this.#memory);
    const fresh = id === this.#memory.get("/fresh");
    const session = { ...shared, files, composer, thread: new Thread(shared, files), fresh };
    let sending = 0;
    conversation.subscribe(() => {
      if (session !== this.#session) return;
      const { state } = conversation;
      if (state.sending.length > sending) this.#follower.follow();
      sending = state.sending.length;
      if (session.fresh && state.items.length) {
        session.fresh = false;
        this.#memory.set("/fresh", undefined);
        this.#route("replaceState");
      }
      this.requestUpdate();
    });
    this.#session = session;
    this.#memory.set("/last", id);
    this.#route("replaceState");
    this.#follower.follow();
    this.updateComplete.then(() => {
      if (this.routed && document.activeElement === document.body) session.focus();
      this.#emit("conversation", id);
    });
  }

  #leave(): void {
    const session = this.#session;
    this.#session = undefined;
    session?.conversation.close();
    session?.files.close();
  }

  #heard(event: ServerEvent): void {
    const session = this.#session;
    if (session?.conversation.state.status === "open") {
      const { started } = session.thread;
      if (event.type === "synced") session.composer.recover();
      if (event.type === "activity" && event.state !== "running") started.delete(event.id);
      if (event.type === "activity" && event.state === "running" && !started.has(event.id)) {
        // One that was running when the page loaded began at a time we don't know.
        const known = session.conversation.state.items.some(
          (item) => item.type === "activity" && item.id === event.id && item.state === "running",
        );
        if (!known) started.set(event.id, performance.now());
      }
      if (/^(synced|user|done)$/.test(event.type)) this.#refreshList();
      this.#announcer.hear(event);
    }
    this.#emit("event", event);
  }

  #emit(name: string, detail: unknown): void {
    this.dispatchEvent(new CustomEvent(`backstream-${name}`, { detail, bubbles: true }));
  }

  #refreshList(): void {
    if (this.#session && !this.single) this.#server?.history.refresh();
  }

  /** The id for a new chat. It is kept until used, so that its draft outlives a refresh. */
  #fresh(): string {
    const id = this.#memory.get<string>("/fresh") ?? newId();
    this.#memory.set("/fresh", id);
    return id;
  }

  #inUrl(): string | undefined {
    return new URLSearchParams(location.search).get("conversation") || undefined;
  }

  #address(id: string | undefined): string {
    const url = new URL(location.href);
    if (!id || id === this.#memory.get("/fresh")) url.searchParams.delete("conversation");
    else url.searchParams.set("conversation", id);
    return url.href;
  }

  #route(how: "pushState" | "replaceState"): void {
    const address = this.#address(this.conversation);
    if (this.routed && address !== location.href) history[how](history.state, "", address);
  }

  async #go(id: string): Promise<void> {
    this.conversation = id;
    this.#route("pushState");
    this.#list(this.#wide && this.#listed);
    await this.updateComplete;
    this.#session?.focus();
  }

  #list(listed: boolean): void {
    this.#listed = listed;
    this.requestUpdate();
  }

  async #toggleList(): Promise<void> {
    this.#list(!this.#listed);
    if (this.#listed) this.#refreshList();
    await this.updateComplete;
    this.#find(`${this.#listed ? "nav" : ".header"} .toggle`)?.focus();
  }

  async #toggleOpen(): Promise<void> {
    this.open = !this.open;
    await this.updateComplete;
    if (this.open) this.#session?.focus();
    else this.#find(".launch")?.focus();
  }

  #find(selector: string): HTMLElement | null {
    return this.renderRoot.querySelector(selector);
  }

  readonly #measure = (frame?: Element): void => {
    this.#sizes.disconnect();
    if (frame) this.#sizes.observe(frame);
  };

  #resized(width = 0): void {
    if (!width || width >= WIDE_PX === this.#wide) return;
    this.#wide = !this.#wide;
    this.#list(this.#wide);
  }

  #key(event: KeyboardEvent): void {
    // The host page's shortcuts must not fire on what is typed here, which it cannot see.
    if (event.key.length === 1 && !event.ctrlKey && !event.metaKey) event.stopPropagation();
    if (event.key !== "Escape" || isComposing(event) || this.#find("dialog[open]")) return;
    if (this.#listed && !this.#wide) this.#toggleList();
    else if (this.launcher) this.#toggleOpen();
    else if (event.target === this.#find(".dock textarea")) {
      this.#session?.conversation.stop().catch(this.#session.fail);
    }
  }

  #drag(event: DragEvent): void {
    if (!event.dataTransfer?.types.includes("Files")) return;
    event.preventDefault();
    if (event.type === "drop") this.#session?.composer.attach(event.dataTransfer.files);
    this.#dragging = event.type === "dragover";
    this.requestUpdate();
  }

  #scrolled(event: Event): void {
    this.#follower.scrolled();
    if (this.#follower.following || (event.target as Element).scrollTop > 400) return;
    this.#follower.prepend(() => {
      this.#session?.thread.showEarlier();
      return this.updateComplete;
    });
  }

  override render() {
    const words = this.phrases;
    const session = this.#session;
    const launch = html`<button type="button" class="launch" part="launcher" aria-label=${words.open} aria-expanded=${this.open} @click=${this.#toggleOpen}>${icon(this.open ? "chevron" : "chat")}</button>`;
    return [this.launcher ? launch : nothing, session ? this.#frame(session) : nothing];
  }

  #frame(session: Open) {
    const words = this.phrases;
    const { id, state } = session.conversation;
    const history = this.#server?.history;
    const listed = this.#listed && !this.single;
    const covered = listed && !this.#wide;
    const empty =
      !state.items.length &&
      !state.sending.length &&
      (session.fresh || state.status !== "connecting");
    const trouble =
      /reconnecting|unauthorized|closed/.test(state.status) && (state.status as keyof Words);
    const toggle = iconButton("panel", words.conversations, () => this.#toggleList(), "toggle");
    const begin = () => this.#go(this.#fresh());
    const suggest = (text: string) => {
      session.composer.send(text);
      session.focus();
    };
    return html`<div class=${classMap({ frame: true, covered })} part="frame" ${ref(this.#measure)}
      role=${this.launcher ? "dialog" : nothing} aria-label=${this.launcher ? this.heading : nothing}
      ?hidden=${this.launcher && !this.open} @keydown=${this.#key}>
      <nav part="list" aria-label=${words.conversations} ?hidden=${!listed}>
        <div class="top"><span class="heading" dir="auto">${this.heading}</span>${toggle}</div>
        <button type="button" class="begin" @click=${begin}>${icon("plus")}${words.newChat}</button>
        <div class="list">${listed ? history?.view(id) : nothing}</div>
      </nav>
      ${covered ? html`<div class="scrim" @click=${this.#toggleList}></div>` : nothing}
      <div class=${classMap({ chat: true, empty })} ?inert=${covered}
        @dragover=${this.#drag} @dragleave=${this.#drag} @drop=${this.#drag}>
        ${this.notice ? html`<p class="notice" part="notice" dir="auto">${this.notice}</p>` : nothing}
        <div class="top header" part="header">
          ${listed && this.#wide ? nothing : this.single ? nothing : toggle}
          <div role="heading" aria-level="1" class="heading ${listed && this.#wide ? "topic" : ""}" dir="auto">${listed && this.#wide ? history?.title(id) || html`<span class="unseen">${this.heading}</span>` : this.heading}</div>
          ${(listed && this.#wide) || this.single ? nothing : iconButton("plus", words.newChat, begin)}
          ${this.launcher ? iconButton("close", words.close, () => this.#toggleOpen()) : nothing}
        </div>
        <div class="scroller" ${ref(this.#follower.watch)} @scroll=${this.#scrolled} tabindex=${empty ? nothing : 0}
          role="log" aria-live="off" aria-label=${words.conversation}>
          <div class="thread" @toggle=${{ capture: true, handleEvent: () => state.turn || this.#follower.release() }}>
            ${empty ? html`<h2 class="greeting" part="greeting" dir="auto">${this.greeting}</h2>` : nothing}
            ${keyed(session, session.thread.view())}
          </div>
        </div>
        <div class="dock">
          ${this.#follower.following ? nothing : iconButton("down", words.latest, () => this.#follower.follow(), "round jump")}
          <div role="status">${trouble ? html`<div class="connection">${icon(trouble === "reconnecting" ? "spinner" : "alert")}${words[trouble]}</div>` : nothing}</div>
          ${keyed(session, session.composer.view())}
        </div>
        ${empty ? html`<div class="suggestions">${this.suggestions?.map((text) => html`<button type="button" class="button" dir="auto" @click=${() => suggest(text)}>${text}</button>`)}</div>` : nothing}
        ${this.#dragging ? html`<div class="drop">${icon("clip")}${words.drop}</div>` : nothing}
      </div>
      ${session.files.dialog()}
      ${this.#announcer.view()}
    </div>`;
  }
}
