"""uvicorn, on the fastest measured settings, with recovery at boot and a drain at shutdown."""

import asyncio
import gc
import logging
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.routing import Host, Mount

from backstream.server.app import App
from backstream.server.backend import Backend
from backstream.server.shortcut import ShortcutProtocol

_GOODBYE_S = 2


def serve(app: Any, sock: socket.socket, on_ready: Callable[[], None] = lambda: None) -> None:
    """Serve any ASGI app until a signal comes. Raises `ConfigError` or `StoreError`."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    backends = list(backends_in(app))
    largest_frame = max([16 * 2**20, *(2 * each.limits.max_frame_bytes for each in backends)])
    config = uvicorn.Config(
        app,
        ws=ShortcutProtocol if _ignores_frames(app) else "websockets-sansio",
        ws_per_message_deflate=False,
        ws_max_size=largest_frame,
        log_level="warning",
        backlog=4096,
        timeout_graceful_shutdown=_GOODBYE_S,
    )
    _Server(config, backends, on_ready).run([sock])


def backends_in(app: Any) -> Iterator[Backend]:
    """Of an app of ours, or of those mounted in another, which get no lifespan."""
    if isinstance(app, App):
        yield app.backend
    for inner in _inner(app):
        yield from backends_in(inner)


def _inner(app: Any) -> list[Any]:
    """The apps that it mounts, or the one that it wraps as middleware."""
    if hasattr(app, "routes"):
        return [route.app for route in app.routes if isinstance(route, Mount | Host)]
    return [app.app] if hasattr(app, "app") else []


def _ignores_frames(app: Any) -> bool:
    """Starlette's own layers do. Any other middleware may need to see each frame."""
    if isinstance(app, App):
        return True
    own = [type(app)] if not isinstance(app, Starlette) else [it.cls for it in app.user_middleware]
    stock = all(layer.__module__.startswith("starlette.") for layer in own)
    return stock and all(map(_ignores_frames, _inner(app)))


class _Server(uvicorn.Server):
    def __init__(
        self, config: uvicorn.Config, backends: list[Backend], on_ready: Callable[[], None]
    ) -> None:
        super().__init__(config)
        self._backends = backends
        self._on_ready = on_ready

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        for backend in self._backends:  # Inside the lifespan, a mistake would get a traceback.
            await (await backend.open()).claude()
        await super().startup(sockets)
        for backend in self._backends:  # Only now, since tools may need what a lifespan sets up.
            await backend.service()
        gc.collect()
        gc.freeze()  # Full collections would walk all that was imported, and delay text.
        self._on_ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # Before uvicorn closes the sockets, so that people see their answers finish.
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # Quitting is as safe as a crash.
        draining = asyncio.gather(*(backend.drain() for backend in self._backends))
        await asyncio.wait([draining], timeout=1)
        if not draining.done():
            print("Finishing the answers under way. Ctrl+C quits now.", file=sys.stderr)
        await draining
        await super().shutdown(sockets)
        for backend in self._backends:
            await backend.close()
