import {
  type Activity,
  type Attachment,
  BackstreamError,
  type Command,
  type Item,
  newId,
  type Queued,
  type ServerEvent,
} from "./protocol.js";
import { Socket, type SocketOwner } from "./socket.js";
import { Transcript } from "./transcript.js";

export interface Outgoing {
  id: string;
  text: string;
  attachments?: Attachment[];
}

export interface SendOptions {
  id?: string;
  attachments?: Attachment[];
  context?: object;
  steer?: boolean;
}

export interface State {
  status: "connecting" | "open" | "reconnecting" | "unauthorized" | "closed";
  items: readonly Item[];
  queue: readonly Queued[];
  /** Messages that the server has yet to acknowledge. */
  sending: readonly Outgoing[];
  /** The id of the message whose turn is running. */
  turn?: string;
}

// biome-ignore lint/suspicious/noExplicitAny: each handler names the input that its schema gives.
export type Tools = Record<string, (input: any) => unknown>;

export interface OpenOptions {
  /** Handlers for the agent's browser tools, by name. */
  tools?: Tools;
  /** Hears every frame, replay included. */
  onEvent?(event: ServerEvent): void;
}

interface Pending {
  command: Command;
  /** Whether the server has acted on it, or need no longer. */
  settled(): boolean;
  finish(error?: BackstreamError): void;
  message?: Outgoing;
}

export const INITIAL: State = { status: "connecting", items: [], queue: [], sending: [] };

/**
 * One conversation, live. Each command is sent again on every connection until its effect
 * shows. Its promise resolves then, or rejects with a `BackstreamError`.
 */
export class Conversation {
  /** A new object after each change. It holds still while a replay is under way. */
  state = INITIAL;
  #status = INITIAL.status;
  #transcript = new Transcript();
  #socket: Socket;
  #options: OpenOptions;
  #listeners = new Set<() => void>();
  #pending = new Set<Pending>();
  #acknowledged = new Set<string>();
  #handled = new Set<string>();
  #runner = newId();
  #maxBytes = Infinity;
  #timer: ReturnType<typeof setTimeout> | undefined;

  constructor(
    readonly id: string,
    base: URL,
    token: SocketOwner["token"],
    options: OpenOptions,
  ) {
    this.#options = options;
    this.#socket = new Socket({
      token,
      address: () => {
        const url = new URL("ws", base);
        url.protocol = url.protocol.replace("http", "ws");
        url.searchParams.set("conversation", id);
        if (this.#transcript.cursor) url.searchParams.set("after", this.#transcript.cursor);
        return url;
      },
      received: (event) => this.#receive(event),
      dropped: (status) => (status === "closed" ? this.close() : this.#publish(status)),
    });
  }

  /** Calls `listener` when `state` changes, until the returned function is called. */
  subscribe(listener: () => void): () => void {
    this.#listeners.add(listener);
    return () => this.#listeners.delete(listener);
  }

