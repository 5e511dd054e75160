"""Writing events and faults to a connection, in each platform's framing."""

import asyncio
import base64
import json
import random
import secrets
import socket
import struct
import zlib
from collections.abc import Iterable

from aiohttp import web

from backstream.testing.replies import (
    EarlyEnd,
    Fault,
    Gate,
    HTTPError,
    Json,
    Ping,
    Reset,
    Stall,
    StreamError,
)

_AWS_EXCEPTIONS = {
    "overloaded_error": "serviceUnavailableException",
    "rate_limit_error": "throttlingException",
    "api_error": "internalServerException",
    "timeout_error": "modelTimeoutException",
    "invalid_request_error": "validationException",
}


def sse(event: Json) -> bytes:
    data = json.dumps(event, ensure_ascii=False, separators=(",", ":"))
    # A lone surrogate leaves as a JSON escape.
    return f"event: {event['type']}\ndata: {data}\n\n".encode(errors="backslashreplace")


def aws_frame(event: Json) -> bytes:
    """One message of `application/vnd.amazon.eventstream`."""
    if event["type"] == "error":
        name = _AWS_EXCEPTIONS.get(event["error"]["type"], event["error"]["type"])
        fields = {":message-type": "exception", ":exception-type": name}
        payload = {"message": event["error"]["message"]}
    else:
        fields = {":message-type": "event", ":event-type": "chunk"}
        payload = {"bytes": base64.b64encode(json.dumps(event).encode()).decode()}
    headers = b"".join(
        bytes([len(key)]) + key.encode() + struct.pack(">BH", 7, len(value)) + value.encode()
        for key, value in (fields | {":content-type": "application/json"}).items()
    )
    body = json.dumps(payload).encode()
    frame = struct.pack(">II", len(headers) + len(body) + 16, len(headers))
    frame += struct.pack(">I", zlib.crc32(frame)) + headers + body
    return frame + struct.pack(">I", zlib.crc32(frame))


def _headers() -> dict[str, str]:
    return {"request-id": f"req_{secrets.token_hex(12)}"}


def error_response(error: HTTPError, aws: bool) -> web.Response:
    body = error.encode()
    if aws and error.body is None:
        body = json.dumps({"message": error.message}).encode()
    headers = _headers() | {"content-type": "application/json"} | error.headers
    return web.Response(status=error.status, body=body, headers=headers)


class Wire:
    """One streamed response. Its headers leave with its first bytes."""

    def __init__(self, http: web.Request, aws: bool, seed: int | None, keep_alive: bool) -> None:
        self._http, self._aws = http, aws
        self._random = None if seed is None else random.Random(seed)
        kind = "application/vnd.amazon.eventstream" if aws else "text/event-stream; charset=utf-8"
        self.response = web.StreamResponse(headers=_headers() | {"content-type": kind})
        if not keep_alive:
            self.response.force_close()

    async def play(self, steps: Iterable[Json | bytes | Fault]) -> None:
        for step in steps:
            match step:
                case dict():
                    await self._write(aws_frame(step) if self._aws else sse(step))
                case bytes() if self._aws:
                    lines = (line for line in step.splitlines() if line.startswith(b"data:"))
                    await self.play(json.loads(line.removeprefix(b"data:")) for line in lines)
                case bytes():
                    await self._write(step)
                case Gate():
                    await step.hold()
                case Stall(seconds):
                    await asyncio.sleep(min(seconds, 86_400))
                case Ping(count, every_s):
                    for _ in range(count):
                        await self.play([{"type": "ping"}, Stall(every_s)])
                case StreamError(type, message):
                    error = {"type": type, "message": message}
                    return await self.play([{"type": "error", "error": error}])
                case EarlyEnd():
                    return None
                case Reset():
                    return self._reset()
        return None

    async def _write(self, data: bytes) -> None:
        await self.response.prepare(self._http)
        start = 0
        while start < len(data):
            # Mostly a few bytes, to cut characters and line ends, and now and then many events.
            size = int(2 ** self._random.uniform(0, 11)) if self._random else len(data)
            await self.response.write(data[start : start + size])
            start += size
        await asyncio.sleep(0)  # Lets other streams, and the news of a hang-up, through.

    def _reset(self) -> None:
        if transport := self._http.transport:
            linger = struct.pack("ii", 1, 0)
            transport.get_extra_info("socket").setsockopt(
                socket.SOL_SOCKET, socket.SO_LINGER, linger
            )
            transport.abort()
