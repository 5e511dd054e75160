"""The ASGI app: every route, under one gate."""

import contextlib
import logging
from collections.abc import AsyncIterator

from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Router
from starlette.types import ASGIApp, Receive, Scope, Send

from backstream.errors import ConfigError
from backstream.server import page as pages
from backstream.server import rest, ws
from backstream.server.backend import Backend
from backstream.server.conversations import Conversations
from backstream.server.frontends import ag_ui, ai_sdk_ws
from backstream.server.frontends.ai_sdk import AiSdk

log = logging.getLogger(__name__)


class App:
    """Made by `agent.app(...)`."""

    def __init__(self, backend: Backend, page: pages.Page | None, ai_sdk_version: int) -> None:
        self.backend = backend
        self.gate = backend.gate
        self.conversations = Conversations(backend)
        ai_sdk = AiSdk(backend, ai_sdk_version)
        routes = [
            *ws.routes(backend),
            *ai_sdk.routes(),
            *ai_sdk_ws.routes(backend, ai_sdk),
            *ag_ui.routes(backend),
            *rest.routes(backend, self.conversations),
            *pages.routes(page or pages.Page()),
        ]
        self._app: ASGIApp = Router(routes, lifespan=self.lifespan)
        if self.gate.origins:
            self._app = CORSMiddleware(
                self._app,
                allow_origins=self.gate.origins,
                allow_methods=["GET", "POST", "PATCH", "DELETE"],
                allow_headers=["*"],
                allow_credentials=True,
                expose_headers=["x-vercel-ai-ui-message-stream"],
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)

    @contextlib.asynccontextmanager
    async def lifespan(self, app: object = None) -> AsyncIterator[None]:
        """Recover at boot and drain at shutdown. Pass it to the app that mounts this one."""
        service = await self.backend.service()
        try:
            try:
                await service.claude()  # So that the first message does not wait for the SDK.
            except ConfigError as error:
                log.error("%s", error)
            yield
        finally:
            await self.backend.close()
