"""Real servers on loopback, and a client of the native protocol."""

import asyncio
import contextlib
import itertools
import json
import os
import signal
import socket
import sys

import aiohttp
import msgspec
import uvicorn
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed

from backstream import Transcript
from backstream import events as e

MODEL = "claude-sonnet-5-6"
PATIENCE_S = 30  # Only a failing test waits this long.

_decode = msgspec.json.Decoder(e.Event).decode
_ids = itertools.count(1)


async def by_header(connection):
    """An `auth` that believes the client."""
    return connection.headers.get("x-user")


async def eventually(condition):
    """Poll for what no event announces."""
    async with asyncio.timeout(PATIENCE_S):
        while not (value := condition()):
            await asyncio.sleep(0.005)
    return value


def outline(items):
    """A transcript or a list of events, short enough to compare."""
    forms = {
        "user": lambda it: f"> {it.text}",
        "text": lambda it: it.text,
        "activity": lambda it: f"[{it.state}] {it.label}",
        "card": lambda it: f"card {it.name}",
        "done": lambda it: f"<{it.reason}>",
    }
    return [forms.get(item.type, lambda it: it.type)(item) for item in items]


async def turn(agent, text="Hi", **options):
    """The transcript of one turn of `agent.stream`."""
    transcript = Transcript()
    async with asyncio.timeout(PATIENCE_S):
        async for event in agent.stream(text, **options):
            transcript.apply(event)
    return transcript


class Tab:
    """One socket. `frames` is all that came over the wire."""

    def __init__(self, socket, transcript):
        self.socket = socket
        self.transcript = transcript
        self.frames = []
        self.events = []

    @property
    def outline(self):
        return outline(self.transcript.items)

    async def command(self, type, **fields):
        await self.socket.send(json.dumps({"type": type, **fields}))

    async def send(self, text, id=None, **fields):
        id = id or f"m{next(_ids)}"
        await self.command("send", id=id, text=text, **fields)
        return id

    async def until(self, type, **fields):
        """Read up to and including the next event that matches."""
        async with asyncio.timeout(PATIENCE_S):
            while True:
                self.frames.append(await self.socket.recv())
                self.events.append(event := _decode(self.frames[-1]))
                self.transcript.apply(event)
                if event.type == type and all(getattr(event, k) == v for k, v in fields.items()):
                    return event

    async def done(self):
        done = await self.until("done")
        await self.until("checkpoint")
        return done

    async def ask(self, text, **fields):
        await self.send(text, **fields)
        return await self.done()

    async def close_code(self):
        with contextlib.suppress(ConnectionClosed):
            await self.until("no such event")
        return self.socket.close_code

    async def close(self):
        await self.socket.close()


class Server:
    """The client's side of a server at `url`."""

    def __init__(self, url, stack):
        self.url = url
        self._stack = stack

    async def tab(self, conversation="c", *, user="ada", transcript=None, sync=True, **options):
        """With the `transcript` of an earlier tab, resume from its cursor."""
        transcript = transcript or Transcript()
        query = f"conversation={conversation}&after={transcript.cursor or ''}"
        headers = options.pop("headers", {"x-user": user})
        socket = await connect(
            f"{self.url.replace('http', 'ws', 1)}/ws?{query}",
            **{"additional_headers": headers, "proxy": None, "max_size": None} | options,
        )
        self._stack.push_async_callback(_hang_up, socket)
        tab = Tab(socket, transcript)
        if sync:
            await tab.until("synced")
        return tab

    async def http(self, method, path, *, user="ada", headers=None, **options):
        """The response, with its body read into `.data`, as JSON if it is that."""
        headers = {"x-user": user} if headers is None else headers
        async with (
            aiohttp.ClientSession() as session,
            session.request(method, self.url + path, headers=headers, **options) as response,
        ):
            is_json = response.content_type == "application/json"
            response.data = await (response.json() if is_json else response.read())
        return response


async def _hang_up(socket):
    socket.transport.abort()
    await socket.wait_closed()


class _Uvicorn(uvicorn.Server):
    def capture_signals(self):
        return contextlib.nullcontext()

    async def main_loop(self):
        await self.stop.wait()


@contextlib.asynccontextmanager
async def serving(app, prefix="", port=0):
    """Serve an ASGI app on this event loop."""
    config = uvicorn.Config(app, ws="websockets-sansio", log_config=None, access_log=False)
    server = _Uvicorn(config)
    server.stop = asyncio.Event()
    with socket.create_server(("127.0.0.1", port)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}{prefix}"
        task = asyncio.create_task(server.serve([listener]))
        await eventually(lambda: server.started or task.done())
        try:
            async with contextlib.AsyncExitStack() as stack:
                yield Server(url, stack)
        finally:
            server.stop.set()
            await task


@contextlib.asynccontextmanager
async def serving_process(folder, target, env, *arguments):
    """`backstream serve` in a process of its own, which is `server.process`."""
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "backstream", "serve", target, "--port", "0", *arguments),
        cwd=folder,
        env=os.environ | env,
        stdout=asyncio.subprocess.PIPE,
    )
    try:
        async with contextlib.AsyncExitStack() as stack:
            async for line in process.stdout:
                if line.startswith(b"Serving at "):
                    break
            server = Server(line.split()[2].decode().rstrip("/"), stack)
            server.process = process
            yield server
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.send_signal(signal.SIGKILL)
        await process.communicate()
