"""Server-sent events, and the other routes that both protocols have."""

from collections.abc import Awaitable

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Send

from backstream import commands as c
from backstream.server import http
from backstream.server.backend import Backend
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
        await send({"type": "http.response.body", "body": last})
    except (Stalled, OSError):  # A response that is left unfinished closes its connection.
        pass
    return None


async def _until_gone(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def route(backend: Backend, method: str, path: str, handler: http.Handler) -> Route:
    return Route(path, http.Endpoint(backend.gate, handler), methods=[method])


def stop_route(backend: Backend, path: str) -> Route:
    async def stop(request: Request, user: str, send: Send) -> Response:
        async with backend.visit(request, user, request.path_params["id"]) as visit:
            await visit.submit(c.Stop())
        return Response(status_code=204)

    return route(backend, "POST", path, stop)
