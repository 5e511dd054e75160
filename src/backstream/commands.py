"""What a client can ask for, and the parser that every protocol shares."""

from typing import Annotated, Any

import msgspec

from backstream import plain
from backstream.errors import Refused

Id = Annotated[str, msgspec.Meta(min_length=1, max_length=200)]


class _Command(msgspec.Struct, frozen=True, omit_defaults=True, tag_field="type", tag=str.lower):
    pass


class Send(_Command, frozen=True):
    id: Id
    text: str
    context: dict[str, Any] | None = None
    attachments: tuple[Id, ...] = ()
    steer: bool = False


class Edit(_Command, frozen=True):
    """Replace the message `turn`, and all after it. Its attachments stay unless given."""

    id: Id
    turn: Id
    text: str
    attachments: tuple[Id, ...] | None = None


class Regenerate(_Command, frozen=True):
    id: Id
    turn: Id


class Withdraw(_Command, frozen=True):
    id: Id


class Stop(_Command, frozen=True):
    turn: Id | None = None


class Retry(_Command, frozen=True):
    turn: Id


class Decide(_Command, frozen=True):
    id: Id
    approved: bool


class Answer(_Command, frozen=True):
    id: Id
    value: Any = None
    error: str | None = None


class Prompt(_Command, frozen=True):
    """A message from the application. Clients see only `label`, and cannot send one."""

    id: Id
    text: str
    label: str = ""


ClientCommand = Send | Edit | Regenerate | Withdraw | Stop | Retry | Decide | Answer
Command = ClientCommand | Prompt


def parse(frame: bytes, max_bytes: int) -> ClientCommand:
    """Read one frame from a client. Raises `Refused`."""
    if len(frame) > max_bytes:
        raise Refused("too_large", f"The message is too long: the limit is {max_bytes:,} bytes.")
    try:
        command: ClientCommand = plain.parse(frame, ClientCommand)
    except Refused as refusal:
        if "got `null`" not in refusal.message:
            raise
        # Many languages write a field that was left out as null.
        fields = plain.parse(frame, dict[str, msgspec.Raw])
        given = {name: value for name, value in fields.items() if value != plain.NULL}
        command = plain.parse(msgspec.json.encode(given), ClientCommand)
    return command


class _Identified(msgspec.Struct):
    id: Id


def id_of(frame: bytes) -> str | None:
    """A client resends a message until it hears that id again, so a refusal must carry it."""
    try:
        return str(plain.loads(frame, _Identified, bounded=False).id)
    except ValueError:
        return None
