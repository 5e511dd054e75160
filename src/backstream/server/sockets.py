"""What WebSocket routes share: the handshake, and the close code for each way to end."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable

from starlette.requests import HTTPConnection
from starlette.types import Receive, Scope, Send
from starlette.websockets import WebSocketDisconnect

from backstream.errors import BackstreamError, Refused
from backstream.server.access import Gate
from backstream.server.http import public
from backstream.server.visit import Stalled

SEND_NOW = "backstream.send_now"  # See `shortcut.py`.
_SUBPROTOCOL = "backstream"
_CLOSE_CODES = {"bad_request": 4400, "unauthorized": 4401, "not_found": 4410, "rate_limited": 4429}
_TRY_LATER = 1013
_REASON_BYTES = 123
_CLOSING_S = 1


class Socket:
    """An accepted socket of a known user. It speaks bare ASGI, since each layer costs per delta."""

    def __init__(self, connection: HTTPConnection, user: str, receive: Receive, send: Send) -> None:
        self.connection = connection
        self.user = user
        # It sends all the frames at once, or returns False having sent none.
        self.send_now: Callable[..., bool] | None = connection.scope.get("state", {}).get(SEND_NOW)
        self._receive = receive
        self._send = send

    async def send(self, *frames: bytes) -> None:
        if not (self.send_now and self.send_now(*frames)):
            for frame in frames:
                await self._send({"type": "websocket.send", "text": frame.decode()})

    async def frames(self) -> AsyncIterator[bytes]:
        """Ends when the client has gone."""
        while (message := await self._receive())["type"] == "websocket.receive":
            text = message.get("text")
            yield message.get("bytes") or b"" if text is None else text.encode()


class SocketEndpoint:
    def __init__(self, gate: Gate, handler: Callable[[Socket], Awaitable[None]]) -> None:
        self._gate = gate
        self._handler = handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await receive()
        # This is how a server says that the client has gone.
        with contextlib.suppress(OSError, WebSocketDisconnect):
            try:
                await self._serve(HTTPConnection(scope), receive, send)
            except BackstreamError as error:
                # A stalled reader is no fault of the server's, to be logged.
                refusal = Refused("busy", "") if isinstance(error, Stalled) else public(error)
                code = _CLOSE_CODES.get(refusal.code, _TRY_LATER)
                reason = refusal.message.encode()[:_REASON_BYTES].decode(errors="ignore")
                async with asyncio.timeout(_CLOSING_S):  # A stalled client takes no close frame.
                    await send({"type": "websocket.close", "code": code, "reason": reason})

    async def _serve(self, connection: HTTPConnection, receive: Receive, send: Send) -> None:
        offered = _SUBPROTOCOL in connection.scope.get("subprotocols", ())
        accept = {"type": "websocket.accept", "subprotocol": _SUBPROTOCOL if offered else None}
        try:
            user = await self._gate.admit(connection)
        except Refused as refusal:
            if refusal.code != "forbidden":  # A page can read a close code, but not a status.
                await send(accept)
            raise
        await send(accept)
        with self._gate.hold(user):
            await self._handler(Socket(connection, user, receive, send))
