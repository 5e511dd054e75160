"""aiohttp under the SDK's client, with the response's reader in reach.

The SDK still builds and signs each request. Reading past its layers of iterators saves more CPU
per delta than all the rest of our work on it costs.
"""

import io
from collections.abc import AsyncIterator

import aiohttp
import httpx2

READER = "backstream.reader"


class Transport(httpx2.AsyncBaseTransport):
    """Belongs to the event loop that makes it."""

    def __init__(self) -> None:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=httpx2.create_ssl_context()),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(sock_connect=10),  # The caller watches for stalls.
        )

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        # aiohttp undoes the compression, so it offers the kinds that it knows.
        headers = [item for item in request.headers.multi_items() if item[0] != "accept-encoding"]
        body = await request.aread()
        response = await self._session.request(
            request.method,
            str(request.url),
            headers=headers,
            data=body if len(body) < 2**20 else io.BytesIO(body),  # A large one goes in pieces.
            allow_redirects=False,
        )
        return httpx2.Response(
            response.status,
            headers=[
                item for item in response.raw_headers if item[0].lower() != b"content-encoding"
            ],
            stream=_Body(response),
            extensions={READER: response.content},
        )

    async def aclose(self) -> None:
        await self._session.close()


class _Body(httpx2.AsyncByteStream):
    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._response = response

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self._response.content.iter_any()

    async def aclose(self) -> None:
        self._response.release()  # Closes the connection, unless the body was read to its end.
