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
        self._saved: list[e.Event] = []
        self._items: list[e.Event] = []
        self._unfolded: list[e.Event] = []  # Folded when read, so that a delta costs one append.

    @property
    def items(self) -> list[e.Event]:
        if self._unfolded:
            self._items = compact([*self._items, *self._unfolded])
            self._unfolded = []
        return self._items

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
                self.cursor, self._saved = event.cursor, self.items
            case e.Hello(resumed=False):
                self.cursor, self._saved = None, []
                self._rewind()
            case e.Hello() | e.Rewind():
                self._rewind()
            case e.Queued():
                self.queue[event.id] = event
            case e.Withdrawn():
                self.queue.pop(event.id, None)
            case e.Truncate():
                items = self.items
                for index, item in enumerate(items):
                    if isinstance(item, e.User) and item.id == event.turn:
                        self._items = items[:index]
            case e.Retrying():
                if self.items and isinstance(self._items[-1], e.Done):
                    self._items = self._items[:-1]
            case e.Synced() | e.Error() | e.Ping():
                pass
            case _:
                if isinstance(event, e.User):
                    self.queue.pop(event.id, None)
                self._unfolded.append(event)

    def _rewind(self) -> None:
        self.queue = {}
        self._unfolded = []
        self._items = [
            replace(item, progress=None) if isinstance(item, e.Activity) else item
            for item in self._saved
        ]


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
