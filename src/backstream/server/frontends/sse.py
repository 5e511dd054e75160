"""Server-sent events."""

import asyncio
from collections.abc import Awaitable

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Send

from backstream.server.frontends.follow import Follower
from backstream.server.frontends.writer import Chunk
from backstream.server.visit import Stalled

_encode = msgspec.json.Encoder().encode
_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"x-content-type-options", b"nosniff"),
    # Or a compressing proxy, or nginx, would hold text back.
    (b"cache-control", b"no-cache, no-store, no-transform"),
    (b"x-accel-buffering", b"no"),
)


async def respond(
    follower: Follower,
    request: Request,
    send: Send,
    *headers: tuple[bytes, bytes],
    last: bytes = b"",
) -> Response | None:
    """The status waits for the first chunk, so that a refusal can still be a 4xx."""
    begun = False

    async def begin(body: bytes) -> None:
        nonlocal begun
        begun = True
        await send({"type": "http.response.start", "status": 200, "headers": [*_HEADERS, *headers]})
        await send({"type": "http.response.body", "body": body, "more_body": True})

    def output(chunks: list[Chunk]) -> Awaitable[None]:
        body = b"".join([b"data: %b\n\n" % _encode(chunk) for chunk in chunks]) or b": ping\n\n"
        if begun:
            return send({"type": "http.response.body", "body": body, "more_body": True})
        return begin(body)

    try:
        await follower.run(output, lambda: _until_gone(request.receive))
        if not begun:
            return Response(status_code=204, headers={"Cache-Control": "no-store"})
        async with asyncio.timeout(follower.visit.limits.send_timeout_s):
            await send({"type": "http.response.body", "body": last})
    except (Stalled, OSError):  # A response that is left unfinished closes its connection.
        pass
    return None


async def _until_gone(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
