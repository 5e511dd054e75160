"""An agent's way to Claude: its credentials, its wire, and a watch for streams that stall."""

import asyncio
import importlib
import time
import urllib.request
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import anthropic

from backstream.claude.direct import DirectWire
from backstream.claude.failure import Failure
from backstream.claude.request import Request
from backstream.claude.wire import SDKWire, Wire
from backstream.errors import ConfigError

_LAST_BYTES_S = 0.25


class Receiver(Protocol):
    request_id: str | None

    def receive(self, data: bytes) -> bool:
        """Take one read, and say whether the message is whole."""


class Claude:
    """On one event loop. With no `client`, one is made from `options` and the environment."""

    def __init__(
        self,
        client: Any,
        options: Mapping[str, Any],
        betas: Sequence[str],
        headers: Mapping[str, str],
    ) -> None:
        if owned := client is None:
            client = anthropic.AsyncAnthropic(**options)
        elif not isinstance(getattr(client, "messages", None), anthropic.resources.AsyncMessages):
            raise ConfigError("client= must be an async client of the anthropic package.")
        self.is_bedrock = isinstance(client, anthropic.AsyncAnthropicBedrock)
        self.provider = "anthropic"
        if self.is_bedrock:
            self.provider = "aws.bedrock"
            _require("botocore", "Bedrock")
        elif isinstance(client, anthropic.AsyncAnthropicVertex):
            self.provider = "gcp.vertex_ai"
            if not client.access_token:
                _require("google.auth", "Vertex")
        self.may_compact = True  # Until the endpoint turns it down.

        self._headers = {name.lower(): value for name, value in headers.items()}
        standing = {name.lower(): value for name, value in client.default_headers.items()}
        standing |= self._headers
        if type(client) is anthropic.AsyncAnthropic and not (
            standing.keys() & {"authorization", "x-api-key"}
            or client.credentials
            or client.middleware
        ):
            raise ConfigError("No Anthropic API key: set ANTHROPIC_API_KEY, or pass api_key=.")
        self._betas = [*betas, *filter(None, [standing.pop("anthropic-beta", None)])]
        self._wire: Wire = SDKWire(client, owned)
        if owned and _needs_only_a_key(client):
            self._wire = DirectWire(client.base_url.join("v1/messages"), standing)
            self._headers = {}

    async def aclose(self) -> None:
        await self._wire.aclose()

    async def stream(self, request: Request, receiver: Receiver, idle_s: float) -> None:
        """Give each read to the receiver until it has the whole message.

        Raises `Failure`. Cancelling closes the connection.
        """
        headers = self._headers
        if betas := [*self._betas, *request.betas]:
            headers = headers | {"anthropic-beta": ",".join(betas)}
        watch = _Watch(receiver, idle_s)
        try:
            async with watch.deadline:
                await self._wire.post(request.body, headers, watch)
        except OSError as error:
            if not watch.whole:
                name = "stalled" if watch.deadline.expired() else "connection_error"
                raise Failure("transient", name, repr(error)) from error
        finally:
            watch.timer.cancel()
        if not watch.whole:
            raise Failure("transient", "ended_early", "the body ended before message_stop")


class _Watch:
    """Ends a silent request. It has one coarse timer, since one for each read costs more."""

    def __init__(self, receiver: Receiver, idle_s: float) -> None:
        self.whole = False
        self.deadline = asyncio.timeout(None)
        self._loop = asyncio.get_running_loop()
        self._receiver = receiver
        self._idle_s = idle_s
        self._heard = time.monotonic()
        self.timer = self._loop.call_later(idle_s, self._look)

    def began(self, request_id: str | None) -> None:
        self._receiver.request_id = request_id

    def receive(self, data: bytes) -> None:
        if self.whole:
            return
        self._heard = time.monotonic()
        if self._receiver.receive(data):
            # Only a body that was read to its end leaves its connection fit for reuse.
            self.whole, self._idle_s = True, _LAST_BYTES_S
            self.timer.cancel()
            self.timer = self._loop.call_later(_LAST_BYTES_S, self._look)

    def _look(self) -> None:
        if (left_s := self._heard + self._idle_s - time.monotonic()) > 0:
            self.timer = self._loop.call_later(left_s + 0.001, self._look)
        else:
            self.deadline.reschedule(0)


def _require(module: str, platform: str) -> None:
    try:
        importlib.import_module(module)
    except ImportError as error:
        raise ConfigError.missing_extra(platform, platform.lower()) from error


def _needs_only_a_key(client: anthropic.AsyncAnthropic) -> bool:
    """Not so with a proxy, a token that expires, or more than an address in the URL."""
    url = client.base_url
    proxies = urllib.request.getproxies().keys() & {"http", "https", "all"}
    proxied = bool(proxies) and not urllib.request.proxy_bypass(url.host)
    plain_url = url.scheme in ("http", "https") and not (url.userinfo or url.query)
    return plain_url and not proxied and not client.credentials
