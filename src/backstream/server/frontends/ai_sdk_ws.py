"""The server of the AI SDK's `WebSocketChatTransport`: many requests on one socket."""

import asyncio
import functools
import itertools
from typing import Any, Literal

import msgspec
from starlette.routing import BaseRoute, WebSocketRoute

from backstream import plain
from backstream.errors import ConfigError, Refused, StoreError
from backstream.server.backend import Backend
from backstream.server.frontends.ai_sdk import AiSdk, Body, Messages
from backstream.server.frontends.posted import max_body_bytes
from backstream.server.frontends.writer import Chunk
from backstream.server.http import public
from backstream.server.sockets import Socket, SocketEndpoint

_encode = msgspec.json.Encoder().encode


class _Extras(msgspec.Struct):
    context: msgspec.Raw = plain.NULL


class _Frame(Body, kw_only=True):
    type: Literal["send", "resume", "abort"]
    request_id: str
    id: str = ""
    messages: Messages = msgspec.field(default_factory=list)
    body: _Extras | None = None


def routes(backend: Backend, ai_sdk: AiSdk) -> list[BaseRoute]:
    serve = functools.partial(_serve, backend, ai_sdk)
    return [WebSocketRoute("/ai-sdk", SocketEndpoint(backend.gate, serve))]


async def _serve(backend: Backend, ai_sdk: AiSdk, socket: Socket) -> None:
    active: dict[str, tuple[asyncio.Task[None], asyncio.Event]] = {}

    async def serve_one(frame: _Frame, aborted: asyncio.Event) -> None:
        try:
            await _request(backend, ai_sdk, socket, frame, aborted)
        finally:
            del active[frame.request_id]

    try:
        async with asyncio.TaskGroup() as requests:
            async for data in socket.frames():
                backend.gate.spend(socket.user, "commands")
                # A socket may have been idle since its user signed out.
                await backend.gate.recheck(socket.connection, socket.user)
                if len(data) > (limit := max_body_bytes(backend.limits)):
                    raise Refused("too_large", f"A frame can have {limit:,} bytes at most.")
                frame = plain.parse(data, _Frame, bounded=False)
                if frame.type != "abort" and frame.request_id not in active:
                    aborted = asyncio.Event()
                    task = requests.create_task(serve_one(frame, aborted))
                    active[frame.request_id] = task, aborted
                elif frame.type == "abort" and frame.request_id in active:
                    active[frame.request_id][1].set()
            for task, aborted in active.values():
                if not aborted.is_set():  # Its turn goes on. A Stop must still be stored.
                    task.cancel()
    except ExceptionGroup as group:
        raise group.exceptions[0] from None


async def _request(
    backend: Backend, ai_sdk: AiSdk, socket: Socket, frame: _Frame, aborted: asyncio.Event
) -> None:
    numbers, begun = itertools.count(), False

    async def reply(type: str, **fields: Any) -> None:
        await socket.send(_encode({"type": type, "requestId": frame.request_id, **fields}))

    async def output(chunks: list[Chunk]) -> None:
        nonlocal begun
        if not begun:
            begun = True
            await reply("start")
        for chunk in chunks:
            await reply("chunk", sequence=next(numbers), chunk=chunk)

    body = frame if frame.type == "send" else None
    frame.context = frame.body.context if frame.body else plain.NULL
    try:
        with backend.gate.hold(socket.user):
            async with ai_sdk.following(socket.connection, socket.user, frame.id, body) as follower:

                async def until_aborted() -> None:
                    await aborted.wait()
                    await follower.begun.wait()  # Or the message might be stored after its Stop.

                await follower.run(output, until_aborted)
                if aborted.is_set():
                    await follower.stop()
    except (Refused, StoreError, ConfigError) as error:
        await reply("error", errorText=public(error).message)
    else:
        await reply("end" if begun else "no-active")
