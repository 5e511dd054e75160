const NEAR_PX = 48;

/** Keeps a scroller at its end while the person is there, and holds still once they leave. */
export class Follower {
  following = true;
  #scroller: Element | undefined;
  #top = 0;
  #observer = new ResizeObserver(() => this.#pin());

  constructor(readonly changed: () => void) {}

  /** For Lit's `ref`. */
  readonly watch = (scroller?: Element): void => {
    this.#observer.disconnect();
    this.#scroller = scroller;
    for (const element of scroller ? [scroller, ...scroller.children] : [])
      this.#observer.observe(element);
  };

  readonly scrolled = (): void => {
    if (!this.#scroller) return;
    const { scrollTop, scrollHeight, clientHeight } = this.#scroller;
    const gap = scrollHeight - clientHeight - scrollTop;
    // Only the person moves the view up and away from the end. Growth alone widens the gap too.
    if (scrollTop < this.#top && gap > 2) this.release();
    else if (scrollTop !== this.#top && gap < NEAR_PX) this.#set(true);
    this.#top = scrollTop;
  };

  follow(): void {
    this.#set(true);
    this.#pin();
  }

  release(): void {
    this.#set(false);
  }

  /** Runs `grow`, which adds content at the top, and keeps what is in view in its place. */
  async prepend(grow: () => Promise<unknown>): Promise<void> {
    const scroller = this.#scroller;
    if (!scroller) return;
    const below = scroller.scrollHeight - scroller.scrollTop;
    await grow();
    scroller.scrollTop = scroller.scrollHeight - below;
    this.#top = scroller.scrollTop;
  }

  #set(following: boolean): void {
    if (following === this.following) return;
    this.following = following;
    this.changed();
  }

  #pin(): void {
    const scroller = this.#scroller;
    if (!scroller) return;
    if (scroller.scrollHeight - scroller.clientHeight - scroller.scrollTop <= 2) this.#set(true);
    if (!this.following) return;
    scroller.scrollTop = scroller.scrollHeight;
    this.#top = scroller.scrollTop;
  }
}
