"""A stand-in for the Messages API that is cheap enough to share two cores with the servers.

It parses no JSON. A question and a tool's result each carry a mark, and the last mark in a
request says which response is due.
"""

import asyncio
import itertools
import re
import ssl
import time
import zlib
from dataclasses import dataclass, field
from typing import cast

import httptools
from script import Script, call_opening, ending, opening, text_delta

MARK = re.compile(rb"@@(ask|saved)-(\d+)-?(\d*)@")
LONGEST_MARK = 64
HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n"


@dataclass
class Turn:
    """One question, what Claude will say to it, and what the stand-in saw."""

    id: int
    script: Script
    earlier_turns: int
    earlier_bytes: int
    gate: asyncio.Event | None  # Keeps the last response open until it is set.
    asked_at: float = 0
    tool_ended_at: float = 0
    request_bytes: int = 0
    requested_at: list[float] = field(default_factory=list)
    sent_at: list[float] = field(default_factory=list)  # Of each delta, if paced.
    faults: list[str] = field(default_factory=list)

    @property
    def question(self) -> str:
        return f"Where is my order? Please keep a note of it. @@ask-{self.id}@"

    @property
    def first_delta(self) -> str:
        """Differs for each turn, so that an answer sent to the wrong client is noticed."""
        return str(self.id).ljust(self.script.delta_chars, ".")

    @property
    def answer(self) -> str:
        return self.first_delta + self.script.text[self.script.delta_chars :]

    def response(self, after_tool: bool) -> tuple[bytes, list[bytes], bytes]:
        """The opening, the text deltas and the ending. A quarter of the text precedes the call."""
        events, split = self.script.text_events, self.script.deltas // 4
        if after_tool:
            return opening(f"{self.id}b"), events[split:], ending(0, "end_turn")
        call = call_opening(str(self.id)) + self.script.input_events + ending(1, "tool_use")
        return opening(f"{self.id}a"), [text_delta(self.first_delta), *events[1:split]], call


class Claude:
    def __init__(self) -> None:
        self.turns: dict[int, Turn] = {}
        self.ids = itertools.count(1)
        self.held = 0  # Responses that wait at a gate.

    async def listen(self, tls: ssl.SSLContext | None = None) -> str:
        """With TLS it also compresses, as the API does."""
        server = await asyncio.get_running_loop().create_server(
            lambda: Connection(self, bool(tls)), "127.0.0.1", 0, ssl=tls, backlog=4096
        )
        return f"{'https' if tls else 'http'}://127.0.0.1:{server.sockets[0].getsockname()[1]}"

    def expect(self, script: Script, earlier: list[Turn], gate: asyncio.Event | None) -> Turn:
        size = sum(len(turn.script.text) + turn.script.input_chars for turn in earlier)
        turn = Turn(next(self.ids), script, len(earlier), size, gate)
        self.turns[turn.id] = turn
        return turn


class Connection(asyncio.Protocol):
    def __init__(self, claude: Claude, may_compress: bool) -> None:
        self.claude, self.may_compress = claude, may_compress
        self.parser = httptools.HttpRequestParser(self)
        self.responding: asyncio.Task[None] | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        if self.responding:
            self.responding.cancel()

    def data_received(self, data: bytes) -> None:
        self.parser.feed_data(data)

    def on_message_begin(self) -> None:
        self.marks: list[tuple[bytes, ...]] = []
        self.rest = b""
        self.size = 0
        self.gzip: zlib._Compress | None = None

    def on_header(self, name: bytes, value: bytes) -> None:
        if self.may_compress and name.lower() == b"accept-encoding" and b"gzip" in value:
            self.gzip = zlib.compressobj(1, wbits=31)

    def on_body(self, data: bytes) -> None:
        # Scanning piece by piece keeps a request of many megabytes from stalling other streams.
        self.size += len(data)
        data = self.rest + data
        end = len(data) - LONGEST_MARK
        if b"@" in data:
            for mark in MARK.finditer(data):
                self.marks.append(mark.groups())
                end = max(end, mark.end())
        self.rest = data[max(end, 0) :]

    def on_message_complete(self) -> None:
        asked = [int(number) for kind, number, _ in self.marks if kind == b"ask"]
        if not asked:
            self.transport.write(b"HTTP/1.1 404 Not Found\r\ncontent-length: 0\r\n\r\n")
            return
        turn = self.claude.turns[asked[-1]]
        turn.requested_at.append(time.monotonic())
        turn.request_bytes = self.size
        if len(asked) <= turn.earlier_turns or self.size < turn.earlier_bytes:
            turn.faults.append("a request left out some of the history")
        kind, number, ended_ns = self.marks[-1]
        after_tool = kind == b"saved"
        if after_tool:
            if turn.tool_ended_at not in (0, int(ended_ns) / 1e9):
                turn.faults.append("the tool ran twice")
            turn.tool_ended_at = int(ended_ns) / 1e9
            if int(number) != turn.script.input_chars:
                turn.faults.append("the tool got the wrong input")
        self.responding = asyncio.create_task(self.respond(turn, after_tool))

    def encode(self, data: bytes, *, last: bool = False) -> bytes:
        if gzip := self.gzip:
            data = gzip.compress(data) + gzip.flush(zlib.Z_FINISH if last else zlib.Z_SYNC_FLUSH)
        return b"%x\r\n%b\r\n%b" % (len(data), data, b"0\r\n\r\n" if last else b"")

    async def respond(self, turn: Turn, after_tool: bool) -> None:
        start, deltas, end = turn.response(after_tool)
        gate = turn.gate if after_tool else None
        head = HEAD + (b"content-encoding: gzip\r\n\r\n" if self.gzip else b"\r\n")
        write = self.transport.write
        if not turn.script.pace_s and not gate:
            write(head + self.encode(b"".join([start, *deltas, end]), last=True))
            return
        write(head + self.encode(start))
        due = time.monotonic()
        for delta in deltas:
            due += turn.script.pace_s
            await asyncio.sleep(due - time.monotonic())
            turn.sent_at.append(time.monotonic())
            write(self.encode(delta))
        if gate:
            self.claude.held += 1
            await gate.wait()
            self.claude.held -= 1
        write(self.encode(end, last=True))
