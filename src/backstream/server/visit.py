"""One client's stay in one conversation, whatever its protocol."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from starlette.requests import HTTPConnection

from backstream import events as e
from backstream.commands import Command
from backstream.conversation.conversation import Conversation
from backstream.conversation.feed import Viewer
from backstream.conversation.service import Service
from backstream.errors import BackstreamError, Refused
from backstream.server.access import Gate


class Stalled(BackstreamError):
    """The client has stopped reading."""


class Visit:
    def __init__(
        self, gate: Gate, connection: HTTPConnection, service: Service, conversation: Conversation
    ) -> None:
        self.conversation = conversation
        self.user = conversation.key.user
        self.limits = service.setup.limits
        self.service = service
        self.gate = gate
        self._connection = connection
        self._writing_since: float | None = None
        self._dismissed = asyncio.Event()

    def dismiss(self) -> None:
        """End `stream`, so that the client resumes elsewhere."""
        self._dismissed.set()

    async def submit(self, command: Command) -> None:
        """Returns once the command's effect is durable. Raises `Refused`."""
        self.gate.spend(self.user, "commands")
        await self.conversation.submit(command, self.service)

    async def stream(
        self,
        viewer: Viewer,
        write: Callable[[list[e.Event]], Awaitable[bool | None]],
        read: Coroutine[Any, Any, None],
    ) -> None:
        """Give events and heartbeats to `write`, until it returns True or `read` ends.

        Raises `Refused` if `auth` no longer agrees or the server is leaving. Also raises
        `Stalled`, `Deleted` or `StoreError`.
        """
        work = (self._write(viewer, write), self._watch_over(viewer), read)
        tasks = [asyncio.create_task(each) for each in work]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            # If cancelled, `gather` would raise a task's error, which anyio takes for another's.
            await asyncio.wait(tasks)
            errors = [task.exception() for task in tasks if not task.cancelled()]
        for error in filter(None, errors):
            raise error

    async def _write(
        self, viewer: Viewer, write: Callable[[list[e.Event]], Awaitable[bool | None]]
    ) -> None:
        async with contextlib.aclosing(viewer.batches()) as batches:
            async for events in batches:
                self._writing_since = time.monotonic()
                if await write(events):
                    return
                self._writing_since = None

    async def _watch_over(self, viewer: Viewer) -> None:
        limits, checked = self.limits, time.monotonic()
        tick_s = min(limits.heartbeat_s, limits.auth_recheck_s, limits.send_timeout_s)
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(tick_s):
                    await self._dismissed.wait()
                raise Refused("unavailable", "The server is restarting.")
            now = time.monotonic()
            if self._writing_since and now - self._writing_since > limits.send_timeout_s:
                raise Stalled
            viewer.push(e.Ping())
            if now - checked >= limits.auth_recheck_s:
                checked = now
                await self.gate.recheck(self._connection, self.user)


async def replay(conversation: Conversation, apply: Callable[[e.Event], None]) -> None:
    """Give `apply` what a new client would be sent. Raises `Deleted` or `StoreError`."""
    with contextlib.closing(await conversation.watch(None)) as viewer:
        viewer.finish()
        async for events in viewer.batches():
            for event in events:
                apply(event)
