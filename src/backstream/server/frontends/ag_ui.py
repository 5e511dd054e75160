"""`/ag-ui`: what an AG-UI client posts, and the routes that go with it."""

import contextlib
from typing import Annotated, Any, Literal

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
from backstream.server.frontends.posted import (
    FEW,
    Message,
    Posted,
    Readings,
    checked_id,
    max_body_bytes,
)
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


class _Message(msgspec.Struct, rename="camel", gc=False):
    role: str
    id: str = ""
    content: msgspec.Raw = plain.NULL
    tool_call_id: str | None = None
    error: str | None = None

    def parts(self, index: int) -> list[_Part]:
        content = plain.parse(self.content, str | list[_Part] | None, f".messages[{index}].content")
        return [_Part("text", content)] if isinstance(content, str) else content or []


class _Resume(msgspec.Struct, rename="camel"):
    interrupt_id: str
    status: Literal["resolved", "cancelled"]
    payload: Any = None


class _Input(msgspec.Struct, rename="camel"):
    thread_id: str
    run_id: str
    messages: Annotated[list[_Message], FEW]
    protocol_version: str | None = None
    forwarded_props: msgspec.Raw = plain.NULL
    resume: msgspec.Raw = plain.NULL


def routes(backend: Backend) -> list[BaseRoute]:
    async def run(request: Request, user: str, send: Send) -> Response | None:
        data = await http.read_body(backend.gate, request, max_body_bytes(backend.limits))
        body = plain.parse(data, _Input, bounded=False)
        ids = {"threadId": body.thread_id, "runId": body.run_id}
        held = {message.id: message.role for message in body.messages}
        async with backend.visit(request, user, body.thread_id) as visit:
            history = History(visit, request)
            events = Events(history, ids, held, version_1=body.protocol_version is not None)
            follower = Follower(visit, _understand(body), events)
            return await sse.respond(follower, request, send)

    async def stored(request: Request, user: str, send: Send) -> Response:
        async with backend.visit(request, user, request.path_params["id"]) as visit:
            return http.json(messages(await History.read(visit, request)))

    return [
        http.route(backend.gate, "/ag-ui", run, "POST"),
        http.route(backend.gate, "/ag-ui/{id}/messages", stored, "GET"),
    ]


def _understand(body: _Input) -> Posted:
    posted = Posted()
    props = plain.parse(body.forwarded_props, Any, ".forwardedProps")
    props = props if isinstance(props, dict) else {}
    for index in reversed(range(len(body.messages))):
        if (message := body.messages[index]).role == "user":
            parts = message.parts(index)
            posted.message = Message(
                checked_id(message.id),
                [part.text for part in parts if part.type == "text"],
                [part.file for part in parts if part.type != "text"],
                props.get("context"),
                replace=props.get("regenerate") is True,
            )
            break
        asked, is_call, _ = (message.tool_call_id or "").partition(ASK)
        if message.role == "tool" and is_call:  # The latest counts, since an invalid one stays.
            posted.answers.setdefault(asked, _results(asked, message, index))
    for entry in plain.parse(body.resume, list[_Resume] | None, ".resume") or ():
        posted.answers[entry.interrupt_id] = _replies(entry)
    return posted


def _results(id: str, message: _Message, index: int) -> Readings:
    """Clients send a string as it is, and any other result as JSON. Read only if it is awaited."""
    if message.error is not None:
        yield c.Answer(id, error=message.error)
        return
    text = "".join(part.text for part in message.parts(index))
    with contextlib.suppress(ValueError):
        yield c.Answer(id, plain.loads(text.encode()))
    yield c.Answer(id, text)


def _replies(entry: _Resume) -> Readings:
    id = entry.interrupt_id
    if entry.status == "cancelled":
        return [c.Decide(id, False)]
    match entry.payload:
        case {"approved": bool(yes)} | bool(yes):  # A question's answer can look like this too.
            return [c.Answer(id, entry.payload), c.Decide(id, yes)]
    return [c.Answer(id, entry.payload)]
