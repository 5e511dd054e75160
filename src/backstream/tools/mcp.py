"""An MCP server's tools as an agent's tools."""

import asyncio
import base64
import hashlib
import importlib
import importlib.util
import json
import logging
import os
import re
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Unpack
from urllib.parse import urlsplit

from backstream import threads
from backstream.errors import ConfigError, ToolError
from backstream.tools import schemas
from backstream.tools.context import Context
from backstream.tools.results import File
from backstream.tools.tool import Tool, ToolOptions, check_options

if TYPE_CHECKING:
    from backstream.tools.mcp_link import Link

log = logging.getLogger(__name__)

RETRY_WAIT_S = 2  # How long turns wait for a server that has failed to start before.
MAX_BACKOFF_S = 60


class MCPServer:
    """A server that is started with `command`, or reached at `url`. See `docs/mcp.md`.

    Tool options given as keywords apply to all its tools, and those in `options` to one each.
    `include`, `exclude` and `options` use the server's own names for its tools.
    """

    def __init__(
        self,
        *,
        command: str | os.PathLike[str] | None = None,
        args: Sequence[str | os.PathLike[str]] = (),
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        url: str | None = None,
        headers: Mapping[str, str] | None = None,
        auth: Any = None,
        include: Collection[str] | None = None,
        exclude: Collection[str] = (),
        options: Mapping[str, ToolOptions] | None = None,
        prefix: str = "",
        trust_hints: bool = False,
        show_progress: bool = False,
        connect_timeout: float = 30,
        **defaults: Unpack[ToolOptions],
    ) -> None:
        if importlib.util.find_spec("mcp") is None:
            raise ConfigError.missing_extra("MCPServer", "mcp")
        if any(isinstance(each, str) for each in (args, include, exclude)):
            raise ConfigError("MCPServer: args=, include= and exclude= take a list, not a string.")
        self._target: dict[str, Any]
        if command and not (url or headers or auth):
            self.name = os.path.basename(command)  # For logs: arguments and URLs can hold keys.
            self._target = {"command": os.fspath(command), "args": [str(arg) for arg in args]}
            self._target |= {"env": dict(env or {}), "cwd": cwd and os.fspath(cwd)}
        elif url and re.match("https?://", url, re.I) and not (command or args or env or cwd):
            self.name = urlsplit(url).netloc.rpartition("@")[2]
            self._target = {"url": url, "headers": headers, "auth": auth}
        else:
            raise ConfigError(
                "MCPServer takes either command= (with args=, env=, cwd=) or an http(s) url="
                " (with headers=, auth=)."
            )
        self._options = options or {}
        for each in (defaults, *self._options.values()):
            check_options("MCPServer", each)
        self._defaults = defaults
        self._include = include
        self._exclude = exclude
        self._prefix = prefix and prefix.rstrip("_") + "_"
        self._trust_hints = trust_hints
        self._show_progress = show_progress
        self._connect_timeout = connect_timeout

        self._links: list[Link] = []  # Those still closing too.
        self._listing: list[Any] | None = None
        self._tools: Sequence[Tool] = ()
        self._attempts = 0  # Since the server last listed its tools.
        self._retry_at = 0.0

    def __repr__(self) -> str:
        return f"<MCPServer {self.name}>"

    async def tools(self) -> Sequence[Tool]:
        """The tools last listed, also while the server is down, which keeps the prompt cached."""
        link = self._open_link()
        if link is None and time.monotonic() >= self._retry_at:
            link = await self._connect()
        if link and self._listing is None:
            patience = self._connect_timeout if self._attempts <= 1 else RETRY_WAIT_S
            with suppress(TimeoutError):
                async with asyncio.timeout(link.started + patience - time.monotonic()):
                    await link.settled.wait()
        elif link:
            link.relist_if_old()
        return self._tools

    async def aclose(self) -> None:
        """Disconnect, and wait until the child process has gone. The next use starts afresh."""
        links = self._own_links()
        for link in links:
            link.close()
        if links:
            await asyncio.wait([link.task for link in links])
        self._listing, self._tools, self._attempts, self._retry_at = None, (), 0, 0

    def _own_links(self) -> list["Link"]:
        self._links = [link for link in self._links if not link.task.done()]
        return [link for link in self._links if link.task.get_loop() is asyncio.get_running_loop()]

    def _open_link(self) -> "Link | None":
        return next((link for link in self._own_links() if not link.ended), None)

    async def _connect(self) -> "Link":
        # Importing `mcp` takes most of a second.
        module = await threads.call(importlib.import_module, "backstream.tools.mcp_link")
        if (link := self._open_link()) is None:
            link = module.Link(self.name, self._target, self._connect_timeout, self._on_tools)
            self._links.append(link)
            self._retry_at = time.monotonic() + min(2 ** min(self._attempts, 9) - 1, MAX_BACKOFF_S)
            self._attempts += 1
        return link

    async def _call(self, name: str, arguments: dict[str, Any], ctx: Context[Any]) -> object:
        from backstream.tools.mcp_link import Gone

        async def on_progress(done: float, total: float | None, message: str | None) -> None:
            # Progress is public, and a server's messages tend to quote arguments and results.
            if message and self._show_progress:
                ctx.progress(message)
            else:
                ctx.progress(f"{done / total:.0%}" if total else f"{done:g} done")

        for _ in range(2):
            link = self._open_link() or await self._connect()
            was_connecting = not link.settled.is_set()
            with suppress(Gone):
                return _result(await link.call(name, arguments, on_progress))
            if was_connecting:
                break
        raise ToolError("The tool did not run, as its server is unavailable.")

    async def _on_tools(self, listing: list[Any]) -> None:
        if listing != self._listing:
            self._tools = await threads.call(self._adapt_all, listing)
            self._listing = listing
        self._attempts = 0

    def _adapt_all(self, listing: list[Any]) -> list[Tool]:
        listed = {each.name: each for each in sorted(listing, key=lambda each: each.name)}
        for name in {*self._options, *(self._include or ()), *self._exclude} - listed.keys():
            log.error("MCP server %s has no tool %r. It has %s", self.name, name, list(listed))
        names = _api_names([self._prefix + name for name in listed], r"[^a-zA-Z0-9_-]")
        tools = []
        for name, (original, each) in zip(names, listed.items(), strict=True):
            included = self._include is None or original in self._include
            if not included or original in self._exclude:
                continue
            try:
                tools.append(self._adapt(name, each))
            except Exception as error:
                log.error("MCP server %s: tool %r is left out. %s", self.name, original, error)
        return tools

    def _adapt(self, name: str, listed: Any) -> Tool:
        schema = _flattened(listed.input_schema)
        properties = schema.get("properties", {})
        renamed = dict(zip(_api_names(properties, r"[^a-zA-Z0-9_.-]"), properties, strict=True))
        if renamed.keys() != properties.keys():
            new = {old: new for new, old in renamed.items()}
            schema["properties"] = {new[old]: about for old, about in properties.items()}
            schema["required"] = [new.get(old, old) for old in schema.get("required", ())]

        async def run(arguments: dict[str, Any], ctx: Context[Any]) -> object:
            arguments = {renamed.get(key, key): value for key, value in arguments.items()}
            return await self._call(listed.name, arguments, ctx)

        options = ToolOptions()
        if self._trust_hints and (hints := listed.annotations):
            options["read_only"] = bool(hints.read_only_hint)
            options["idempotent"] = bool(hints.idempotent_hint)
        options = options | self._defaults | self._options.get(listed.name, ToolOptions())
        description = listed.description or listed.title or ""
        return Tool(name=name, description=description, input_schema=schema, run=run, **options)


