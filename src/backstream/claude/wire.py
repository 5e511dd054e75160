"""How a request's bytes reach Claude and the response's come back, and the SDK's way to do it."""

import contextlib
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Protocol

import aiohttp
import anthropic
import httpx2
import msgspec

from backstream.claude.failure import Failure

CONNECT_S = 10
_TIMEOUT = httpx2.Timeout(None, connect=CONNECT_S)  # `stream_idle_s` covers the rest.


class Listener(Protocol):
    def began(self, request_id: str | None) -> None: ...

    def receive(self, data: bytes) -> None:
        """One read of a successful response's body."""


class Wire(Protocol):
    async def post(self, body: list[bytes], headers: Mapping[str, str], listener: Listener) -> None:
        """Return at the body's end. Cancelling closes the connection.

        Raises `Failure` for an error status, `OSError` for the network, or what the listener does.
        """

    async def aclose(self) -> None: ...


async def _pass_on(request: Any, call_next: Callable[[Any], Awaitable[Any]]) -> Any:
    return await call_next(request)


class SDKWire:
    """Through an SDK client, with its credentials, proxies, middleware and cloud platform."""

    def __init__(self, client: Any, owned: bool) -> None:
        if isinstance(client, anthropic.AsyncAnthropicBedrock):
            client = client.with_middleware(_pass_on)  # With any, it turns AWS's frames into SSE.
        self._client = client
        self._owned = owned
        # Cloud clients and middleware read the body. The rest can take it already encoded.
        self._takes_bytes = type(client) is anthropic.AsyncAnthropic and not client.middleware

    async def post(self, body: list[bytes], headers: Mapping[str, str], listener: Listener) -> None:
        data = b"".join(body)
        payload = {"content": data} if self._takes_bytes else {"body": msgspec.json.decode(data)}
        options = {"headers": headers, "max_retries": 0, "timeout": _TIMEOUT}
        try:
            response = await self._client.post(
                "/v1/messages", cast_to=httpx2.Response, stream=True, options=options, **payload
            )
            async with (
                contextlib.aclosing(response),
                contextlib.aclosing(response.aiter_bytes()) as reads,
            ):
                listener.began(response.headers.get("request-id"))
                async for data in reads:
                    listener.receive(data)
        except anthropic.APIStatusError as error:
            listener.began(error.request_id)
            raise Failure.from_api(error.body, error.status_code, error.response.headers) from error
        except (anthropic.APIConnectionError, httpx2.HTTPError, aiohttp.ClientError) as error:
            raise ConnectionError(repr(error.__cause__ or error)) from error

    async def aclose(self) -> None:
        if self._owned:
            await self._client.close()
