"""What every route shares: the gate, and the agent's service, which starts on first use."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from datetime import timedelta

from starlette.requests import HTTPConnection

from backstream.conversation.host import DepsFunction, Setup
from backstream.conversation.service import Service
from backstream.errors import ConfigError
from backstream.server.access import Gate
from backstream.server.visit import Visit
from backstream.store import canonical

_LAST_EVENTS_S = 0.1


class Backend:
    def __init__(
        self,
        setup: Setup,
        gate: Gate,
        store: str,
        deps: DepsFunction | None,
        retention: timedelta | None,
    ) -> None:
        if retention is not None and not (
            isinstance(retention, timedelta) and retention > timedelta()
        ):
            raise ConfigError("retention= must be a length of time, such as timedelta(days=90).")
        self.gate = gate
        self.limits = setup.limits
        self.store = canonical(store)
        self._setup = setup
        self._deps = deps
        self._retention_s = retention.total_seconds() if retention else None
        self._visits: set[Visit] = set()
        # Test clients run each request on a loop of its own.
        self._services: dict[asyncio.AbstractEventLoop, Service] = {}

    async def open(self) -> Service:
        """Open the store, and start nothing. Raises `ConfigError` or `StoreError`."""
        loop = asyncio.get_running_loop()
        if loop not in self._services:
            opened = await Service.open(
                self._setup, self.store, self._deps, one_user=self.gate.one_user
            )
            live = {each: it for each, it in self._services.items() if not each.is_closed()}
            self._services = {loop: opened} | live
            if self._services[loop] is not opened:
                opened.leave()
        return self._services[loop]

    async def service(self) -> Service:
        """From the first call on, unfinished turns are picked up. Raises as `open` does."""
        service = await self.open()
        if not service.sweeper and service.phase == "serving":
            service.start_sweeping(self._retention_s)
        return service

    async def drain(self) -> None:
        if service := self._services.get(asyncio.get_running_loop()):
            await service.drain()
        if self._visits:
            await asyncio.sleep(_LAST_EVENTS_S)
            for visit in self._visits:  # A server waits for open responses before it exits.
                visit.dismiss()

    async def close(self) -> None:
        await self.drain()
        if service := self._services.pop(asyncio.get_running_loop(), None):
            service.leave()
            await service.resources.close_unused()

    @contextlib.asynccontextmanager
    async def visit(
        self, connection: HTTPConnection, user: str, conversation: str
    ) -> AsyncIterator[Visit]:
        """For a user whom the gate has admitted. Raises `Refused`, or as `open` does."""
        service = await self.service()
        with service.conversation(service.key(user, conversation)) as visited:
            self._visits.add(visit := Visit(self.gate, connection, service, visited))
            try:
                yield visit
            finally:
                self._visits.remove(visit)
