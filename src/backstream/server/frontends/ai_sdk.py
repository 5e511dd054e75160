"""`/ai-sdk`: what `useChat` posts, and the routes that go with it."""

import contextlib
from collections import OrderedDict
from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal

import msgspec
from starlette.requests import HTTPConnection, Request
from starlette.responses import Response
from starlette.routing import BaseRoute
from starlette.types import Send

from backstream import commands as c
from backstream import plain
from backstream.errors import ConfigError, Refused
from backstream.server import http
from backstream.server.backend import Backend
from backstream.server.frontends import sse
from backstream.server.frontends.ai_sdk_chunks import ANSWER, Chunks, UIPart, messages
from backstream.server.frontends.follow import Follower
from backstream.server.frontends.posted import (
    FEW,
    Message,
    Posted,
    checked_id,
    max_body_bytes,
)
from backstream.server.frontends.turns import ASK, History

_MARK = (b"x-vercel-ai-ui-message-stream", b"v1")
_MAX_TOLD = 10_000


class _UIMessage(msgspec.Struct, gc=False):
    role: str
    parts: msgspec.Raw
    id: str = ""


Messages = Annotated[list[_UIMessage], FEW]


class Body(msgspec.Struct, rename="camel"):
    id: str
    messages: Messages
    trigger: Literal["submit-message", "regenerate-message"] = "submit-message"
    message_id: str | None = None
    context: msgspec.Raw = plain.NULL


class AiSdk:
    def __init__(self, backend: Backend, version: int) -> None:
        if version not in (6, 7):
            raise ConfigError(f"ai_sdk_version= must be 6 or 7, not {version!r}.")
        self._backend = backend
        self._version = version
        # A resume doesn't say what the client has, and 204 makes half an answer look whole. So an
        # ended turn is replayed, unless this node has sent its end. Forgetting one does no harm.
        self._told = OrderedDict[tuple[str, str], str | None]()

    def routes(self) -> list[BaseRoute]:
        gate = self._backend.gate
        return [
            http.route(gate, "/ai-sdk", self._post, "POST"),
            http.route(gate, "/ai-sdk/{id}/stream", self._resume, "GET"),
            http.route(gate, "/ai-sdk/{id}/messages", self._messages, "GET"),
        ]

    async def _post(self, request: Request, user: str, send: Send) -> Response | None:
        gate = self._backend.gate
        data = await http.read_body(gate, request, max_body_bytes(gate.limits))
        body = plain.parse(data, Body, bounded=False)
        async with self.following(request, user, body.id, body) as follower:
            return await sse.respond(follower, request, send, _MARK, last=b"data: [DONE]\n\n")

    async def _resume(self, request: Request, user: str, send: Send) -> Response | None:
        async with self.following(request, user, request.path_params["id"], None) as follower:
            return await sse.respond(follower, request, send, _MARK, last=b"data: [DONE]\n\n")

    async def _messages(self, request: Request, user: str, send: Send) -> Response:
        id = request.path_params["id"]
        async with self._backend.visit(request, user, id) as visit:
            history = await History.read(visit, request)
        self._note(user, id, history)
        return http.json(messages(history))

    @contextlib.asynccontextmanager
    async def following(
        self, connection: HTTPConnection, user: str, id: str, body: Body | None
    ) -> AsyncIterator[Follower]:
        """With no body, resume. Raises as `Backend.visit` does."""
        posted, held = _understand(body) if body else (Posted(), [])
        async with self._backend.visit(connection, user, id) as visit:
            history = History(visit, connection)
            told = None if body else self._told.get((user, id))
            chunks = Chunks(history, self._version, held, told)
            follower = Follower(visit, posted, chunks)
            yield follower
            if follower.finished and not chunks.was_reset:  # Version 6 stops reading at that.
                self._note(user, id, history)

    def _note(self, user: str, id: str, history: History) -> None:
        self._told[user, id] = history.transcript.cursor
        self._told.move_to_end((user, id))
        if len(self._told) > _MAX_TOLD:
            self._told.popitem(last=False)


def _understand(body: Body) -> tuple[Posted, list[UIPart]]:
    """Also gives the parts of the assistant message that the client will add to."""

    def parts(message: _UIMessage) -> list[UIPart]:
        index = next(index for index, it in enumerate(body.messages) if it is message)
        return list(plain.parse(message.parts, list[UIPart], f".messages[{index}].parts"))

    said = [it for it in body.messages if it.role in ("user", "assistant")]
    user = next((it for it in reversed(said) if it.role == "user"), None)
    held = parts(said[-1]) if said and said[-1] is not user else []
    if user:
        own = parts(user)
        again = body.trigger == "regenerate-message" or body.message_id == user.id
        message = Message(
            checked_id(user.id),
            [part.text for part in own if part.type == "text"],
            [(part.filename or "", part.url) for part in own if part.type == "file"],
            plain.parse(body.context, Any, ".context"),
            replace=again and said[-1] is user,
        )
    elif said and said[-1].id.endswith(ANSWER):  # The application posts only the last message.
        message = Message(checked_id(said[-1].id.removesuffix(ANSWER)))
    else:
        raise Refused("bad_request", "The request has no user message in `$.messages`.")
    posted = Posted(message)
    for part in held:
        asked, is_call, _ = (part.tool_call_id or "").partition(ASK)
        match part:
            case UIPart(approval={"id": str(id), "approved": bool(yes)}):
                posted.answers[id] = [c.Decide(id, yes)]
            case UIPart(
                state="output-available",
            ) if is_call:
                posted.answers[asked] = [c.Answer(asked, part.output)]
            case UIPart(
                state="output-error",
            ) if is_call:
                posted.answers[asked] = [c.Answer(asked, error=part.error_text or "It failed.")]
    return posted, held
