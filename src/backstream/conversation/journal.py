"""A loaded journal: records go in, are committed together, and only then are published."""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable, Sequence

import msgspec

from backstream import events as e
from backstream import records as r
from backstream.conversation import view
from backstream.conversation.feed import Feed, cursor
from backstream.conversation.host import Spawn
from backstream.conversation.state import State
from backstream.errors import StoreError
from backstream.limits import Limits
from backstream.store.base import Append, Conflict, Entry, Head
from backstream.transcript import compact

log = logging.getLogger(__name__)

CANNOT_SAVE = "The conversation can't be saved right now. Please try again in a moment."
_TITLE_CHARS = 80
_PATIENCE_S = 3  # A shorter outage is not worth telling the person about.


class Journal:
    """`state` runs ahead of the store. If a write fails for good, the journal is dead, and the
    conversation starts again from what was stored, just as it would after a crash."""

    def __init__(
        self,
        feed: Feed,
        head: Head | None,
        records: Sequence[bytes],
        limits: Limits,
        spawn: Spawn,
        on_settled: Callable[[], None],
    ) -> None:
        self.feed = feed
        self.state = State()
        try:
            for record in records:
                self.state.apply(r.decode(record))
        except (ValueError, LookupError) as error:
            log.error("The journal of %r is damaged: %r", feed.key, error)
            raise StoreError("The conversation can't be read.") from error
        # Time comes first, so that new conversations are neighbours in the store's index.
        self.incarnation = (
            head.incarnation if head else f"{int(time.time()):x}{secrets.token_hex(6)}"
        )
        self.length = self._added = len(records)
        self.files: dict[str, bytes] = {}  # Attachments as encoded blocks, by id.
        self.holding = False
        self.failing = False
        self.error: Exception | None = None
        self._limits = limits
        self._spawn = spawn
        self._on_settled = on_settled
        self._entries: list[Entry] = []
        self._events: list[e.Event] = []
        self._attached: list[str] = []
        self._last_shown = 0
        self._writer: asyncio.Task[None] | None = None
        self._changed = asyncio.Event()

    @property
    def writing(self) -> bool:
        return self._writer is not None

    def add(self, record: r.Record, sent: Sequence[e.Event] = ()) -> None:
        """Take a record for the next commit. `sent` are its events that are already published."""
        encoded = msgspec.json.encode(record)
        self.state.apply(record)
        events = view.events_of(record, self.state)
        lasting = [event for event in events if not isinstance(event, e.Queued | e.Withdrawn)]
        shown = msgspec.json.encode(compact([*sent, *lasting])) if sent or lasting else None
        self._entries.append(Entry(encoded, shown))
        self._events += events
        self._added += 1
        if shown:
            self._last_shown = self._added
        if isinstance(record, r.Accepted):
            self._attached += [file.id for file in record.attachments]

    def commit_soon(self) -> None:
        if self._entries and not self._writer and not self.error:
            self._writer = self._spawn(self._write_all())
            self._writer.add_done_callback(self._check_writer)

    def _check_writer(self, writer: asyncio.Task[None]) -> None:
        """Nobody may be left waiting for a writer that raised or was cancelled, even unstarted."""
        if writer is self._writer:
            self._writer = None
            self.abandon(StoreError("The write was cut off."))
            self._on_settled()

    async def commit(self) -> None:
        """Wait until all that was added is durable and published.

        Raises `Conflict` or `StoreError`. Cancelling stops the wait, and not the write.
        """
        self.commit_soon()
        target = self._added
        while self.error or self.length < target:
            await self.changed()

    async def clear_tail(self) -> None:
        """Get any checkpoint that is still to come out of the way of a new response."""
        if self._last_shown > self.length:
            await self.commit()

    async def changed(self) -> None:
        """Wait for the next commit. Raises as `commit` does."""
        if not self.error:
            await self._changed.wait()
        if self.error:
            raise self.error

    def wake(self) -> None:
        """Make those who wait in `changed` look again."""
        self._changed.set()
        self._changed.clear()

    def abandon(self, error: Exception) -> None:
        self.error = self.error or error
        self.wake()

    async def _write_all(self) -> None:
        try:
            while self._entries and not self.error:
                await self._write()
                self.wake()
                self._on_settled()
        except (Conflict, StoreError) as error:
            self.abandon(error)
        self._writer = None
        self._on_settled()

    async def _write(self) -> None:
        key, state = self.feed.key, self.state
        # A sub-agent's conversation is never due: its parent's call picks it up.
        due = (state.paused_until or 0) if state.has_work and "/" not in key.conversation else None
        hold = state.has_work and state.paused_until is None
        title = "" if self.length else _title(next(iter(state.messages.values())))
        append = Append(
            key, self.incarnation, self.length, self._entries, hold, due, title, self._attached
        )
        events, shown = self._events, self._last_shown
        self._entries, self._events, self._attached = [], [], []
        await self._append(append)
        if self.error:
            return
        if shown > self.length:
            events.append(e.Checkpoint(cursor(self.incarnation, shown)))
        self.length += len(append.entries)
        self.holding = hold
        self.feed.publish(*events)

    async def _append(self, append: Append) -> None:
        """New work fails at once. A running turn waits an outage out, to keep its results."""
        began, pause, told = time.monotonic(), 0.05, False
        while not self.error:
            try:
                await self.feed.store.append(append)
                self.failing = False
                return
            except StoreError as error:
                if not self.failing:
                    log.error("The store failed for %r: %s", append.key, error)
                waited = time.monotonic() - began
                if not self.holding or waited >= self._limits.store_outage_s:
                    raise
            self.failing = True
            if waited >= _PATIENCE_S and not told:
                told = True
                self.feed.publish(e.Error("busy", CANNOT_SAVE))
            await asyncio.sleep(pause)
            pause = min(2 * pause, 1)


def _title(message: r.Accepted) -> str:
    public = view.queued(message)
    text = public.text.strip() or " ".join(file.name for file in public.attachments)
    return title_from(text)


def title_from(text: str) -> str:
    title = " ".join(text[:1000].replace("\0", " ").split())
    return title if len(title) <= _TITLE_CHARS else title[: _TITLE_CHARS - 1].rstrip() + "…"
