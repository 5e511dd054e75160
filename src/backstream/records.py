"""The journal's records: the private truth of a conversation, one record per step.

These are a stored format. A change that old records cannot be read under needs a new
`FORMAT_VERSION` and a migration.
"""

import time
from typing import Any, Literal

import msgspec

from backstream.events import Activity, Ask, Attachment, Card, Reason, State

Block = dict[str, Any]  # A content block, as the API spells it.


class _Record(
    msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, tag_field="type", tag=str.lower
):
    at: float = msgspec.field(default_factory=time.time)


class Accepted(_Record, frozen=True):
    """A message was stored."""

    id: str
    text: str
    context: dict[str, Any] | None = None
    attachments: tuple[Attachment, ...] = ()
    steer: bool = False
    replaces: str | None = None
    label: str | None = None  # Set if the application sent it: all that clients see of it.
    queued: bool = False
    own_deps: bool = False  # `agent.stream` sent it, with deps that are not for clients' messages.


class Withdrew(_Record, frozen=True):
    id: str


class Began(_Record, frozen=True):
    """A message got its turn."""

    id: str


class Joined(_Record, frozen=True):
    """A message joined the running turn."""

    id: str


class Configured(_Record, frozen=True):
    """The prompt or the tool list changed. Each is JSON, and is left out if it stayed the same."""

    system: msgspec.Raw = msgspec.Raw()
    tools: msgspec.Raw = msgspec.Raw()


class Noted(_Record, frozen=True):
    """Backstream told Claude something."""

    text: str


class Repaired(_Record, frozen=True):
    """Part of the history is left out from now on; see `claude/repairs.py`."""

    name: str
    start: int = 0


class Attempted(_Record, frozen=True):
    """A request failed. Only operators read this."""

    model: str
    error: str
    request_id: str | None
    usage: dict[str, Any]
    seconds: float


class Call(msgspec.Struct, frozen=True, omit_defaults=True):
    """What the journal adds to a `tool_use` block."""

    id: str
    row: str  # The id of its activity.
    label: str | None  # None if it is hidden.
    problem: str | None = None  # Why it must not run.


class Responded(_Record, frozen=True):
    """A response ended. Its `stop_reason` is the API's, or `stopped`."""

    blocks: list[Block]
    stop_reason: str
    model: str
    request_id: str | None
    usage: dict[str, Any]
    seconds: float
    calls: tuple[Call, ...] = ()
    server_rows: dict[str, Activity] = {}  # Server tools still running, by their block's id.
    container: str | None = None
    category: str | None = None  # Of a refusal.


class Asked(_Record, frozen=True):
    """A call waits for the person or their browser."""

    id: str
    call: str
    kind: Literal["approval", "question", "browser"]
    label: str
    expires: float
    ask: Ask | None = None
    schema: dict[str, Any] | None = None  # What a valid answer looks like.


class Answered(_Record, frozen=True):
    id: str
    value: Any = None
    declined: str | None = None  # Why there is no value, in words for Claude.


class Started(_Record, frozen=True):
    """A call is about to run. This is on disk before it does."""

    call: str
    effects: bool
    repeatable: bool


class Showed(_Record, frozen=True):
    card: Card


class Finished(_Record, frozen=True):
    call: str
    state: State
    content: str | list[Block]
    show_sources: bool = False


class Stopped(_Record, frozen=True):
    """Someone asked the turn to stop."""


class Ended(_Record, frozen=True):
    reason: Reason
    message: str | None = None


class Retried(_Record, frozen=True):
    pass


class Paused(_Record, frozen=True):
    """The node let go of unfinished work, which is due again at `until`."""

    until: float


class Resumed(_Record, frozen=True):
    """A node picked up unfinished work."""

    crashed: bool
    too_old: bool = False


Record = (
    Accepted
    | Withdrew
    | Began
    | Joined
    | Configured
    | Noted
    | Repaired
    | Attempted
    | Responded
    | Asked
    | Answered
    | Started
    | Showed
    | Finished
    | Stopped
    | Ended
    | Retried
    | Paused
    | Resumed
)

decode = msgspec.json.Decoder(Record).decode
