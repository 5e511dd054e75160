"""The way to Claude when a fixed key is all it takes: llhttp on a plain connection.

General clients queue each read and wake a task for it, which costs more than all that we then do
with it. Here the event loop's callback hands the bytes straight on.
"""

import asyncio
import contextlib
import contextvars
import re
import socket
from collections.abc import Mapping
from typing import Any, cast

import aiohappyeyeballs
import httptools
import httpx2

from backstream import plain
from backstream.claude.failure import Failure
from backstream.claude.wire import CONNECT_S, Listener
from backstream.errors import ConfigError

_KEEP_S = 15
_ERROR_BYTES = 65_536
_SLICE_BYTES = 262_144
_HEADER = re.compile(r"[\w-]+: [ -~]*", re.ASCII)


class DirectWire:
    """Belongs to the event loop that first uses it."""

    def __init__(self, url: httpx2.URL, headers: Mapping[str, str]) -> None:
        self._tls = httpx2.create_ssl_context() if url.scheme == "https" else None
        self._host, self._port = url.raw_host.decode(), url.port or (443 if self._tls else 80)
        # Deltas are too small to gain from compression.
        own = {"host": url.netloc.decode(), "accept-encoding": "identity"}
        self._head = b"POST %b HTTP/1.1\r\n%b" % (url.raw_path, _lines({**headers, **own}))
        self._idle: dict[_Connection, asyncio.TimerHandle] = {}

    async def post(self, body: list[bytes], headers: Mapping[str, str], listener: Listener) -> None:
        size = sum(map(len, body))
        head = b"%b%bcontent-length: %d\r\n\r\n" % (self._head, _lines(headers), size)
        connection = await self._connection()
        try:
            await connection.exchange(head, body, listener)
        except BaseException:
            connection.transport.abort()
            raise
        loop = asyncio.get_running_loop()
        self._idle[connection] = loop.call_later(_KEEP_S, self._drop, connection)

    async def aclose(self) -> None:
        for connection in list(self._idle):
            self._drop(connection)
        await asyncio.sleep(0)  # A transport closes its socket in a callback.

    def _drop(self, connection: "_Connection") -> None:
        self._idle.pop(connection).cancel()
        connection.transport.abort()

    async def _connection(self) -> "_Connection":
        while self._idle:
            connection, timer = self._idle.popitem()
            timer.cancel()
            if not connection.transport.is_closing():
                return connection
        loop, name = asyncio.get_running_loop(), self._host if self._tls else None
        async with asyncio.timeout(CONNECT_S):
            found: Any = await loop.getaddrinfo(self._host, self._port, type=socket.SOCK_STREAM)
            sock = await aiohappyeyeballs.start_connection(found, happy_eyeballs_delay=0.25)
            opening = loop.create_connection(
                _Connection, sock=sock, ssl=self._tls, server_hostname=name
            )
            return (await opening)[1]


def _lines(headers: Mapping[str, str]) -> bytes:
    lines = []
    for name, value in headers.items():
        if not _HEADER.fullmatch(line := f"{name}: {value.strip()}"):  # Unquoted: it may be a key.
            raise ConfigError(f"The {name!r} header or its key has a character that is not ASCII.")
        lines.append(f"{line}\r\n")
    return "".join(lines).encode()


class _Connection(asyncio.Protocol):
    """One exchange at a time. The `on_` members are the parser's callbacks."""

    transport: asyncio.Transport

    def __init__(self) -> None:
        self._pieces: list[bytes] = []
        self.on_body = self._pieces.append
        self._parser = httptools.HttpResponseParser(self)
        self._headers: dict[str, str] = {}
        self._status = 0
        self._ended = False
        self._listener: Listener | None = None
        self._context = contextvars.Context()
        self._outcome: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def exchange(self, head: bytes, body: list[bytes], listener: Listener) -> None:
        self._status, self._ended, self._listener = 0, False, listener
        # A callback would otherwise see the context variables of whoever opened the connection.
        self._context = contextvars.copy_context()
        self._outcome = asyncio.get_running_loop().create_future()
        try:
            await self._write(head, body)
            await self._outcome
        finally:
            self._outcome.cancel()
            self._listener = None
        if self._status != 200:
            error: Any = b"".join(self._pieces)
            with contextlib.suppress(ValueError):
                error = plain.loads(error)
            raise Failure.from_api(error, self._status, self._headers)

    async def _write(self, head: bytes, body: list[bytes]) -> None:
        """In slices, so that encrypting many megabytes holds up no other conversation."""
        views = (memoryview(piece) for piece in body)
        slices = (
            it[at : at + _SLICE_BYTES] for it in views for at in range(0, len(it), _SLICE_BYTES)
        )
        self.transport.writelines([head, next(slices)])
        for data in slices:
            await asyncio.sleep(0)
            if self._outcome.done() or self.transport.is_closing():  # An early answer, such as 413.
                self.transport.abort()
                return
            self.transport.write(data)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        """This runs for every read."""
        if not self._listener or self._outcome.done():
            self.transport.abort()
            return
        try:
            self._parser.feed_data(data)
            if self._status != 200:
                self._ended |= sum(map(len, self._pieces)) > _ERROR_BYTES
            elif self._pieces:
                data = b"".join(self._pieces)
                self._pieces.clear()
                self._context.run(self._listener.receive, data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._outcome.set_exception(ConnectionError(f"the response is not HTTP: {error}"))
        except Exception as error:
            self._outcome.set_exception(error)
        else:
            if self._ended:
                self._outcome.set_result(None)

    def connection_lost(self, error: Exception | None) -> None:
        if self._listener and not self._outcome.done():
            if self._status:  # The caller can tell whether the message is whole.
                self._outcome.set_result(None)
            else:
                self._outcome.set_exception(error or ConnectionError("closed with no response"))

    def on_message_begin(self) -> None:
        self._headers = {}

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.decode("latin-1").lower()] = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        if self._listener and (status := self._parser.get_status_code()) >= 200:
            self._status = status
            self._listener.began(self._headers.get("request-id"))

    def on_message_complete(self) -> None:
        self._ended = bool(self._status)
        if self._ended and not self._parser.should_keep_alive():
            self.transport.close()
