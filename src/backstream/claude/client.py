"""Opens a streaming request through the official SDK, and hands over the bytes."""

import asyncio
import contextlib
import functools
import urllib.request
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Protocol

import aiohttp
import anthropic
import httpx2
import msgspec

from backstream.claude.failure import Failure
from backstream.claude.request import Request
from backstream.claude.transport import READER, Transport
from backstream.errors import ConfigError

_LAST_BYTES_S = 0.25
_TIMEOUT = httpx2.Timeout(None, connect=10)  # `stream_idle_s` covers the rest.
_NETWORK_ERRORS = (anthropic.APIConnectionError, aiohttp.ClientError, httpx2.HTTPError, OSError)


class Receiver(Protocol):
    request_id: str | None

    def receive(self, data: bytes) -> bool:
        """Take one read, and say whether the message is whole."""


def check_credentials() -> None:
    """Raise `ConfigError` unless the SDK finds something to sign in with."""
    with anthropic.Anthropic() as client:
        _require_credentials(client)


def _require_credentials(client: anthropic.Anthropic | anthropic.AsyncAnthropic) -> None:
    if not (client.api_key or client.auth_token or client.credentials):
        raise ConfigError("No Anthropic API key: set ANTHROPIC_API_KEY, or pass client= to Agent.")


async def _pass_on(request: Any, call_next: Callable[[Any], Awaitable[Any]]) -> Any:
    return await call_next(request)


class Claude:
    """One agent's way to Claude, on one event loop."""

    def __init__(self, client: Any, betas: Sequence[str], headers: Mapping[str, str]) -> None:
        self._own = client is None
        if self._own:
            _require_credentials(client := anthropic.AsyncAnthropic(max_retries=0))
            if _is_direct(client.base_url.host):
                client = client.with_options(http_client=httpx2.AsyncClient(transport=Transport()))
        elif not isinstance(getattr(client, "messages", None), anthropic.resources.AsyncMessages):
            raise ConfigError("client= must be an async client of the anthropic package.")
        self.is_bedrock = isinstance(client, anthropic.AsyncAnthropicBedrock)
        if self.is_bedrock:  # With any middleware, the SDK turns AWS's frames into SSE.
            client = client.with_middleware(_pass_on)
        self.provider = "aws.bedrock" if self.is_bedrock else "anthropic"
        if isinstance(client, anthropic.AsyncAnthropicVertex):
            self.provider = "gcp.vertex_ai"
        self.may_compact = True  # Until the endpoint turns it down.
        self._client = client
        # Cloud clients and middleware read the body. The rest can take it already encoded.
        self._takes_bytes = type(client) is anthropic.AsyncAnthropic and not client.middleware
        self._headers = {name.lower(): value for name, value in headers.items()}
        standing = {name.lower(): value for name, value in client.default_headers.items()}
        self._betas = [*betas, *filter(None, [(standing | self._headers).get("anthropic-beta")])]

    async def aclose(self) -> None:
        if self._own:
            await self._client.close()

    async def stream(self, request: Request, receiver: Receiver, idle_s: float) -> None:
        """Give each read to the receiver until it has the whole message.

        Raises `Failure`. Cancelling closes the connection.
        """
        loop = asyncio.get_running_loop()
        heard = loop.time()
        whole = False
        timer: asyncio.TimerHandle

        def watch() -> None:  # One coarse timer, since a timeout around each read costs more.
            nonlocal timer
            if loop.time() >= heard + idle_s:
                deadline.reschedule(0)
            else:
                timer = loop.call_at(heard + idle_s + 0.001, watch)

        timer = loop.call_later(idle_s, watch)
        try:
            async with asyncio.timeout(None) as deadline, contextlib.AsyncExitStack() as stack:
                response = await self._open(request)
                stack.push_async_callback(response.aclose)
                receiver.request_id = response.headers.get("request-id")
                if reader := response.extensions.get(READER):
                    read = reader.readany
                else:
                    chunks = contextlib.aclosing(response.aiter_bytes())
                    read = functools.partial(anext, await stack.enter_async_context(chunks), b"")
                while not whole and (data := await read()):
                    heard = loop.time()
                    whole = receiver.receive(data)
                # Only a body that was read to its end leaves its connection fit for reuse.
                timer.cancel()
                deadline.reschedule(loop.time() + _LAST_BYTES_S)
                while await read():
                    pass
        except anthropic.APIStatusError as error:
            receiver.request_id = error.request_id
            raise Failure.from_api(error.body, error.status_code, error.response.headers) from error
        except _NETWORK_ERRORS as error:
            if not whole:
                name = "stalled" if deadline.expired() else "connection_error"
                raise Failure("transient", name, repr(error.__cause__ or error)) from error
        finally:
            timer.cancel()
        if not whole:
            raise Failure("transient", "ended_early", "the body ended before message_stop")

    async def _open(self, request: Request) -> httpx2.Response:
        headers = self._headers
        if betas := [*self._betas, *request.betas]:
            headers = headers | {"anthropic-beta": ",".join(betas)}
        body = (
            {"content": request.body}
            if self._takes_bytes
            else {"body": msgspec.json.decode(request.body)}
        )
        response: httpx2.Response = await self._client.post(
            "/v1/messages",
            cast_to=httpx2.Response,
            stream=True,
            options={"headers": headers, "max_retries": 0, "timeout": _TIMEOUT},
            **body,
        )
        return response


def _is_direct(host: str) -> bool:
    """Through a proxy, the SDK's own transport does the work."""
    proxies = urllib.request.getproxies().keys() & {"http", "https", "all"}
    return not proxies or bool(urllib.request.proxy_bypass(host))
