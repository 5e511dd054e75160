"""Copies the traffic with Claude to the demo's side panel. No real application should do this."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

import anthropic
import httpx2
from starlette.websockets import WebSocket, WebSocketDisconnect

_MAX_BACKLOG = 2000  # Past this, a slow panel misses lines: the answer never waits for it.


class Tap:
    def __init__(self) -> None:
        self._panels: set[asyncio.Queue[dict[str, Any]]] = set()

    def http_client(self, trust_env: bool) -> httpx2.AsyncClient:
        hooks: dict[str, list[Any]] = {
            "request": [self._on_request],
            "response": [self._on_response],
        }
        return anthropic.DefaultAsyncHttpxClient(event_hooks=hooks, trust_env=trust_env)

    async def feed(self, socket: WebSocket) -> None:
        """Send the traffic from now on, until the panel leaves."""
        queue: asyncio.Queue[dict[str, Any]] = asyncio.Queue(_MAX_BACKLOG)

        async def send() -> None:
            with suppress(WebSocketDisconnect):
                while True:
                    await socket.send_text(json.dumps(await queue.get()))

        self._panels.add(queue)
        try:
            await socket.accept()
            async with asyncio.TaskGroup() as tasks:
                sender = tasks.create_task(send())
                await socket.receive()  # The panel sends nothing, so this is its goodbye.
                sender.cancel()
        finally:
            self._panels.remove(queue)

    def publish(self, event: dict[str, Any]) -> None:
        for queue in self._panels:
            with suppress(asyncio.QueueFull):
                queue.put_nowait(event)

    async def _on_request(self, request: httpx2.Request) -> None:
        if request.url.path.endswith("/messages"):  # Never a token exchange.
            request.headers["accept-encoding"] = "identity"  # The copy is made before decoding.
            content = json.loads(await request.aread())["messages"][-1]["content"]
            blocks = content if isinstance(content, list) else []
            results = [block for block in blocks if block["type"] == "tool_result"]
            self.publish({"type": "request", "results": results})

    async def _on_response(self, response: httpx2.Response) -> None:
        if response.is_error:
            self.publish({"type": "http_error", "status": response.status_code})
        elif response.request.url.path.endswith("/messages"):
            assert isinstance(response.stream, httpx2.AsyncByteStream)
            response.stream = _Copy(response.stream, self)


class _Copy(httpx2.AsyncByteStream):
    def __init__(self, stream: httpx2.AsyncByteStream, tap: Tap) -> None:
        self._stream, self._tap = stream, tap

    async def __aiter__(self) -> AsyncIterator[bytes]:
        rest = b""
        async for chunk in self._stream:
            *lines, rest = (rest + chunk).split(b"\n")
            for line in lines:
                if line.startswith(b"data:"):
                    self._tap.publish(json.loads(line.removeprefix(b"data:")))
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()
