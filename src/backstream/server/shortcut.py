"""A way round the layers between a delta and its socket, which `backstream serve` offers.

ASGI's `send` must be awaited, so each delta would wake a second task. Here the read from Claude
writes the frame itself, unless the client has fallen behind.
"""

import asyncio
import struct
from typing import Any, cast

from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from backstream.server.sockets import SEND_NOW

_TEXT = 0x81


class ShortcutProtocol(WebSocketsSansIOProtocol):
    """uvicorn's protocol, with `send_now` in each connection's state."""

    def __init__(self, *, app_state: dict[str, Any], **others: Any) -> None:
        self._outlet = _Outlet()
        super().__init__(app_state={**app_state, SEND_NOW: self._outlet.send_now}, **others)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._outlet.transport = cast(asyncio.Transport, transport)
        super().connection_made(transport)


class _Outlet:
    transport: asyncio.Transport

    def send_now(self, *texts: bytes) -> bool:
        transport = self.transport
        if transport.is_closing() or transport.get_write_buffer_size():
            return False
        frames = bytearray()
        for text in texts:  # RFC 6455, section 5.2.
            if (size := len(text)) < 126:
                frames += struct.pack("!BB", _TEXT, size)
            elif size < 2**16:
                frames += struct.pack("!BBH", _TEXT, 126, size)
            else:
                frames += struct.pack("!BBQ", _TEXT, 127, size)
            frames += text
        transport.write(frames)
        return True
