"""`/conversations` with its files, the frontends' Stop, and `/healthz`."""

import asyncio
from typing import Annotated
from urllib.parse import quote

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route
from starlette.types import Send

from backstream import commands, plain
from backstream.errors import ConfigError, Refused, StoreError
from backstream.server import http
from backstream.server.backend import Backend
from backstream.server.conversations import Conversations

_HEALTH_S = 3


class _Page(msgspec.Struct):
    before: Annotated[float, msgspec.Meta(ge=0, le=1e11)] | None = None
    limit: Annotated[int, msgspec.Meta(ge=1, le=1000)] = 100


class _Renaming(msgspec.Struct):
    title: str


def routes(backend: Backend, conversations: Conversations) -> list[BaseRoute]:
    gate, limits = backend.gate, backend.limits

    async def list_(request: Request, user: str, send: Send) -> Response:
        gate.spend(user, "commands")
        page = plain.parse(dict(request.query_params), _Page)
        found = await conversations.list(user, before=page.before, limit=page.limit)
        return http.json({"conversations": found})

    async def change(request: Request, user: str, send: Send) -> Response:
        gate.spend(user, "commands")
        if request.method == "DELETE":
            await conversations.delete(user, request.path_params["id"])
        else:
            data = await http.read_body(gate, request, limits.max_frame_bytes)
            body = plain.parse(data, _Renaming)
            await conversations.rename(user, request.path_params["id"], body.title)
        return Response(status_code=204)

    async def upload(request: Request, user: str, send: Send) -> Response:
        gate.spend(user, "uploads")
        async with backend.visit(request, user, request.path_params["id"]) as visit:
            data = await http.read_body(gate, request, limits.max_file_bytes, "The file")
            name = request.query_params.get("name", "")
            return http.json(await visit.service.attach(visit.conversation.key, name, data))

    async def download(request: Request, user: str, send: Send) -> Response:
        async with backend.visit(request, user, request.path_params["id"]) as visit:
            key, store = visit.conversation.key, visit.service.node.store
            file = await visit.conversation.file(request.path_params["file"])
            if not file or (data := await store.file_data(key, file.id)) is None:
                raise Refused("not_found", "There is no such file.")
        headers = {
            "Content-Disposition": f"attachment; filename*=UTF-8''{quote(file.name, safe='')}",
            "Content-Security-Policy": "sandbox; default-src 'none'",
            "Cross-Origin-Resource-Policy": "same-origin",
            "X-Content-Type-Options": "nosniff",
            "Cache-Control": "no-store",
        }
        return Response(data, headers=headers, media_type=file.media_type)

    async def stop(request: Request, user: str, send: Send) -> Response:
        async with backend.visit(request, user, request.path_params["id"]) as visit:
            await visit.submit(commands.Stop())
        return Response(status_code=204)

    async def health(request: Request) -> Response:
        try:
            async with asyncio.timeout(_HEALTH_S):
                service = await backend.service()
                await service.node.store.check()
        except (StoreError, ConfigError, TimeoutError) as error:
            return http.refusal(StoreError(f"The health check failed: {error!r}"))
        if service.phase != "serving":
            return http.refusal(Refused("unavailable", "The server is shutting down."))
        return http.json({"status": "ok"})

    return [
        http.route(gate, "/conversations", list_, "GET"),
        http.route(gate, "/conversations/{id}", change, "PATCH", "DELETE"),
        http.route(gate, "/conversations/{id}/files", upload, "POST"),
        http.route(gate, "/conversations/{id}/files/{file}", download, "GET"),
        http.route(gate, "/ai-sdk/{id}/stop", stop, "POST"),
        http.route(gate, "/ag-ui/{id}/stop", stop, "POST"),
        Route("/healthz", health),
    ]
