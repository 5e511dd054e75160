"""What HTTP routes share: admission, bounded bodies, and refusals as JSON."""

import contextlib
import logging
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from backstream import plain
from backstream.conversation.feed import Deleted
from backstream.errors import Code, ConfigError, Refused, StoreError
from backstream.server.access import Gate

log = logging.getLogger(__name__)

T = TypeVar("T")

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


class Endpoint:
    def __init__(self, gate: Gate, handler: Handler) -> None:
        self._gate = gate
        self._handler = handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        with contextlib.suppress(ClientDisconnect):
            try:
                response = await self._handler(request, await self._gate.admit(request), send)
            except (Refused, StoreError, ConfigError) as error:
                response = refusal(error)
            if response:
                await response(scope, receive, send)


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


async def read_body(request: Request, max_bytes: int, what: str = "The request") -> bytes:
    too_large = Refused("too_large", f"{what} is too large: the limit is {max_bytes:,} bytes.")
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared[:20]) > max_bytes:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > max_bytes:
            raise too_large
    return bytes(body)


def parse(data: bytes | dict[str, str], type: type[T]) -> T:
    """Read a JSON body or a query. Raises `Refused`, which names the field at fault."""
    try:
        if isinstance(data, bytes):
            return msgspec.convert(plain.loads(data), type)
        return msgspec.convert(data, type, strict=False)
    except (ValueError, msgspec.ValidationError) as error:
        raise Refused(
            "bad_request", f"The request was not understood: {str(error)[:200]}"
        ) from None