def _api_names(names: Collection[str], forbidden: str) -> list[str]:
    """Names that the API takes, as like the given ones as they can be while still distinct."""
    result, taken = [], set(names)
    for name in names:
        new = re.sub(forbidden, "_", name)
        if not 0 < len(new) <= 64 or (new != name and new in taken):
            new = f"{new[:55]}_{hashlib.sha256(name.encode()).hexdigest()[:8]}"
        taken.add(new)
        result.append(new)
    return result


def _flattened(schema: dict[str, Any], root: dict[str, Any] | None = None) -> dict[str, Any]:
    """One object with every branch's properties, since the API takes no `anyOf` at the top.

    It admits more than the original, which the server still enforces.
    """
    root = root or schema
    flat = {key: value for key, value in schema.items() if key not in ("$ref", *schemas.COMBINERS)}
    groups = {key: schema[key] for key in schemas.COMBINERS if key in schema}
    if "$ref" in schema:
        groups["$ref"] = [schemas.resolve(root, schema["$ref"])]
    for key, group in groups.items():
        branches = [_flattened(branch, root) for branch in group]
        properties = flat["properties"] = dict(flat.get("properties", {}))
        for branch in branches:
            for name, about in branch.get("properties", {}).items():
                seen = properties.setdefault(name, about)
                properties[name] = about if seen == about else {"anyOf": [seen, about]}
        needs = [branch.get("required", []) for branch in branches]
        choice = key in ("anyOf", "oneOf")
        common = [n for need in needs for n in need if not choice or all(n in e for e in needs)]
        flat["required"] = list(dict.fromkeys([*flat.get("required", ()), *common]))
        if choice and all(needs):
            note = f"Give one of these sets of arguments: {json.dumps(needs)}"
            flat["description"] = f"{flat.get('description', '')} {note}".strip()
    return flat


def _result(result: Any) -> object:
    parts = [_part(block) for block in result.content]
    if not parts and result.structured_content is not None:
        parts = [json.dumps(result.structured_content, ensure_ascii=False)]
    texts = [part for part in parts if isinstance(part, str)]
    if result.is_error:
        raise ToolError("\n".join(texts))
    return "\n".join(texts) if len(texts) == len(parts) else parts


def _part(block: Any) -> str | File:
    body = block.resource if block.type == "resource" else block
    if hasattr(body, "text"):
        return str(body.text)
    if block.type in ("image", "resource"):
        with suppress(ValueError):
            data = base64.b64decode(body.data if block.type == "image" else body.blob)
            return File(data, str(getattr(body, "uri", "image")))
    if block.type == "resource_link":
        return str(block.model_dump_json(include={"uri", "name", "description"}, exclude_none=True))
    return f"[Content of type {block.type} was left out, as Claude can't read it.]"
