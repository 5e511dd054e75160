"""What a store must do. It keeps bytes, and knows nothing of what they mean.

An open store is one *node*. A node that runs a turn *holds* its conversation, and no other node
can append to it until the holder lets go or dies.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import msgspec

from backstream.errors import BackstreamError, ConfigError
from backstream.events import Attachment

FORMAT_VERSION = 1
UNSENT_FILE_S = 86_400


def check_version(version: int, store: str) -> None:
    if version > FORMAT_VERSION:
        raise ConfigError(f"{store} has format {version}, from a newer Backstream. Upgrade to it.")


class Conflict(BackstreamError):
    """The journal has moved on, was deleted, or is held by another live node."""


class Key(NamedTuple):
    """A sub-agent's conversation is named `PARENT/CALL`, which no client can spell."""

    agent: str
    user: str
    conversation: str


class Head(msgspec.Struct, frozen=True):
    """Where a journal stands. Records are numbered from 1."""

    incarnation: str  # Tells a conversation from a deleted one of the same name.
    length: int
    shown: int  # The number of the last record with public events.
    holder: str | None  # The live node that holds it.
    due: float | None  # When a node should pick it up, in Unix time. None: nothing is left to do.


class Entry(NamedTuple):
    """Both are JSON on one line."""

    record: bytes  # Private.
    shown: bytes | None  # Public: the events that this record adds to the transcript.


class Append(msgspec.Struct, frozen=True):
    key: Key
    incarnation: str
    start: int  # The journal's length before. With 0 the conversation is created.
    entries: Sequence[Entry]
    hold: bool  # Whether this node holds the conversation afterwards.
    due: float | None
    title: str  # Used only on creation.
    files: Sequence[str]  # Uploads that are now part of a message, and no longer expire.


class Summary(msgspec.Struct, frozen=True):
    id: str
    title: str
    updated: float


class Listener(Protocol):
    """Hears other nodes, on the event loop that opened the store."""

    def changed(self, key: Key) -> None:
        """Another node appended to a journal that it did not hold before, or one was deleted."""

    def received(self, payload: bytes) -> None:
        """Another node called `tell`."""

    def missed(self) -> None:
        """Some calls to `changed` or `received` may have been lost."""


class Store(Protocol):
    """Every coroutine raises `StoreError` if the database fails, and is safe to cancel."""

    node: str

    async def head(self, key: Key) -> Head | None: ...

    async def append(self, append: Append) -> None:
        """Write all or nothing, synced to disk, in the order of the calls.

        Raises `Conflict` unless the journal has this incarnation and length, and no other live
        node holds it. That check is the fence. Repeating an append that did succeed succeeds, so
        one whose outcome was lost can be tried again. A sub-agent's conversation can be created
        only while its parent exists.
        """

    async def records(self, key: Key, until: int) -> list[bytes]:
        """The private records 1 to `until`."""

    async def shown(self, key: Key, after: int, until: int, limit: int) -> list[tuple[int, bytes]]:
        """Up to `limit` numbered lists of public events, with `after` < number <= `until`."""

    async def due(self, agent: str, now: float) -> list[Key]:
        """The conversations that are due, unless another live node holds them."""

    async def summaries(
        self, agent: str, user: str, before: float | None, limit: int
    ) -> list[Summary]:
        """A user's conversations, last updated first, without those of sub-agents."""

    async def rename(self, key: Key, title: str) -> bool: ...

    async def delete(self, agent: str, user: str, conversation: str | None) -> list[Key]:
        """Remove one conversation or all of a user's, with their sub-agents' and their files."""

    async def expire(self, agent: str, before: float | None) -> list[Key]:
        """Remove uploads unsent for `UNSENT_FILE_S`, and idle conversations older than `before`."""

    async def put_file(self, key: Key, file: Attachment, data: bytes) -> None:
        """Keep an upload. The conversation need not exist yet, and a repeat changes nothing."""

    async def file(self, key: Key, id: str) -> Attachment | None: ...

    async def file_data(self, key: Key, id: str) -> bytes | None: ...

    def tell(self, node: str, payload: bytes) -> None:
        """Send UTF-8 text of any size to another node. It arrives in order, or not at all."""

    async def has_successor(self, agent: str) -> bool:
        """Whether another live process asks for this agent's `due` conversations.

        A node that calls this is leaving, and no longer counts as one.
        """

    async def check(self) -> None:
        """Raise `StoreError` unless the store can take writes now."""

    async def close(self) -> None:
        """Finish the writes under way and leave. Others may take what this node still holds."""
