"""`/ag-ui`: what an AG-UI client posts, and the routes that go with it."""

from typing import Any, Literal

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute
from starlette.types import Send

from backstream import commands as c
from backstream import plain
from backstream.server import http
from backstream.server.backend import Backend
from backstream.server.frontends import sse
from backstream.server.frontends.ag_ui_events import Events, messages
from backstream.server.frontends.follow import Follower
from backstream.server.frontends.posted import Message, Posted, Readings, checked_id, max_body_bytes
from backstream.server.frontends.turns import ASK, History


class _Source(msgspec.Struct):
    type: str
    value: str


class _Part(msgspec.Struct):
    type: str
    text: str = ""
    source: _Source = msgspec.field(default_factory=lambda: _Source("url", ""))
    metadata: Any = None

    @property
    def file(self) -> tuple[str, str]:
        name = self.metadata.get("filename") if isinstance(self.metadata, dict) else None
        prefix = "data:;base64," if self.source.type == "data" else ""
        return str(name or ""), prefix + self.source.value


class _Message(msgspec.Struct, rename="camel"):
    role: str
    id: str = ""
    content: str | list[_Part] | dict[str, Any] | None = None
    tool_call_id: str | None = None
    error: str | None = None

    @property
    def parts(self) -> list[_Part]:
        if isinstance(self.content, str):
            return [_Part("text", self.content)]
        return self.content if isinstance(self.content, list) else []


class _Resume(msgspec.Struct, rename="camel"):
    interrupt_id: str
    status: Literal["resolved", "cancelled"]
    payload: Any = None


class _Input(msgspec.Struct, rename="camel"):
    thread_id: str
    run_id: str
    messages: list[_Message]
    protocol_version: str | None = None
    forwarded_props: Any = None
    resume: list[_Resume] | None = None


def routes(backend: Backend) -> list[BaseRoute]:
    async def run(request: Request, user: str, send: Send) -> Response | None:
        body = http.parse(await http.read_body(request, max_body_bytes(backend.limits)), _Input)
        ids = {"threadId": body.thread_id, "runId": body.run_id}
        held = {message.id: message.role for message in body.messages}
        async with backend.visit(request, user, body.thread_id) as visit:
            history = History(visit, request)
            events = Events(history, ids, held, version_1=body.protocol_version is not None)
            follower = Follower(backend.gate, visit, _understand(body), events)
            return await sse.respond(follower, request, send)

    async def stored(request: Request, user: str, send: Send) -> Response:
        async with backend.visit(request, user, request.path_params["id"]) as visit:
            return http.json(messages(await History.read(visit, request)))

    return [
        sse.route(backend, "POST", "/ag-ui", run),
        sse.route(backend, "GET", "/ag-ui/{id}/messages", stored),
        sse.stop_route(backend, "/ag-ui/{id}/stop"),
    ]


def _understand(body: _Input) -> Posted:
    posted = Posted()
    props = body.forwarded_props if isinstance(body.forwarded_props, dict) else {}
    for message in reversed(body.messages):
        if message.role == "user":
            posted.message = Message(
                checked_id(message.id),
                [part.text for part in message.parts if part.type == "text"],
                [part.file for part in message.parts if part.type != "text"],
                props.get("context"),
                replace=props.get("regenerate") is True,
            )
            break
        asked, is_call, _ = (message.tool_call_id or "").partition(ASK)
        if message.role == "tool" and is_call:  # The latest counts, since an invalid one stays.
            posted.answers.setdefault(asked, _results(asked, message))
    for entry in body.resume or ():
        posted.answers[entry.interrupt_id] = _replies(entry)
    return posted


def _results(id: str, message: _Message) -> Readings:
    """Clients send a string as it is, and any other result as JSON."""
    if message.error is not None:
        return [c.Answer(id, error=message.error)]
    text = "".join(part.text for part in message.parts)
    try:
        return [c.Answer(id, plain.loads(text.encode())), c.Answer(id, text)]
    except ValueError:
        return [c.Answer(id, text)]


def _replies(entry: _Resume) -> Readings:
    id = entry.interrupt_id
    if entry.status == "cancelled":
        return [c.Decide(id, False)]
    match entry.payload:
        case {"approved": bool(yes)} | bool(yes):  # A question's answer can look like this too.
            return [c.Answer(id, entry.payload), c.Decide(id, yes)]
    return [c.Answer(id, entry.payload)]
