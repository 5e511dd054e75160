"""What agents share on one event loop: open stores, connections to Claude, and toolsets.

A mounted app gets no lifespan and a script has none, so one task holds all this, and closes it when
the loop cancels its last tasks.
"""

import asyncio
import contextvars
import importlib
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakKeyDictionary

from backstream import threads
from backstream.conversation.host import Setup
from backstream.conversation.node import Node
from backstream.errors import ConfigError
from backstream.tools.tool import Tool, Toolset

if TYPE_CHECKING:
    from backstream.claude.client import Claude


class Seat(NamedTuple):
    """One agent's use of one store."""

    url: str
    name: str
    setup: Setup


_by_loop: dict[asyncio.AbstractEventLoop, "Resources"] = {}


class Resources:
    def __init__(self) -> None:
        self.preparing_files = asyncio.Semaphore(2)  # A decoded photo takes hundreds of megabytes.
        self._nodes: dict[str, Node] = {}
        self._seats: dict[Seat, int] = {}
        # Weak, for programs that make an agent for each request.
        self._claudes: WeakKeyDictionary[Setup, Claude] = WeakKeyDictionary()
        self._toolsets: dict[int, Toolset] = {}
        self._lock = asyncio.Lock()
        self._keeper: asyncio.Task[None] | None = None

    @classmethod
    def here(cls) -> "Resources":
        loop = asyncio.get_running_loop()
        if loop not in _by_loop:
            _by_loop[loop] = cls()
        return _by_loop[loop]

    async def join(self, seat: Seat) -> Node:
        """Raises `ConfigError` or `StoreError`."""
        async with self._lock:
            _by_loop[asyncio.get_running_loop()] = self
            if self._keeper is None:
                self._keeper = asyncio.create_task(self._keep(), context=contextvars.Context())
                await asyncio.sleep(0)  # A task that is cancelled before it starts runs nothing.
            for other in [other for each in list(_by_loop.values()) for other in list(each._seats)]:
                if (other.url, other.name) == (seat.url, seat.name) and other != seat:
                    message = f"Two agents are named {seat.name!r} on one store."
                    raise ConfigError(f"{message} Give each its own name=.")
            if seat.url not in self._nodes:
                self._nodes[seat.url] = await Node.open(seat.url)
            self._seats[seat] = self._seats.get(seat, 0) + 1
            self._toolsets |= _toolsets(seat.setup.family())
            return self._nodes[seat.url]

    def leave(self, seat: Seat) -> None:
        """All stays open for the next user, until `close_unused` or the end of the loop."""
        if (count := self._seats.pop(seat, 0)) > 1:
            self._seats[seat] = count - 1

    async def claude(self, setup: Setup) -> "Claude":
        if setup not in self._claudes:
            # The SDK takes seconds to import, which must not stall other work on this loop.
            await threads.call(importlib.import_module, "backstream.claude.client")
            if setup not in self._claudes:
                self._claudes[setup] = setup.make_claude()
        return self._claudes[setup]

    async def close_unused(self) -> None:
        async with self._lock:
            for url in self._nodes.keys() - {seat.url for seat in self._seats}:
                await self._nodes.pop(url).close()
            used = {setup for seat in self._seats for setup in seat.setup.family()}
            for setup in set(self._claudes) - used:
                await self._claudes.pop(setup).aclose()
            for id in self._toolsets.keys() - _toolsets(used):
                await self._toolsets.pop(id).aclose()
            if self._seats:
                return
            _by_loop.pop(asyncio.get_running_loop(), None)
            keeper, self._keeper = self._keeper, None
            if keeper and keeper is not asyncio.current_task():
                keeper.cancel()
                await asyncio.wait([keeper])

    async def _keep(self) -> None:
        try:
            await asyncio.Future()
        except asyncio.CancelledError:
            if self._keeper is asyncio.current_task():
                self._seats.clear()
                await self.close_unused()
            raise


def _toolsets(setups: Iterable[Setup]) -> dict[int, Toolset]:
    entries = (entry for setup in setups for entry in setup.tools)
    return {id(entry): entry for entry in entries if not isinstance(entry, Tool | dict)}
