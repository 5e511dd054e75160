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
import { icon, iconButton, isComposing, isTouch, textButton } from "./parts.js";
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
  /** The server's reason why the running turn is held up. */
  delay?: string;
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
    nofiles: { type: Boolean },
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
  nofiles = false;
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
        if (id === this.conversation) this.#begin();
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
      attempt: (action) => composer.attempt(action),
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
      if (event.type === "synced") session.composer.recover();
      if (event.type === "error" && event.code === "busy" && !event.id)
        session.delay = event.message;
      if (event.type === "checkpoint" || event.type === "synced") session.delay = undefined;
      if (/^(synced|user|done)$/.test(event.type)) this.#refreshList();
      session.thread.hear(event);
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

  readonly #begin = () => this.#go(this.#fresh());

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
      this.#session?.attempt(this.#session.conversation.stop());
    }
  }

  #drag(event: DragEvent): void {
    if (this.nofiles || !event.dataTransfer?.types.includes("Files")) return;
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
    const listed = this.#listed && !this.single;
    const covered = listed && !this.#wide;
    return html`<div class=${classMap({ frame: true, covered })} part="frame" ${ref(this.#measure)}
      role=${this.launcher ? "dialog" : nothing} aria-label=${this.launcher ? this.heading : nothing}
      ?hidden=${this.launcher && !this.open} @keydown=${this.#key}
      @dragover=${this.#drag} @dragleave=${this.#drag} @drop=${this.#drag}>
      <nav part="list" aria-label=${words.conversations} ?hidden=${!listed}>
        <div class="top"><span class="heading" dir="auto">${this.heading}</span>${this.#listButton()}</div>
        <button type="button" class="begin" @click=${this.#begin}>${icon("plus")}${words.newChat}</button>
        <div class="list">${listed ? this.#server?.history.view(session.conversation.id) : nothing}</div>
      </nav>
      ${covered ? html`<div class="scrim" @click=${this.#toggleList}></div>` : nothing}
      ${this.#chat(session, listed)}
      ${session.files.dialog()}
      ${this.#announcer.view()}
    </div>`;
  }

  #listButton() {
    return iconButton("panel", this.phrases.conversations, () => this.#toggleList(), "toggle");
  }

  #chat(session: Open, listed: boolean) {
    const words = this.phrases;
    const { items, sending, status, turn } = session.conversation.state;
    const empty = !items.length && !sending.length && (session.fresh || status !== "connecting");
    const trouble = status === "open" || status === "connecting" ? session.delay : words[status];
    const passing = status === "open" || status === "reconnecting";
    // What the person unfolds in a finished answer should not scroll away.
    const clicked = ({ target }: Event) =>
      !turn && (target as Element).closest("summary") && this.#follower.release();
    const suggestion = (text: string) =>
      textButton(text, () => {
        session.composer.send(text);
        session.focus();
      });
    return html`<div class=${classMap({ chat: true, empty })} ?inert=${listed && !this.#wide}>
      ${this.notice ? html`<p class="notice" part="notice" dir="auto">${this.notice}</p>` : nothing}
      ${this.#header(session, listed && this.#wide)}
      <div class="scroller" ${ref(this.#follower.watch)} @scroll=${this.#scrolled} tabindex=${empty ? nothing : 0}
        role="log" aria-live="off" aria-label=${words.conversation}>
        <div class="thread" @click=${clicked}>
          ${empty ? html`<h2 class="greeting" part="greeting" dir="auto">${this.greeting}</h2>` : nothing}
          ${keyed(session, session.thread.view())}
        </div>
      </div>
      <div class="dock">
        ${this.#follower.following ? nothing : iconButton("down", words.latest, () => this.#follower.follow(), "round jump")}
        <div role="status">${trouble ? html`<div class="connection">${icon(passing ? "spinner" : "alert")}${trouble}</div>` : nothing}</div>
        ${keyed(session, session.composer.view())}
      </div>
      ${empty ? html`<div class="suggestions">${this.suggestions?.map(suggestion)}</div>` : nothing}
      ${this.#dragging ? html`<div class="drop">${icon("clip")}${words.drop}</div>` : nothing}
    </div>`;
  }

  /** Beside the list, which has the heading and the buttons, it names the conversation. */
  #header({ conversation }: Open, besideList: boolean) {
    const words = this.phrases;
    const buttons = !besideList && !this.single;
    const title = besideList
      ? this.#server?.history.title(conversation.id) ||
        html`<span class="unseen">${this.heading}</span>`
      : this.heading;
    return html`<div class="top header" part="header">
      ${buttons ? this.#listButton() : nothing}
      <div role="heading" aria-level="1" class="heading ${besideList ? "topic" : ""}" dir="auto">${title}</div>
      ${buttons ? iconButton("plus", words.newChat, this.#begin) : nothing}
      ${this.launcher ? iconButton("close", words.close, () => this.#toggleOpen()) : nothing}
    </div>`;
  }
}
