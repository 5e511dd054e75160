"""What agents share on one event loop: open stores, connections to Claude, and toolsets.

A mounted app gets no lifespan and a script has none, so one task holds all this, and closes it when
the loop cancels its last tasks.
"""

import asyncio
import contextlib
import contextvars
import importlib
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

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
        self._names: dict[tuple[str, str], Setup] = {}  # The last to use each, on each store.
        self._claudes: dict[Setup, Claude] = {}
        self._needed = 0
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
            self._claim(seat)
            if seat.url not in self._nodes:
                self._nodes[seat.url] = await Node.open(seat.url)
            self._seats[seat] = self._seats.get(seat, 0) + 1
            self._toolsets |= _toolsets(seat.setup.family())
            return self._nodes[seat.url]

    def _claim(self, seat: Seat) -> None:
        """A name stays taken while its agent exists, or another would read its conversations."""
        place = seat.url, seat.name
        for each in list(_by_loop.values()):
            other = each._names.get(place, seat.setup)
            if other is not seat.setup and (other.owner() or Seat(*place, other) in each._seats):
                message = f"Two agents are named {seat.name!r} on one store."
                raise ConfigError(f"{message} Give each its own name=.")
        self._names[place] = seat.setup

    @contextlib.contextmanager
    def kept_open(self) -> Iterator[None]:
        """For last writes, which the end of the loop waits a moment for."""
        self._needed += 1
        try:
            yield
        finally:
            self._needed -= 1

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
                # Some programs make an agent for each request.
                await self._release(lambda other: other.owner() is None)
        return self._claudes[setup]

    async def _release(self, chosen: Callable[[Setup], bool]) -> set[Setup]:
        """Let go of the chosen agents, unless they are in use. Returns those that are."""
        used = {setup for seat in self._seats for setup in seat.setup.family()}
        unused = set(filter(chosen, {*self._claudes, *self._names.values()} - used))
        self._names = {place: it for place, it in self._names.items() if it not in unused}
        for claude in [self._claudes.pop(setup) for setup in unused if setup in self._claudes]:
            await claude.aclose()
        return used

    async def close_unused(self) -> None:
        async with self._lock:
            for url in self._nodes.keys() - {seat.url for seat in self._seats}:
                await self._nodes.pop(url).close()
            used = await self._release(lambda setup: True)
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
                for _ in range(200):
                    await asyncio.sleep(0.01 if self._needed else 0)
                    if not self._needed:
                        break
                self._seats.clear()
                await self.close_unused()
            raise


def _toolsets(setups: Iterable[Setup]) -> dict[int, Toolset]:
    entries = (entry for setup in setups for entry in setup.tools)
    return {id(entry): entry for entry in entries if not isinstance(entry, Tool | dict)}
