"""What a client has of one answer, and the difference that brings it up to date."""

from abc import ABC, abstractmethod
from typing import Any

from msgspec.structs import replace

from backstream import events as e
from backstream.server.frontends.turns import History, Part, Turn, status

Chunk = dict[str, Any]
Words = e.Text | e.Thinking


class Writer(ABC):
    """A protocol says how to spell each change. The chunks collect in `out`."""

    def __init__(self, history: History) -> None:
        self.history = history
        self.out: list[Chunk] = []
        self.shown: list[Part] = []
        self._open: tuple[int, Words] | None = None
        self._delta: Chunk = {}
        self._pieces: list[str] = []  # Sent, and not yet in `shown`.

    def emit(self, type: str, **fields: Any) -> None:
        """Both protocols' clients fail on a null where a field is optional."""
        self.out.append({"type": type, **{k: v for k, v in fields.items() if v is not None}})

    def extend(self, event: e.Event) -> Chunk | None:
        """The chunk for an event that only adds to the open part. This runs for every delta."""
        if self._open and isinstance(event, type(self._open[1])):
            self._pieces.append(event.text)
            return {**self._delta, "delta": event.text}
        return None

    def show(self, turn: Turn) -> None:
        """Raises `Refused` if the client has something that it cannot be made to drop."""
        if self._open and self._pieces:
            index, words = self._open
            self.shown[index] = words = replace(words, text=words.text + "".join(self._pieces))
            self._open, self._pieces = (index, words), []
        kept = 0
        for old, new in zip(self.shown, turn.parts, strict=False):
            if not _continues(old, new):
                break
            kept += 1
        if kept < len(self.shown):
            self.close()
            self.retract(turn, kept)
        for index, part in enumerate(turn.parts):
            before = self.shown[index] if index < len(self.shown) else None
            if part != before and _looks(part) != _looks(before):
                self._change(turn, index, part, before)
            self.shown[index : index + 1] = [part]

    def _change(self, turn: Turn, index: int, part: Part, before: Part | None) -> None:
        if isinstance(part, Words):
            if not self._open or self._open[0] != index:
                self.close()
                self._delta = self.open_words(turn, index)
            self._open = index, part
            sent = len(before.text) if isinstance(before, Words) else 0
            self.out.append({**self._delta, "delta": part.text[sent:]})
        else:
            interrupts = not isinstance(part, e.Source) or isinstance(self._words, e.Thinking)
            if before is None and interrupts:
                self.close()
            self.put(turn, index, before)

    @property
    def _words(self) -> Words | None:
        return self._open and self._open[1]

    def close(self) -> None:
        if self._words:
            self.close_words(self._words, self._delta)
            self._open = None

    @abstractmethod
    def choose(self, named: Turn | None) -> Turn | None:
        """The turn to follow for a request that begins none, given that of its message."""

    @abstractmethod
    def idle(self) -> None:
        """The whole response, if there is no turn to follow."""

    @abstractmethod
    def start(self, id: str) -> None:
        """Open the response for the message that the client calls `id`."""

    @abstractmethod
    def join(self, turn: Turn, answered: set[str]) -> None:
        """Before the first `show`: make `shown` agree with what the client already has."""

    @abstractmethod
    def open_words(self, turn: Turn, index: int) -> Chunk:
        """Returns what each of its deltas carries."""

    @abstractmethod
    def close_words(self, words: Words, delta: Chunk) -> None: ...

    @abstractmethod
    def put(self, turn: Turn, index: int, before: Part | None) -> None:
        """Add or replace a part that is not words."""

    @abstractmethod
    def retract(self, turn: Turn, kept: int) -> None:
        """Take back all but the first parts, or more, and keep `shown` true."""

    @abstractmethod
    def pause(self, questions: list[e.Activity]) -> None:
        """End the response with questions. Their answers come in the next request."""

    @abstractmethod
    def finish(self, turn: Turn, done: e.Done) -> None: ...

    @abstractmethod
    def fail(self, code: str, message: str) -> None: ...


def outdated(row: e.Activity) -> e.Activity:
    """Stands in `shown` for a row that the client has in an unknown state."""
    return e.Activity(row.id, "running", "")


def _looks(part: Part | None) -> object:
    return status(part) if isinstance(part, e.Activity) else part


def _continues(old: Part, new: Part) -> bool:
    if isinstance(old, Words):
        return isinstance(new, type(old)) and new.text.startswith(old.text)
    if isinstance(old, e.Activity | e.Card):
        return isinstance(new, type(old)) and new.id == old.id
    return old == new
