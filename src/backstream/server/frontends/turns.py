"""The public transcript as these clients hold it: a message, then the parts of its answer."""

import re
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from starlette.requests import HTTPConnection

from backstream import events as e
from backstream.server.visit import Visit, replay
from backstream.transcript import Transcript

Part = e.Text | e.Thinking | e.Activity | e.Card | e.Source | e.User

ASK = "~ask"  # After a question's id, it names the call that the client is to answer.

_REVISION = re.compile(r"~[0-9a-f]{8}\Z")


def revised(id: str) -> str:
    """An edited message needs a new id here, while the client goes on using its old one."""
    return f"{client_id(id)}~{secrets.token_hex(4)}"


def client_id(id: str) -> str:
    return _REVISION.sub("", id)


def is_open(part: Part) -> bool:
    return isinstance(part, e.Activity) and part.state in ("running", "waiting")


def status(row: e.Activity) -> dict[str, Any]:
    """What a client shows of an activity. A browser tool waits for no person."""
    state = "running" if row.ask and row.ask.tool else row.state
    extras = {"progress": row.progress, "approved": row.approved, "answer": row.answer}
    return {"state": state, "label": row.label} | {k: v for k, v in extras.items() if v is not None}


@dataclass
class Turn:
    message: e.User
    parts: list[Part] = field(default_factory=list)
    durable: int = 0  # No rewind removes one of the first so many parts.
    done: e.Done | None = None

    @property
    def waiting(self) -> list[e.Activity]:
        return [it for it in self.parts if isinstance(it, e.Activity) and it.state == "waiting"]

    def add(self, item: e.Event) -> None:
        parts = self.parts
        if isinstance(item, e.Done):
            self.done = item
        elif isinstance(item, e.Text):
            # Each part is a paragraph to these clients, so sources wait for the end of theirs.
            last = len(parts) - 1
            while last >= 0 and isinstance(parts[last], e.Source):
                last -= 1
            if last >= 0 and isinstance(before := parts[last], e.Text):
                parts[last] = e.Text(before.text + item.text)
            else:
                parts.append(item)
        elif isinstance(item, Part) and not (isinstance(item, e.Source) and item in parts):
            parts.append(item)


class History:
    def __init__(self, visit: Visit, connection: HTTPConnection) -> None:
        self.clear()
        mount = connection.scope.get("root_path", "")
        self._files = f"{mount}/conversations/{visit.conversation.key.conversation}/files/"

    def clear(self) -> None:
        self.transcript = Transcript()
        self.synced = False
        self.seen: set[str] = set()  # Every message, also those since replaced or withdrawn.
        self._durable = 0

    @classmethod
    async def read(cls, visit: Visit, connection: HTTPConnection) -> "History":
        history = cls(visit, connection)
        await replay(visit.conversation, history.apply)
        return history

    def apply(self, event: e.Event) -> None:
        self.transcript.apply(event)
        if isinstance(event, e.Checkpoint):
            self._durable = len(self.transcript.items)
        elif isinstance(event, e.User | e.Withdrawn):
            self.seen.add(event.id)
        elif isinstance(event, e.Synced):
            self.synced = True

    def turns(self) -> Iterator[Turn]:
        """The latest first, so that following it costs nothing for those before."""
        items = self.transcript.items
        end = len(items)
        for start in reversed(range(end)):
            if isinstance(message := items[start], e.User) and not message.steered:
                turn = Turn(message)
                for index in range(start + 1, end):
                    turn.add(items[index])
                    if index < self._durable:
                        turn.durable = len(turn.parts)
                yield turn
                end = start

    @property
    def latest(self) -> Turn | None:
        return next(self.turns(), None)

    def find(self, id: str) -> Turn | None:
        """The turn of the message that a client calls `id`."""
        for item in reversed(self.transcript.items):
            if isinstance(item, e.User) and client_id(item.id) == id:
                return next(it for it in self.turns() if item is it.message or item in it.parts)
        return None

    def url(self, file: e.Attachment) -> str:
        return self._files + file.id
