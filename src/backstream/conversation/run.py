"""One turn at work on this node: what its steps share."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

from backstream.conversation.hooks import HookName, HookQueue
from backstream.conversation.host import Host
from backstream.conversation.journal import Journal
from backstream.conversation.state import Turn
from backstream.records import Accepted, Ended
from backstream.tools.context import Context, Message
from backstream.tools.tool import Tool

FAILED = "Something went wrong on our side. Please try again."


def public_message(record: Accepted) -> Message:
    return Message(record.id, record.text, record.context or {}, record.attachments)


class Run:
    def __init__(self, host: Host, journal: Journal, turn: Turn, hooks: HookQueue) -> None:
        self.host = host
        self.setup = host.setup
        self.limits = host.setup.limits
        self.journal = journal
        self.state = journal.state
        self.feed = journal.feed
        self.key = key = journal.feed.key
        self.turn = turn
        conversation = key.conversation.partition("/")[0]
        self.ctx: Context[Any] = Context(key.user, conversation, None, public_message(turn.message))
        self.tools: dict[str, Tool] = {}
        self.model: str = host.setup.params["model"]
        self.hooks = hooks
        self.verdict: Ended | None = None  # An ending that the journal does not already imply.
        self.interrupted: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.over = asyncio.Event()
        self._scope: asyncio.Timeout | None = None

    @property
    def leaving(self) -> bool:
        return self.host.root.phase == "leaving"

    def fail(self, message: str = FAILED) -> None:
        self.verdict = Ended("error", message)

    def tell(self, name: HookName, news: object, ctx: Context[Any] | None = None) -> None:
        self.hooks.tell(self.host.hooks(name), ctx or self.ctx, news)

    def interrupt(self) -> None:
        """The turn is stopping, or the node is leaving."""
        if not self.interrupted.done():
            self.interrupted.set_result(None)
            self.journal.wake()
            if self._scope:
                self._scope.reschedule(0)

    @contextlib.asynccontextmanager
    async def interruptible(self) -> AsyncIterator[None]:
        """Cancel the block at an interruption, and carry on after it."""
        try:
            async with asyncio.timeout(0 if self.interrupted.done() else None) as scope:
                self._scope = scope
                yield
        except TimeoutError:
            if not scope.expired():
                raise
        finally:
            self._scope = None
