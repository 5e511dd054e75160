"""The little that is believed of a posted history, and the commands that it stands for."""

import base64
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote_to_bytes

import msgspec

from backstream import commands as c
from backstream import threads
from backstream.errors import Refused
from backstream.limits import Limits
from backstream.server.frontends.turns import History, Turn, client_id, revised
from backstream.server.visit import Visit

_MAX_ID = 190  # Less than a command's, which leaves room for `revised`.
Begin = c.Send | c.Edit | c.Regenerate | c.Retry
Readings = Iterable[c.Decide | c.Answer]  # Of one answer. The first that fits counts.

# Both clients post all their messages. Only the last are built, and the rest stay `Raw`.
FEW = msgspec.Meta(max_length=200_000)

_STORED = re.compile(r"/files/([0-9a-f]{64})\Z")


def max_body_bytes(limits: Limits) -> int:
    """By default these clients post every message again, with its files in base64."""
    return limits.max_frame_bytes + 2 * limits.max_file_bytes


def checked_id(id: str) -> str:
    if not 0 < len(id) <= _MAX_ID:
        raise Refused("bad_request", f"A message's `id` must have 1 to {_MAX_ID} characters.")
    return id


@dataclass
class Message:
    id: str
    texts: list[str] = field(default_factory=list)
    files: list[tuple[str, str]] = field(default_factory=list)  # Names and URLs.
    context: Any = None
    replace: bool = False  # Edit or regenerate, if the conversation has this message already.

    async def command(self, visit: Visit, history: History) -> Begin | None:
        """None if the message has been heard before. Raises `Refused`."""
        turn = history.find(self.id)
        if (turn and not self.replace) or self.id in history.transcript.queue:
            return None
        if not turn and self.id in history.seen:
            raise Refused("conflict", "That message was changed elsewhere. Please reload.")
        if turn and client_id(turn.message.id) != self.id:
            message = "That message joined an answer under way. Change the one that began it."
            raise Refused("conflict", message)
        text = "\n\n".join(self.texts)
        if len(text.encode()) > (limit := visit.limits.max_frame_bytes):
            raise Refused("too_large", f"The message is too long: the limit is {limit:,} bytes.")
        if len(self.files) > (limit := visit.limits.max_files_per_message):
            raise Refused("too_large", f"A message can have {limit} files at most.")
        for _ in self.files:
            visit.gate.spend(visit.user, "uploads")
        files = tuple([await _attach(visit, *file) for file in self.files])
        if turn:
            return _replacement(turn, history, text, files)
        return c.Send(
            self.id, text, self.context if isinstance(self.context, dict) else None, files
        )


@dataclass
class Posted:
    message: Message | None = None  # With none, follow the latest turn.
    answers: dict[str, Readings] = field(default_factory=dict)


def _replacement(turn: Turn, history: History, text: str, files: tuple[str, ...]) -> Begin:
    old = turn.message
    if (text, set(files)) != (old.text, {file.id for file in old.attachments}):
        return c.Edit(revised(old.id), old.id, text, files)
    # These clients have one button for both. A failed turn goes on from where it was.
    if turn.done and turn.done.reason == "error" and turn == history.latest:
        return c.Retry(old.id)
    return c.Regenerate(revised(old.id), old.id)


async def _attach(visit: Visit, name: str, url: str) -> str:
    if not url.startswith("data:"):
        if stored := _STORED.search(url):
            return stored[1]
        raise Refused("unsupported_file", "A file must be sent as data. Links are not fetched.")
    kind, _, content = url.partition(",")
    decode = base64.b64decode if kind.endswith(";base64") else unquote_to_bytes
    try:
        data = await threads.call(decode, content)
    except ValueError:
        raise Refused("bad_request", "A file's data is not valid base64.") from None
    return (await visit.service.attach(visit.conversation.key, name, data)).id
