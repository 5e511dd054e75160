import type { Activity, Item, Queued, ServerEvent } from "./protocol.js";

/** The rules under "The transcript" in docs/protocol.md. Items are replaced, never changed. */
export class Transcript {
  items: Item[] = [];
  queue = new Map<string, Queued>();
  cursor: string | undefined;
  // The saved list is kept as its difference from `items`: a copy at each checkpoint would make
  // replay quadratic.
  #savedLength = 0;
  #overwritten = new Map<number, Item>();
  #places = new Map<string, number>();

  apply(event: ServerEvent): void {
    const { items } = this;
    const last = items.at(-1);
    switch (event.type) {
      case "hello":
        if (!event.resumed) {
          items.length = 0;
          this.#save(undefined);
        }
        this.#rewind();
        break;
      case "rewind":
        this.#rewind();
        break;
      case "checkpoint":
        this.#save(event.cursor);
        break;
      case "queued":
        this.queue.set(event.id, event);
        break;
      case "withdrawn":
        this.queue.delete(event.id);
        break;
      case "truncate":
        this.#cut(this.#place({ type: "user", id: event.turn }));
        break;
      case "retrying":
        if (last?.type === "done") this.#cut(items.length - 1);
        break;
      case "text":
      case "thinking":
        if (last?.type === event.type) {
          this.#put(items.length - 1, { ...event, text: last.text + event.text });
        } else items.push(event);
        break;
      case "user":
        this.queue.delete(event.id);
        this.#put(items.length, event);
        break;
      case "activity":
      case "card":
        this.#put(this.#place(event), event);
        break;
      case "source":
      case "done":
        items.push(event);
    }
  }

  /** Whether the server has stored the message with this id. */
  has(id: string): boolean {
    return this.queue.has(id) || this.#place({ type: "user", id }) < this.items.length;
  }

  /** The id of the message whose turn is running, and that turn's waiting activities. */
  running(): { turn?: string; waiting: Activity[] } {
    const waiting: Activity[] = [];
    for (let i = this.items.length; i--; ) {
      const item = this.items[i];
      if (item?.type === "done") break;
      if (item?.type === "user" && !item.steered) return { turn: item.id, waiting };
      if (item?.type === "activity" && item.state === "waiting") waiting.push(item);
    }
    return { waiting: [] };
  }

  /** Where that item is, or the end of the list. */
  #place({ type, id }: { type: string; id: string }): number {
    return this.#places.get(`${type} ${id}`) ?? this.items.length;
  }

  #put(index: number, item: Item): void {
    this.#keep(index);
    this.items[index] = item;
    if ("id" in item) this.#places.set(`${item.type} ${item.id}`, index);
  }

  #cut(length: number): void {
    while (this.items.length > length) {
      this.#keep(this.items.length - 1);
      const item = this.items.pop();
      if (item && "id" in item) this.#places.delete(`${item.type} ${item.id}`);
    }
  }

  #keep(index: number): void {
    const item = this.items[index];
    if (item && index < this.#savedLength && !this.#overwritten.has(index)) {
      this.#overwritten.set(index, item);
    }
  }

  #save(cursor: string | undefined): void {
    this.cursor = cursor;
    this.#savedLength = this.items.length;
    this.#overwritten.clear();
  }

  #rewind(): void {
    this.items.length = this.#savedLength;
    for (const [index, item] of this.#overwritten) this.items[index] = item;
    this.#places.clear();
    this.queue.clear();
    this.items.forEach((item, index) => {
      const stale = item.type === "activity" && item.progress;
      this.#put(index, stale ? { ...item, progress: undefined } : item);
    });
    this.#overwritten.clear();
  }
}
