"""`/ws`: the native protocol, with one frame for each command and each event."""

import asyncio
import contextlib
import functools
import secrets
from collections.abc import Awaitable

import msgspec
from starlette.routing import BaseRoute, WebSocketRoute

from backstream import commands
from backstream import events as e
from backstream.errors import Refused
from backstream.server.backend import Backend
from backstream.server.sockets import Socket, SocketEndpoint
from backstream.server.visit import Visit

_AFTER_A_REFUSAL_S = 0.002  # So that a client that ignores refusals cannot fill the event loop.
_encode = msgspec.json.Encoder().encode


def routes(backend: Backend) -> list[BaseRoute]:
    return [WebSocketRoute("/ws", SocketEndpoint(backend.gate, functools.partial(_serve, backend)))]


async def _serve(backend: Backend, socket: Socket) -> None:
    def write(events: list[e.Event]) -> Awaitable[None]:
        return socket.send(*map(_encode, events))

    query, limits = socket.connection.query_params, backend.limits
    id = query.get("conversation") or secrets.token_urlsafe(16)
    async with backend.visit(socket.connection, socket.user, id) as visit:
        with contextlib.closing(await visit.conversation.watch(query.get("after"))) as viewer:
            await write([e.Hello(id, viewer.resumed, limits.heartbeat_s, limits.max_frame_bytes)])
            viewer.send_now = socket.send_now
            await visit.stream(viewer, write, _read(socket, visit))


async def _read(socket: Socket, visit: Visit) -> None:
    async for frame in socket.frames():
        try:
            visit.gate.spend(visit.user, "commands")  # First, so that junk counts too.
            command = commands.parse(frame, visit.limits.max_frame_bytes)
            await visit.conversation.submit(command, visit.service)
        except Refused as refusal:
            id = refusal.id or commands.id_of(frame)
            await socket.send(_encode(e.Error(refusal.code, refusal.message, id)))
            await asyncio.sleep(_AFTER_A_REFUSAL_S * (1 + len(frame) / 50_000))
