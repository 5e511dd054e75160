"""One person's side of a conversation, in each protocol. Every answer is checked."""

import asyncio
import io
import itertools
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any, Self

import aiohttp
import msgspec
from claude import Claude, Turn
from script import Script

USERS = 40  # Keeps 10,000 sockets within the default limits for each user.
_numbers = itertools.count()
_decode = msgspec.json.Decoder().decode


class WrongResult(Exception):
    """A server did not do the job, so its figures would mean nothing."""


@dataclass
class Reply:
    """A turn as one client saw it."""

    turn: Turn
    pieces: list[str] = field(default_factory=list)
    seen_at: list[float] = field(default_factory=list)

    def add(self, text: str) -> None:
        self.pieces.append(text)
        self.seen_at.append(time.monotonic())

    def check(self, requests: int = 2) -> Self:
        faults = list(self.turn.faults)
        if (text := "".join(self.pieces)) != self.turn.answer:
            faults.append(f"the answer differs: {len(text)} of {len(self.turn.answer)} characters")
        if len(self.turn.requested_at) != requests:
            faults.append(f"Claude got {len(self.turn.requested_at)} requests, not {requests}")
        if faults:
            raise WrongResult("; ".join(faults))
        return self

    def delays(self) -> list[float]:
        """For each paced delta, the seconds from Claude's write to this client's read."""
        arrivals: list[float] = []
        for length, at in zip(
            itertools.accumulate(map(len, self.pieces)), self.seen_at, strict=True
        ):
            arrivals += [at] * (length // self.turn.script.delta_chars - len(arrivals))
        return [seen - sent for seen, sent in zip(arrivals, self.turn.sent_at, strict=True)]


class Client:
    def __init__(
        self, http: aiohttp.ClientSession, claude: Claude, url: str, like: "Client | None" = None
    ) -> None:
        """With `like`, another view of that client's conversation."""
        number = next(_numbers)
        self.http, self.claude, self.url = http, claude, url
        self.conversation: str = like.conversation if like else f"c{number}"
        self.headers: dict[str, str] = like.headers if like else {"x-user": f"u{number % USERS}"}
        self.turns: list[Turn] = like.turns if like else []

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        pass

    def begin(self, script: Script, gate: asyncio.Event | None = None) -> Reply:
        self.turns.append(self.claude.expect(script, self.turns, gate))
        return Reply(self.turns[-1])

    async def ask(self, script: Script, gate: asyncio.Event | None = None, **fields: Any) -> Reply:
        reply = self.begin(script, gate)
        await self.exchange(reply, **fields)
        return reply.check()

    async def exchange(self, reply: Reply) -> None:
        raise NotImplementedError

    async def post(self, path: str, body: Any, last: str) -> AsyncIterator[dict[str, Any]]:
        """The server-sent events that answer a POST, which must end in one of the type `last`."""
        event: dict[str, Any] = {}
        headers = self.headers | {"accept": "text/event-stream"}
        async with self.http.post(self.url + path, json=body, headers=headers) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    yield (event := _decode(line[6:]))
        if event.get("type") != last:
            raise WrongResult(f"the stream ended with {event}")


class WebSocket(Client):
    async def __aenter__(self) -> Self:
        url = f"{self.url}/ws?conversation={self.conversation}"
        self.socket = await self.http.ws_connect(url, headers=self.headers, max_msg_size=0)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.socket.close()

    async def exchange(self, reply: Reply, **fields: Any) -> None:
        await self.send(reply.turn, **fields)
        await self.read(reply)

    async def send(self, turn: Turn, **fields: Any) -> None:
        message = {"type": "send", "id": f"m{turn.id}", "text": turn.question}
        turn.asked_at = time.monotonic()
        await self.socket.send_json(message | fields)

    async def upload(self, name: str, data: bytes) -> str:
        url = f"{self.url}/conversations/{self.conversation}/files?name={name}"
        async with self.http.post(url, data=io.BytesIO(data), headers=self.headers) as response:
            return str((await response.json())["id"])

    async def read(self, reply: Reply, until: str = "done") -> None:
        kept = len(reply.pieces)
        while True:
            frame = await self.socket.receive()
            if frame.type != aiohttp.WSMsgType.TEXT:
                raise WrongResult(f"the socket closed: {frame}")
            event = _decode(frame.data)
            kind = event["type"]
            if kind == "text":
                reply.add(event["text"])
            elif kind == "checkpoint":
                kept = len(reply.pieces)
            elif kind == "rewind":
                del reply.pieces[kept:], reply.seen_at[kept:]
            elif kind == "error" or (kind == "done" and event["reason"] != "complete"):
                raise WrongResult(f"the server sent {event}")
            elif kind == until:
                return

    async def replay(self) -> str:
        """All the text up to `synced`."""
        reply = Reply(Turn(0, Script(0), 0, 0, None))
        await self.read(reply, until="synced")
        return "".join(reply.pieces)


class AiSdk(Client):
    async def exchange(self, reply: Reply) -> None:
        parts = [{"type": "text", "text": reply.turn.question}]
        message = {"id": f"m{reply.turn.id}", "role": "user", "parts": parts}
        body = {"id": self.conversation, "messages": [message], "trigger": "submit-message"}
        async for event in self.post("/ai-sdk", body, last="finish"):
            if event["type"] == "text-delta":
                reply.add(event["delta"])


class AgUi(Client):
    async def exchange(self, reply: Reply) -> None:
        message = {"id": f"m{reply.turn.id}", "role": "user", "content": reply.turn.question}
        body = {"threadId": self.conversation, "runId": f"r{reply.turn.id}", "messages": [message]}
        unused: dict[str, Any] = {"tools": [], "context": [], "state": {}, "forwardedProps": {}}
        async for event in self.post("/ag-ui", body | unused, last="RUN_FINISHED"):
            if event["type"] == "TEXT_MESSAGE_CONTENT":
                reply.add(event["delta"])


class Relayed(Client):
    """A relay runs no agent, so its client makes both requests and compares the bytes."""

    async def exchange(self, reply: Reply) -> None:
        turn = reply.turn
        request = turn.question
        for after_tool in (False, True):
            async with self.http.post(self.url, data=request) as response:
                start, deltas, end = turn.response(after_tool)
                if await response.read() != b"".join([start, *deltas, end]):
                    raise WrongResult("the relay changed the bytes")
            request += f"@@saved-{turn.script.input_chars}-0@"
        reply.add(turn.answer)
