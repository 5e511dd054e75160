"""Public events: all that a client can ever be sent.

None has a field for a tool's name, arguments or result, an exception or a prompt. What is not
here cannot be encoded for a client.
"""

from typing import Any, ClassVar, Literal

import msgspec

State = Literal["running", "waiting", "done", "failed", "denied", "stopped", "unknown"]
Reason = Literal["complete", "stopped", "length", "refused", "limit", "error"]


class _Data(msgspec.Struct, frozen=True, omit_defaults=True, repr_omit_defaults=True):
    pass


class Attachment(_Data, frozen=True):
    """A file that the person uploaded."""

    id: str
    name: str
    media_type: str
    size: int


class Ask(_Data, frozen=True):
    """What a waiting activity needs, when that is a value and not a yes or no."""

    id: str
    schema: dict[str, Any] | None = None
    tool: str | None = None  # A tool that the application declared to run in the browser.
    input: dict[str, Any] | None = None
    runner: str | None = None

    @property
    def is_claim(self) -> bool:
        """Whether a page is to claim a browser tool's call, before it gets the input."""
        return self.tool is not None and self.input is None


class _Event(_Data, frozen=True, tag_field="type", tag=str.lower):
    pass


class Hello(_Event, frozen=True):
    type: ClassVar[Literal["hello"]] = "hello"
    conversation: str
    resumed: bool
    heartbeat_s: float | None = None
    max_frame_bytes: int | None = None


class Synced(_Event, frozen=True):
    type: ClassVar[Literal["synced"]] = "synced"


class User(_Event, frozen=True):
    type: ClassVar[Literal["user"]] = "user"
    id: str
    text: str
    attachments: tuple[Attachment, ...] = ()
    origin: Literal["server"] | None = None
    steered: bool = False


class Queued(_Event, frozen=True):
    type: ClassVar[Literal["queued"]] = "queued"
    id: str
    text: str
    attachments: tuple[Attachment, ...] = ()
    origin: Literal["server"] | None = None


class Withdrawn(_Event, frozen=True):
    type: ClassVar[Literal["withdrawn"]] = "withdrawn"
    id: str


class Truncate(_Event, frozen=True):
    type: ClassVar[Literal["truncate"]] = "truncate"
    turn: str


class Retrying(_Event, frozen=True):
    type: ClassVar[Literal["retrying"]] = "retrying"
    turn: str


class Text(_Event, frozen=True, gc=False):
    type: ClassVar[Literal["text"]] = "text"
    text: str


class Thinking(_Event, frozen=True, gc=False):
    type: ClassVar[Literal["thinking"]] = "thinking"
    text: str


class Activity(_Event, frozen=True):
    type: ClassVar[Literal["activity"]] = "activity"
    id: str
    state: State
    label: str
    progress: str | None = None
    ask: Ask | None = None
    approved: str | None = None  # The question that the person said yes to.
    answer: str | None = None

    @property
    def question_id(self) -> str:
        """The id that a `decide` or an `answer` gives."""
        return self.ask.id if self.ask else self.id


class Card(_Event, frozen=True):
    type: ClassVar[Literal["card"]] = "card"
    id: str
    name: str
    data: Any


class Source(_Event, frozen=True):
    type: ClassVar[Literal["source"]] = "source"
    title: str
    url: str | None = None


class Checkpoint(_Event, frozen=True):
    type: ClassVar[Literal["checkpoint"]] = "checkpoint"
    cursor: str


class Rewind(_Event, frozen=True):
    type: ClassVar[Literal["rewind"]] = "rewind"


class Done(_Event, frozen=True):
    type: ClassVar[Literal["done"]] = "done"
    reason: Reason
    message: str | None = None


class Error(_Event, frozen=True):
    type: ClassVar[Literal["error"]] = "error"
    code: str
    message: str
    id: str | None = None


class Ping(_Event, frozen=True):
    type: ClassVar[Literal["ping"]] = "ping"


Event = (
    Hello
    | Synced
    | User
    | Queued
    | Withdrawn
    | Truncate
    | Retrying
    | Text
    | Thinking
    | Activity
    | Card
    | Source
    | Checkpoint
    | Rewind
    | Done
    | Error
    | Ping
)
