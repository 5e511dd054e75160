"""The stand-in's server: it checks each request, then plays the next reply."""

import asyncio
import inspect
import os
import socket
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self

import msgspec
from aiohttp import web

from backstream.testing import rules
from backstream.testing.render import Renderer
from backstream.testing.replies import (
    AnyReply,
    Fault,
    HTTPError,
    Json,
    Raw,
    Reply,
    Reset,
    Signal,
    Stall,
)
from backstream.testing.request import Platform, Request
from backstream.testing.wire import Wire, error_response

if TYPE_CHECKING:
    from anthropic import AsyncAnthropic

_KEY = "fake-claude-key"
_ROUTES: dict[str, Platform] = {
    "/v1/messages": "anthropic",
    "/anthropic/v1/messages": "anthropic",  # Foundry and Bedrock Mantle.
    "/model/{model}/invoke-with-response-stream": "bedrock",
    "/v1/projects/{project}/locations/{region}/publishers/anthropic/models/"
    "{model}:streamRawPredict": "vertex",
}


class FakeClaude:
    """Speaks the Messages API on loopback, from a thread of its own, inside a `with` block.

    Each valid request takes the next scripted reply, or else `respond(request)`. A request that
    breaks a rule takes none: it gets a 400 and joins `rejected`. `reject(request)` adds a rule
    by returning its message, and `window` is the context window in tokens. Both functions run
    on the stand-in's event loop, and what they raise is raised again when the block ends.
    Connections close after each reply unless `keep_alive`, so that no client needs closing.
    """

    def __init__(
        self,
        *replies: AnyReply,
        respond: Callable[[Request], AnyReply | Awaitable[AnyReply]] | None = None,
        reject: Callable[[Request], str | None] | None = None,
        window: int | None = None,
        keep_alive: bool = False,
    ) -> None:
        self.respond, self.reject, self.window = respond, reject, window
        self.requests: list[Request] = []  # The rejected ones too.
        self._keep_alive = keep_alive
        self._script: deque[AnyReply] = deque()
        self._memory = rules.Memory()
        self._streams: set[Signal] = set()
        self._failure: Exception | None = None
        self._url: str | None = None
        self.script(*replies)

    def script(self, *replies: AnyReply) -> None:
        """Append replies. Safe to call from any thread."""
        self._script.extend([_checked(reply) for reply in replies])

    @property
    def url(self) -> str:
        if self._url is None:
            raise RuntimeError("FakeClaude is not running: use it in a `with` block.")
        return self._url

    @property
    def env(self) -> dict[str, str]:
        """The variables that point the SDK's default client, in any process, at the stand-in."""
        return {"ANTHROPIC_BASE_URL": self.url, "ANTHROPIC_API_KEY": _KEY}

    @property
    def rejected(self) -> list[Request]:
        return [request for request in self.requests if request.why]

    @property
    def open_streams(self) -> int:
        return len(self._streams)

    async def idle(self) -> None:
        """Wait until the streams that are open now have ended, or their clients have hung up."""
        for ended in self._streams.copy():
            await ended.wait()

    def client(self, **options: Any) -> "AsyncAnthropic":
        """An SDK client for the stand-in that ignores this machine's keys, headers and proxies."""
        import anthropic

        # The SDK has no switch for this variable, but a header can be omitted by name.
        lines = os.environ.get("ANTHROPIC_CUSTOM_HEADERS", "").split("\n")
        omitted = {line.split(":")[0].strip(): anthropic.omit for line in lines if ":" in line}
        settings: Json = {"base_url": self.url, "api_key": _KEY, "open_telemetry": False} | options
        settings["default_headers"] = omitted | options.get("default_headers", {})
        if "http_client" not in settings:
            settings["http_client"] = anthropic.DefaultAsyncHttpxClient(trust_env=False)
        return anthropic.AsyncAnthropic(**settings)

    def __enter__(self) -> Self:
        # Bound here, so that a client can connect at once: the thread accepts when it is ready.
        listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
        self._url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self._closing = Signal()
        self._thread = threading.Thread(
            target=asyncio.run, args=[self._serve(listener)], name="FakeClaude", daemon=True
        )
        self._thread.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._closing.set()
        self._thread.join()
        if self._failure:
            raise self._failure

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *exc_info: object) -> None:
        await asyncio.to_thread(self.__exit__)

    async def _serve(self, listener: socket.socket) -> None:
        app = web.Application(client_max_size=0)
        for path, platform in _ROUTES.items():
            app.router.add_post(path, self._handler(platform))
        runner = web.AppRunner(
            app, handler_cancellation=True, shutdown_timeout=0.001, access_log=None
        )
        await runner.setup()
        await web.SockSite(runner, listener, backlog=4096).start()
        await self._closing.wait()
        await runner.cleanup()

    def _handler(
        self, platform: Platform
    ) -> Callable[[web.Request], Awaitable[web.StreamResponse]]:
        async def handle(http: web.Request) -> web.StreamResponse:
            request = Request({}, http.headers, http.path, platform, raw=await http.read())
            request.model = http.match_info.get("model", "")
            self._streams.add(ended := Signal())
            try:
                return await self._play(http, request, await self._reply_to(request))
            finally:
                self._streams.remove(ended)
                ended.set()

        return handle

    async def _reply_to(self, request: Request) -> AnyReply:
        try:
            refusal = self._refusal(request)
            request.why = refusal.message if refusal else None
            self.requests.append(request)
            if refusal:
                return refusal
            if request.platform != "bedrock" and not request.body.get("stream"):
                return _misuse("FakeClaude answers only streaming requests.")
            if self._script:
                return self._script.popleft()
            if self.respond is None:
                return _misuse(f"FakeClaude has no reply left for request {len(self.requests)}.")
            reply = self.respond(request)
            return _checked(await reply if inspect.isawaitable(reply) else reply)
        except Exception as error:
            self._failure = self._failure or error
            return _misuse(f"A function given to FakeClaude raised {error!r}.")

    def _refusal(self, request: Request) -> HTTPError | None:
        if len(request.raw) > rules.MAX_REQUEST_MB[request.platform] * 10**6:
            return HTTPError(413, "Request exceeds the maximum allowed number of bytes.")
        try:
            request.body = msgspec.json.decode(request.raw, type=Json)
        except ValueError as error:  # A lone surrogate is one such error.
            return HTTPError(400, f"The request body is not valid JSON: {error}")
        request.model = request.model or request.body.get("model", "")
        why = rules.broken_rule(request, self._memory, self.window)
        if not why and self.reject:
            why = self.reject(request)
        return HTTPError(400, str(why)) if why else None

    async def _play(
        self, http: web.Request, request: Request, reply: AnyReply
    ) -> web.StreamResponse:
        aws = request.platform == "bedrock"
        steps: Iterable[Json | bytes | Fault]
        if isinstance(reply, HTTPError):
            response = error_response(reply, aws)
            response.force_close()
            return response
        if isinstance(reply, Raw):
            steps, seed = [reply.data], reply.seed
        elif isinstance(reply, Reset | Stall):  # Alone, these strike before the headers.
            steps, seed = [reply], None
        else:
            reply = reply if isinstance(reply, Reply) else Reply(reply)
            steps, seed = Renderer(reply, request, self._memory).steps(), reply.seed
        wire = Wire(http, aws, seed, self._keep_alive)
        with suppress(ConnectionError):  # The client hung up.
            await wire.play(steps)
        return wire.response


def _checked(reply: AnyReply) -> AnyReply:
    if not isinstance(reply, Reply | Raw | HTTPError):
        Reply(reply)  # Raises if it is no part either.
    return reply


def _misuse(message: str) -> HTTPError:
    """A status that the API never uses, so that no client retries it or repairs its history."""
    return HTTPError(418, message, type="fake_claude_error", headers={"x-should-retry": "false"})