  send(text: string, { id = newId(), attachments, ...rest }: SendOptions = {}): Promise<void> {
    return this.#message(
      { type: "send", id, text, attachments: attachments?.map((file) => file.id), ...rest },
      { id, text, attachments },
    );
  }

  edit(turn: string, text: string): Promise<void> {
    return this.#message({ type: "edit", id: newId(), turn, text });
  }

  regenerate(turn: string): Promise<void> {
    return this.#message({ type: "regenerate", id: newId(), turn });
  }

  /** Resolves to false if the message's turn began first. */
  async withdraw(id: string): Promise<boolean> {
    await this.#command({ type: "withdraw", id }, () => !this.#transcript.queue.has(id));
    return !this.#transcript.has(id);
  }

  async stop(): Promise<void> {
    // Naming the turn keeps a late Stop from ending the next one.
    const { turn } = this.state;
    if (turn) {
      await this.#command({ type: "stop", turn }, () => this.#transcript.running().turn !== turn);
    }
  }

  retry(turn: string): Promise<void> {
    return this.#command({ type: "retry", turn }, () => {
      const last = this.#transcript.items.at(-1);
      return last?.type !== "done" || last.reason !== "error";
    });
  }

  decide(id: string, approved: boolean): Promise<void> {
    // One activity can ask several questions, and a resent yes must not answer a later one.
    const asked = this.state.items.findLast((item) => item.type === "activity" && item.id === id);
    return this.#reply(
      { type: "decide", id, approved },
      (waiting) => waiting.id === id && waiting.label === (asked as Activity | undefined)?.label,
    );
  }

  /** Answers the `ask` with this id. */
  answer(id: string, value: unknown): Promise<void> {
    return this.#reply({ type: "answer", id, value }, ({ ask }) => ask?.id === id);
  }

  decline(id: string, error = "The person declined to answer."): Promise<void> {
    return this.#reply({ type: "answer", id, error }, ({ ask }) => ask?.id === id);
  }

  close(): void {
    this.#socket.close();
    this.#publish("closed");
    for (const pending of this.#pending) this.#transmit(pending);
  }

  #message(command: Command & { id: string }, message?: Outgoing): Promise<void> {
    const { id } = command;
    return this.#command(command, () => this.#acknowledged.has(id), message);
  }

  #reply(command: Command, wanted: (waiting: Activity) => boolean): Promise<void> {
    return this.#command(command, () => !this.#transcript.running().waiting.some(wanted));
  }

  #command(command: Command, settled: Pending["settled"], message?: Outgoing): Promise<void> {
    return new Promise((resolve, reject) => {
      const finish = (error?: BackstreamError) => {
        this.#pending.delete(pending);
        this.#publish();
        error ? reject(error) : resolve();
      };
      const pending = { command, settled, finish, message };
      this.#transmit(pending);
      this.#publish();
    });
  }

  #transmit(pending: Pending): void {
    const frame = JSON.stringify(pending.command);
    if (this.#status === "closed") {
      pending.finish(new BackstreamError("closed", "The conversation was closed."));
    } else if (new Blob([frame]).size > this.#maxBytes) {
      // A proxy may cut the connection at such a frame, and it would then be resent for ever.
      const limit = this.#maxBytes.toLocaleString("en");
      pending.finish(
        new BackstreamError("too_large", `The message is too long: the limit is ${limit} bytes.`),
      );
    } else {
      this.#pending.add(pending);
      if (this.#status !== "open") return;
      if (pending.settled()) pending.finish();
      else this.#socket.send(frame);
    }
  }

  #receive(event: ServerEvent): void {
    const { type } = event;
    this.#transcript.apply(event);
    if (type === "hello") this.#maxBytes = event.max_frame_bytes ?? Infinity;
    if (type === "user" || type === "queued" || type === "withdrawn") {
      this.#acknowledged.add(event.id);
    }
    if (type === "synced") {
      this.#status = "open";
      for (const pending of this.#pending) this.#transmit(pending);
      this.#publish();
    }
    for (const { command, settled, finish } of this.#pending) {
      if (type === "error") {
        const id = "id" in command ? command.id : command.turn;
        const mine = event.id ? event.id === id : !("id" in command);
        if (mine) finish(new BackstreamError(event.code, event.message));
      } else if (this.#status === "open" && settled()) finish();
    }
    if (this.#status === "open" && type !== "ping") {
      if (type === "synced" || type === "activity") this.#runTools();
      this.#timer ??= setTimeout(() => this.#publish(), 16);
    }
    this.#options.onEvent?.(event);
  }

  #runTools(): void {
    const { tools = {} } = this.#options;
    for (const { ask } of this.#transcript.running().waiting) {
      if (!ask?.tool || !Object.hasOwn(tools, ask.tool)) continue;
      const { id, tool, input, runner = this.#runner } = ask;
      const step = `${id} ${!input}`;
      if (runner !== this.#runner || this.#handled.has(step)) continue;
      this.#handled.add(step);
      const run = async () => this.answer(id, await tools[tool]?.(input));
      const reply = input
        ? run().catch((error) => this.decline(id, String(error)))
        : this.#reply(
            { type: "answer", id, value: runner },
            (w) => w.ask?.id === id && !w.ask.input,
          );
      reply.catch(() => {}); // Another tab was first, or the turn is over.
    }
  }

  #publish(status = this.#status): void {
    clearTimeout(this.#timer);
    this.#timer = undefined;
    const { items, queue } = this.#transcript;
    const current = this.#status === "open" && {
      items: [...items],
      queue: [...queue.values()],
      turn: this.#transcript.running().turn,
    };
    const sending = [...this.#pending].flatMap(({ message }) => message ?? []);
    this.#status = status;
    this.state = { ...this.state, ...current, status, sending };
    for (const listener of this.#listeners) listener();
  }
}
