"""One connection to an MCP server. A single task opens, holds and closes it, as `mcp` requires."""

import asyncio
import contextvars
import logging
import math
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, nullcontext, suppress
from typing import Any

import anyio
import httpx2
from mcp import Client, MCPError, StdioServerParameters, stdio_client, types
from mcp.client.oauth import OAuthError
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import SessionNotFoundError

from backstream import threads
from backstream.errors import OutcomeUnknown, ToolError

log = logging.getLogger(__name__)

RELIST_S = 60
_MAX_PAGES = 100
_MAX_EVENT_BYTES = 50_000_000


class Gone(Exception):
    """The connection had ended before the call, so the server did nothing."""


class Link:
    """Starts connecting at once, and is never reopened."""

    def __init__(
        self,
        name: str,
        target: dict[str, Any],
        timeout_s: float,
        on_tools: Callable[[list[types.Tool]], Awaitable[None]],
    ) -> None:
        self.started = self._listed = time.monotonic()
        self.settled = asyncio.Event()  # Connected, or failed to.
        self.ended = False
        self._name = name
        self._target = target
        self._timeout_s = timeout_s
        self._on_tools = on_tools
        self._client: Client | None = None
        self._calls = 0
        self._wake = asyncio.Event()
        self._scope = anyio.CancelScope()
        # In an empty context, since it outlives the turn that happened to start it.
        self.task = asyncio.create_task(self._own(), context=contextvars.Context())

    def close(self) -> None:
        """Begin closing. `task` ends once the child has gone; cancelling it could leak that."""
        self.ended = True
        self.settled.set()
        self._scope.cancel()

    def relist_if_old(self) -> None:
        if time.monotonic() - self._listed > RELIST_S:
            self._wake.set()

    async def call(self, name: str, arguments: dict[str, Any], on_progress: Any) -> Any:
        """Raises `Gone` or `ToolError` if the tool did not run, else `OutcomeUnknown`."""
        await self.settled.wait()
        if self._client is None or self.ended:
            raise Gone
        self._calls += 1
        try:
            return await self._client.call_tool(name, arguments, progress_callback=on_progress)
        except SessionNotFoundError:
            self.close()
            raise Gone from None
        except Exception as error:
            log.warning("MCP server %s failed a call to %s: %r", self._name, name, error)
            self._wake.set()
            raise _outcome(error) from error
        finally:
            self._calls -= 1

    async def _own(self) -> None:
        try:
            # Outside the scope, so that closing never interrupts starting or reaping a child.
            async with self._http() if "url" in self._target else self._stdio() as transport:
                with self._scope:
                    self._scope.deadline = anyio.current_time() + self._timeout_s
                    async with Client(
                        transport,
                        message_handler=self._on_message,
                        cache=None,
                        validate_tool_results=False,  # The tool has run, so Claude gets what came.
                    ) as client:
                        await self._serve(client)
                if not self.settled.is_set() and not self.ended:
                    self._fail(TimeoutError(f"no answer in {self._timeout_s:g} s"))
        except Exception as error:
            self._fail(error)
        finally:
            self.close()

    async def _serve(self, client: Client) -> None:
        try:
            await self._list(client)
            self._scope.deadline = math.inf
            self._client = client
            self.settled.set()
            while await self._wake.wait() and not self.ended:
                self._wake.clear()
                try:
                    with anyio.fail_after(self._timeout_s):
                        await self._list(client)
                except Exception:
                    if not self._calls:  # A new connection may do better, but not at their cost.
                        raise
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        log.error("MCP server %s is unavailable: %r", self._name, error)
        self.close()

    async def _list(self, client: Client) -> None:
        self._listed = time.monotonic()
        tools, cursor = [], None
        for _ in range(_MAX_PAGES):
            page = await client.list_tools(cursor=cursor)
            tools += page.tools
            if not (cursor := page.next_cursor):
                break
        await self._on_tools(tools)

    async def _on_message(self, message: Any) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._wake.set()

    @asynccontextmanager
    async def _http(self) -> AsyncIterator[Any]:
        http = await threads.call(  # Loading certificates takes a while.
            httpx2.AsyncClient,
            headers=self._target["headers"],
            auth=self._target["auth"],
            timeout=httpx2.Timeout(self._timeout_s, read=None),  # The tool's timeout applies.
            limits=httpx2.Limits(max_connections=None),
        )
        transport = streamable_http_client(
            self._target["url"],
            http_client=http,
            max_sse_event_size=_MAX_EVENT_BYTES,
            keep_open_on_network_error=True,  # Or one call's failure would end all the others.
        )
        async with http:
            yield transport

    @asynccontextmanager
    async def _stdio(self) -> AsyncIterator[Any]:
        """Relays the child's output, to see it end: `mcp` would say so only by failing a call."""
        send, receive = anyio.create_memory_object_stream[Any]()

        async def relay(output: Any) -> None:
            with send, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                async for message in output:
                    await send.send(message)
            if not self.ended:
                log.warning("MCP server %s exited", self._name)
                self.ended = True
                self._wake.set()

        child = stdio_client(StdioServerParameters(**self._target), sys.__stderr__ or sys.stderr)
        with send, receive:
            async with child as (output, input), anyio.create_task_group() as tasks:
                tasks.start_soon(relay, output)
                yield nullcontext((receive, input))
                tasks.cancel_scope.cancel()


def _outcome(error: Exception) -> ToolError:
    if isinstance(error, MCPError) and error.code in (types.INVALID_PARAMS, types.METHOD_NOT_FOUND):
        return ToolError(error.message)
    # Failing to connect proves nothing by itself: `mcp` also connects to resume a broken reply.
    cause = error.__cause__
    if isinstance(error, OAuthError) or (
        isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout)
        and b'"tools/call"' in cause.request.read()
    ):
        return ToolError("The tool did not run, as its server is unavailable.")
    return OutcomeUnknown("The tool's server failed during the call.")
