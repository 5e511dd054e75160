"""The client's side of the protocol: public events folded into what a person sees."""

import itertools
from collections.abc import Iterable

from msgspec.structs import replace

from backstream import events as e


class Transcript:
    """Keeps the rules under "The transcript" in `docs/protocol.md`."""

    def __init__(self) -> None:
        self.cursor: str | None = None
        self.queue: dict[str, e.Queued] = {}
        self._items: list[e.Event] = []
        self._unfolded: list[e.Event] = []  # Folded when read, so that a delta costs one append.
        self._places: dict[tuple[str, str], int] = {}
        # The last checkpoint's list is the first `_kept` items, and then `_changed`.
        self._kept = 0
        self._changed: list[e.Event] = []

    @property
    def items(self) -> list[e.Event]:
        """A copy, which later events leave as it is."""
        return self._folded().copy()

    @property
    def text(self) -> str:
        """All that Claude said."""
        return "".join(item.text for item in self.items if isinstance(item, e.Text))

    @property
    def answer(self) -> str:
        """What Claude said after its last step."""
        steps = e.User | e.Activity | e.Card
        last = itertools.takewhile(lambda item: not isinstance(item, steps), reversed(self.items))
        return "".join(item.text for item in reversed(list(last)) if isinstance(item, e.Text))

    def apply(self, event: e.Event) -> None:
        match event:
            case e.Checkpoint():
                self.cursor, self._kept, self._changed = event.cursor, len(self._folded()), []
            case e.Hello(resumed=False):
                self.cursor, self._kept, self._changed = None, 0, []
                self._rewind()
            case e.Hello() | e.Rewind():
                self._rewind()
            case e.Queued():
                self.queue[event.id] = event
            case e.Withdrawn():
                self.queue.pop(event.id, None)
            case e.Truncate():
                for index in reversed(range(len(items := self._folded()))):
                    if isinstance(item := items[index], e.User) and item.id == event.turn:
                        self._splice(index, len(items))
                        break
            case e.Retrying():
                if (items := self._folded()) and isinstance(items[-1], e.Done):
                    self._splice(len(items) - 1, len(items))
            case e.Synced() | e.Error() | e.Ping():
                pass
            case _:
                if isinstance(event, e.User):
                    self.queue.pop(event.id, None)
                self._unfolded.append(event)

    def _folded(self) -> list[e.Event]:
        items, events, self._unfolded = self._items, compact(self._unfolded), []
        for event in events:
            place = len(items)
            if isinstance(event, e.Activity | e.Card):
                place = self._places.get((event.type, event.id), place)
            elif isinstance(event, e.Text | e.Thinking) and items and items[-1].type == event.type:
                place, [event] = place - 1, compact([items[-1], event])
            self._splice(place, place + 1, event)
        return items

    def _splice(self, start: int, end: int, *new: e.Event) -> None:
        if start < self._kept:
            self._changed[:0], self._kept = self._items[start : self._kept], start
        for item in self._items[start:end]:
            if isinstance(item, e.Activity | e.Card):
                del self._places[item.type, item.id]
        self._items[start:end] = new
        for place, item in enumerate(new, start):
            if isinstance(item, e.Activity | e.Card):
                self._places[item.type, item.id] = place

    def _rewind(self) -> None:
        self.queue, self._unfolded = {}, []
        self._splice(self._kept, len(self._items), *self._changed)
        for place in self._places.values():
            if isinstance(item := self._items[place], e.Activity) and item.progress is not None:
                self._items[place] = replace(item, progress=None)


def compact(events: Iterable[e.Event]) -> list[e.Event]:
    """Fewer events with the same effect: text joined, and activities in their last state."""
    items: list[e.Event] = []
    places: dict[tuple[str, str], int] = {}
    pieces: dict[int, tuple[type[e.Text | e.Thinking], list[str]]] = {}
    for event in events:
        if isinstance(event, e.Text | e.Thinking):
            if not items or type(items[-1]) is not type(event):
                pieces[len(items)] = (type(event), [])
                items.append(event)
            pieces[len(items) - 1][1].append(event.text)
        elif isinstance(event, e.Activity | e.Card):
            place = places.setdefault((event.type, event.id), len(items))
            items[place : place + 1] = [event]
        else:
            items.append(event)
    for place, (kind, texts) in pieces.items():
        if len(texts) > 1:
            items[place] = kind("".join(texts))
    return items
