"""What a script is made of: replies, their parts, and faults."""

import asyncio
import json
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any

Json = dict[str, Any]


class Signal:
    """Like `asyncio.Event`, but shared by any threads and event loops."""

    def __init__(self) -> None:
        self.future: Future[None] = Future()
        self.future.set_running_or_notify_cancel()  # So a cancelled waiter cannot cancel it.

    def set(self) -> None:
        with suppress(InvalidStateError):
            self.future.set_result(None)

    async def wait(self) -> None:
        await asyncio.wrap_future(self.future)


class Gate:
    """Holds the stream here until the test opens it, from any thread. It then stays open."""

    def __init__(self) -> None:
        self._reached, self._opened = Signal(), Signal()

    def open(self) -> None:
        self._opened.set()

    async def reached(self) -> None:
        """Wait until a stream has sent all that comes before the gate."""
        await self._reached.wait()

    def wait_reached(self, timeout_s: float = 30) -> None:
        """`reached` for sync tests. Raises `TimeoutError`."""
        self._reached.future.result(timeout_s)

    async def hold(self) -> None:
        """Report the gate as reached, and wait until it is open."""
        self._reached.set()
        await self._opened.wait()


@dataclass(frozen=True)
class StreamError:
    """An `error` event after HTTP 200, which ends the stream."""

    type: str = "overloaded_error"
    message: str = "Overloaded"


@dataclass(frozen=True)
class EarlyEnd:
    """The body ends cleanly, with no `message_stop`."""


@dataclass(frozen=True)
class Reset:
    """A TCP reset. Bytes that the client has not read yet may be lost."""


@dataclass(frozen=True)
class Stall:
    """Silence, by default until the client hangs up."""

    seconds: float = float("inf")


@dataclass(frozen=True)
class Ping:
    """`ping` events, each followed by a pause."""

    count: int = 1
    every_s: float = 0


Fault = Gate | StreamError | EarlyEnd | Reset | Stall | Ping


@dataclass(frozen=True)
class ToolUse:
    """A call. Text as `input` is sent as it is, valid JSON or not."""

    name: str
    input: Json | str = field(default_factory=dict)
    id: str | None = None
    _: KW_ONLY
    midway: Fault | None = None  # Strikes when half of the input has been sent.


@dataclass(frozen=True)
class Thinking:
    """Thinking whose signature covers the text, `system`, `tools` and the earlier messages."""

    text: str = ""
    _: KW_ONLY
    midway: Fault | None = None


Part = str | ToolUse | Thinking | Json | Fault


class Reply:
    """One streamed message. Strings share a text block until another kind of block follows.

    `chunk` is the characters per delta, and `delay_s` the pause after each. `usage` overrides the
    token counts, and `delta` adds fields such as `stop_details` to `message_delta`. With a `seed`
    the bytes are split at random places.
    """

    def __init__(
        self,
        *parts: Part,
        stop_reason: str | None = None,
        chunk: int = 16,
        delay_s: float = 0,
        usage: Json | None = None,
        delta: Json | None = None,
        seed: int | None = None,
    ) -> None:
        for part in parts:
            if not isinstance(part, str | ToolUse | Thinking | dict | Fault):
                raise TypeError(f"A Reply takes text, blocks and faults, not {part!r}.")
        if chunk < 1:
            raise ValueError("chunk is the characters per delta, and must be at least 1.")
        self.parts = parts
        self.stop_reason = stop_reason
        self.chunk = chunk
        self.delay_s = delay_s
        self.usage = usage or {}
        self.delta = delta or {}
        self.seed = seed


@dataclass(frozen=True)
class Raw:
    """A response body of server-sent events. With a `seed` it is split at random places."""

    data: bytes
    seed: int | None = None


ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    409: "conflict_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
    529: "overloaded_error",
}


@dataclass(frozen=True)
class HTTPError:
    """An error in place of a stream. `type` follows from the status; `body` replaces it all."""

    status: int
    message: str = "A scripted failure"
    _: KW_ONLY
    type: str | None = None
    details: Json | None = None
    headers: dict[str, str] = field(default_factory=dict)
    body: Json | bytes | None = None

    def encode(self) -> bytes:
        if isinstance(self.body, bytes):
            return self.body
        error: Json = {
            "type": self.type or ERROR_TYPES.get(self.status, "api_error"),
            "message": self.message,
        }
        if self.details:
            error["details"] = self.details
        return json.dumps(self.body or {"type": "error", "error": error}).encode()


AnyReply = Reply | Raw | HTTPError | Part


def recording(folder: str | Path, seed: int | None = None) -> list[Raw | HTTPError]:
    """The replies in a folder of `1.sse`, `2.sse`, ..., with `N.error.json` for an HTTP error."""
    replies: list[Raw | HTTPError] = []
    while True:
        stem = Path(folder, str(len(replies) + 1))
        if (stream := stem.with_suffix(".sse")).exists():
            replies.append(Raw(stream.read_bytes(), seed))
        elif (failure := stem.with_suffix(".error.json")).exists():
            error = json.loads(failure.read_bytes())
            replies.append(HTTPError(error["status"], body=error["body"]))
        elif replies:
            return replies
        else:
            raise FileNotFoundError(f"{folder} holds neither 1.sse nor 1.error.json.")
