"""What HTTP routes share: admission, bounded bodies and waits, and refusals as JSON."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from backstream.conversation.feed import Deleted
from backstream.errors import Code, ConfigError, Refused, StoreError
from backstream.server.access import Gate

log = logging.getLogger(__name__)

_PIECE = 65_536  # A body must move by this much, either way, in each `send_timeout_s`.
_STATUS: dict[Code, int] = {
    "bad_request": 400,
    "unauthorized": 401,
    "forbidden": 403,
    "not_found": 404,
    "conflict": 409,
    "too_large": 413,
    "unsupported_file": 415,
    "rate_limited": 429,
    "busy": 429,
    "unavailable": 503,
}
# It gets the admitted user. It returns a response, or None if it has sent its own.
Handler = Callable[[Request, str, Send], Awaitable[Response | None]]


def route(gate: Gate, path: str, handler: Handler, *methods: str) -> Route:
    return Route(path, _Endpoint(gate, handler), methods=methods)


class _Endpoint:
    def __init__(self, gate: Gate, handler: Handler) -> None:
        self._gate = gate
        self._handler = handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        # A response that is left unfinished closes its connection.
        with contextlib.suppress(ClientDisconnect), contextlib.ExitStack() as held:
            try:
                held.enter_context(self._gate.hold(user := await self._gate.admit(request)))
                response = await self._handler(request, user, send)
            except (Refused, StoreError, ConfigError, Deleted) as error:
                response = refusal(error)
            if response:
                with contextlib.suppress(TimeoutError):
                    await self._send(response, send)

    async def _send(self, response: Response, send: Send) -> None:
        """In pieces, or the server would take it all and keep it for a client that reads none."""
        body, head = (
            response.body,
            {"status": response.status_code, "headers": response.raw_headers},
        )
        async with asyncio.timeout(self._gate.limits.send_timeout_s) as deadline:
            await send({"type": "http.response.start", **head})
            for end in range(_PIECE, (len(body) or 1) + _PIECE, _PIECE):
                piece = {"body": body[end - _PIECE : end], "more_body": end < len(body)}
                await send({"type": "http.response.body", **piece})
                _extend(deadline, self._gate)


def _extend(deadline: asyncio.Timeout, gate: Gate) -> None:
    deadline.reschedule(asyncio.get_running_loop().time() + gate.limits.send_timeout_s)


def refusal(error: Exception) -> Response:
    refused = public(error)
    return json({"code": refused.code, "message": refused.message}, _STATUS[refused.code])


def public(error: Exception) -> Refused:
    """What a client may hear of an error."""
    if isinstance(error, Deleted):
        return Refused("not_found", "The conversation was deleted.")
    if isinstance(error, Refused):
        return error
    log.error("%s", error)
    return Refused("unavailable", "The chat is not available right now. Please try again.")


def json(value: Any, status: int = 200) -> Response:
    headers = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
    return Response(msgspec.json.encode(value), status, headers, "application/json")


async def read_body(
    gate: Gate, request: Request, max_bytes: int, what: str = "The request"
) -> bytes:
    too_large = Refused("too_large", f"{what} is too large: the limit is {max_bytes:,} bytes.")
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared[:20]) > max_bytes:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(gate.limits.send_timeout_s) as deadline:
            async for chunk in request.stream():
                if len(body) % _PIECE + len(chunk) >= _PIECE:
                    _extend(deadline, gate)
                body += chunk
                if len(body) > max_bytes:
                    raise too_large
    except TimeoutError:
        raise Refused("bad_request", f"{what} stopped arriving. Please try again.") from None
    return bytes(body)
