"""The public side of a conversation: its last checkpoint, its live tail, and who watches.

Publishing never waits. A viewer that falls behind loses its backlog, and later goes back to its
last checkpoint and reads on from the store.
"""

import asyncio
import itertools
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence

import msgspec

from backstream import events as e
from backstream.errors import BackstreamError
from backstream.store.base import Head, Key, Store
from backstream.transcript import compact

_PAGE = 500
_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(list[e.Event]).decode


class Deleted(BackstreamError):
    """The conversation was deleted while it was being watched."""


def cursor(incarnation: str, position: int) -> str:
    return f"{incarnation}.{position}"


def parse_cursor(text: str | None) -> tuple[str | None, int]:
    incarnation, _, position = (text or "").partition(".")
    valid = position.isascii() and position.isdigit() and len(position) < 19
    return (incarnation, int(position)) if valid else (None, 0)


class Feed:
    def __init__(self, store: Store, key: Key) -> None:
        self.store = store
        self.key = key
        self.incarnation: str | None = None
        self.position = 0  # The last record with public events that has been published.
        self.viewers: list[Viewer] = []
        self._tail: list[e.Event] = []
        self._text = bytearray()  # The end of the tail, without an object for each delta.
        self._present: dict[tuple[str, str], e.Event] = {}

    @property
    def cursor(self) -> str | None:
        return cursor(self.incarnation, self.position) if self.incarnation else None

    def text(self, text: str) -> None:
        """Publish a piece of the answer. This runs for every delta."""
        self._text += text.encode()
        event, frame = e.Text(text), b""
        for viewer in self.viewers:
            send_now = viewer.send_now if viewer.waiter else None  # Never ahead of its backlog.
            if not (send_now and send_now(frame := frame or _encode(event))):
                viewer.push(event)

    def publish(self, *events: e.Event) -> None:
        for event in events:
            self._remember(event)
            for viewer in self.viewers:
                viewer.push(event)

    def _remember(self, event: e.Event) -> None:
        match event:
            case e.Text():
                self._text += event.text.encode()
            case e.Checkpoint():
                self.incarnation, self.position = parse_cursor(event.cursor)
                self._tail, self._text = [], bytearray()
            case e.Rewind():
                self._tail, self._text, self._present = [], bytearray(), {}
            case e.Queued():
                self._present["message", event.id] = event
            case e.Withdrawn():
                self._present.pop(("message", event.id), None)
            case e.Activity(progress=str()):
                self._present["activity", event.id] = event
            case e.Error():
                pass
            case _:
                if isinstance(event, e.User | e.Activity):
                    kind = "message" if isinstance(event, e.User) else "activity"
                    self._present.pop((kind, event.id), None)
                self.tail().append(event)

    def tail(self) -> list[e.Event]:
        """What has been published since the last checkpoint."""
        if self._text:
            self._tail.append(e.Text(self._text.decode()))
            self._text = bytearray()
        return self._tail

    def live(self) -> list[e.Event]:
        """All that a viewer at the last checkpoint has yet to hear."""
        return [*compact(self.tail()), *self._present.values()]

    def rewind(self, keep: int = 0) -> None:
        """Take back the tail, but for its first events."""
        tail = self.tail()
        if len(tail) > keep:
            self.publish(e.Rewind(), *compact(tail[:keep]), *self._present.values())

    def reset(self, head: Head | None, queue: Sequence[e.Queued]) -> None:
        """Stand where the store does, after events that this feed did not carry."""
        incarnation, position = (head.incarnation, head.shown) if head else (None, 0)
        same = (incarnation, position) == (self.incarnation, self.position)
        if same and self.live() == list(queue):
            return
        deleted = self.incarnation not in (None, incarnation) or position < self.position
        self.incarnation, self.position = incarnation, position
        self._remember(e.Rewind())
        for event in queue:
            self._remember(event)
        for viewer in self.viewers:
            viewer.fall_behind(deleted=deleted)


class Viewer:
    """One reader of a feed. Close it when done."""

    def __init__(self, feed: Feed, after: str | None, max_backlog: float) -> None:
        incarnation, position = parse_cursor(after)
        known = incarnation is not None and incarnation == feed.incarnation
        self.resumed = known and position <= feed.position
        # Set this to send encoded text without waking the reader. It returns False if it could not.
        self.send_now: Callable[[bytes], bool] | None = None
        self.waiter: asyncio.Future[None] | None = None  # Set while its reader has caught up.
        self._feed = feed
        self._position = position if self.resumed else 0
        self._max_backlog = max_backlog
        self._backlog: list[e.Event] = []
        self._behind = True
        self._deleted = False
        self._finishing = False
        feed.viewers.append(self)

    def close(self) -> None:
        self._feed.viewers.remove(self)

    def push(self, event: e.Event) -> None:
        if self._behind:
            return
        self._backlog.append(event)
        if len(self._backlog) > self._max_backlog:
            self.fall_behind()
        self._wake()

    def fall_behind(self, *, deleted: bool = False) -> None:
        self._behind, self._backlog = True, []
        self._deleted |= deleted
        self._wake()

    def finish(self) -> None:
        """End `batches` once it has caught up."""
        self._finishing = True
        self._wake()

    def _wake(self) -> None:
        waiter, self.waiter = self.waiter, None
        if waiter and not waiter.done():
            waiter.set_result(None)

    async def batches(self) -> AsyncGenerator[list[e.Event], None]:
        """The replay, `synced`, then live events. Raises `Deleted` or `StoreError`."""
        feed, synced = self._feed, False
        while True:
            if self._deleted:
                raise Deleted
            if self._behind:
                self._behind = False  # From here on the backlog continues `live`.
                until, live = feed.position, feed.live()
                if synced:
                    yield [e.Rewind()]
                while self._position < until:
                    yield await self._page(until)
                yield live if synced else [*live, e.Synced()]
                synced = True
            elif self._backlog:
                batch, self._backlog, self._position = self._backlog, [], feed.position
                yield batch if len(batch) == 1 else list(_text_joined(batch))
            elif self._finishing:
                return
            else:
                self.waiter = asyncio.get_running_loop().create_future()
                await self.waiter

    async def _page(self, until: int) -> list[e.Event]:
        feed = self._feed
        rows = await feed.store.shown(feed.key, self._position, until, _PAGE)
        if not rows or self._deleted or feed.incarnation is None:
            raise Deleted
        self._position = rows[-1][0]
        events = compact(event for _, shown in rows for event in _decode(shown))
        return [*events, e.Checkpoint(cursor(feed.incarnation, self._position))]


def _text_joined(events: list[e.Event]) -> Iterable[e.Event]:
    for kind, group in itertools.groupby(events, type):
        run = list(group)
        yield from compact(run) if kind is e.Text else run
