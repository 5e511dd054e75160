"""A server that can be killed in a millisecond, for tests that need thousands of crashes.

The app is called as any ASGI server would, without the sockets. A crash keeps only what the
store had committed at that instant: the next server starts on a copy of it.
"""

import asyncio
import contextlib
import json
import sqlite3

from support import Tab, by_header

from backstream import Transcript


class Pipe:
    """What `Tab` needs of a WebSocket. The app's writes wait while `reading` is clear."""

    def __init__(self, app, query):
        self.reading = asyncio.Event()
        self.reading.set()
        self.frames = asyncio.Queue()
        self._commands = asyncio.Queue()
        self._commands.put_nowait({"type": "websocket.connect"})
        scope = _scope("websocket", "/ws", query)
        self.task = asyncio.create_task(app(scope, self._commands.get, self._from_app))

    async def _from_app(self, message):
        await self.reading.wait()
        if message["type"] == "websocket.send":
            self.frames.put_nowait(message["text"])

    async def send(self, text):
        self._commands.put_nowait({"type": "websocket.receive", "text": text})

    async def recv(self):
        return await self.frames.get()

    async def close(self):
        self._commands.put_nowait({"type": "websocket.disconnect"})
        self.reading.set()
        await self.task


def _scope(type, path, query):
    scope = {"type": type, "method": "POST", "path": path, "query_string": query.encode()}
    return scope | {"headers": [(b"x-user", b"ada"), (b"host", b"localhost")]}


class Life:
    """One run of a server, from its start to its crash or shutdown."""

    def __init__(self, agent, path):
        self.path = path
        self.alive = True
        self.app = agent.app(auth=by_header, store=f"sqlite:///{path}", deps=self._deps)
        self._agent = agent
        self._pipes = []

    async def _deps(self, user, conversation):
        return self

    async def start(self):
        self._service = await self.app.backend.service()
        return self

    def tab(self, conversation="c", transcript=None):
        transcript = transcript or Transcript()
        pipe = Pipe(self.app, f"conversation={conversation}&after={transcript.cursor or ''}")
        self._pipes = [*(each for each in self._pipes if not each.task.done()), pipe]
        return Tab(pipe, transcript)

    async def upload(self, conversation, name, data):
        sent = asyncio.Queue()

        async def receive():
            return {"type": "http.request", "body": data}

        scope = _scope("http", f"/conversations/{conversation}/files", f"name={name}")
        await self.app(scope, receive, sent.put)
        sent.get_nowait()
        return json.loads(sent.get_nowait()["body"]).get("id")

    async def crash(self, copy=None):
        """Tools that find `ctx.deps.alive` false must act as if they had never started."""
        self.alive = False
        if copy:
            with database(self.path) as source, database(copy) as target:
                source.backup(target)
        for pipe in self._pipes:
            pipe.task.cancel()
        await asyncio.gather(*(pipe.task for pipe in self._pipes), return_exceptions=True)
        self._service.leave()
        await self._agent.aclose()


def database(path):
    return contextlib.closing(sqlite3.connect(path, isolation_level=None))


@contextlib.contextmanager
def failing_writes(path, when="1"):
    """SQLite itself refuses each new record for which the SQL condition holds."""
    with database(path) as db:
        db.execute(
            f"CREATE TRIGGER fail BEFORE INSERT ON records WHEN {when}"
            " BEGIN SELECT RAISE(FAIL, 'secret: disk I/O error'); END"
        )
        try:
            yield
        finally:
            db.execute("DROP TRIGGER fail")
