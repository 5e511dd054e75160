"""A tool: what Claude is told of it, what the person is told of a call, and how it runs."""

import asyncio
import copy
import inspect
import logging
import math
import re
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, Literal, Protocol, TypedDict, runtime_checkable

from backstream import plain, threads
from backstream.errors import ConfigError, ToolError
from backstream.tools import schemas
from backstream.tools.context import Context
from backstream.tools.wording import Wording, compile_wording

log = logging.getLogger(__name__)

WORKING = "Working"
NEUTRAL_QUESTION = "Allow this action?"
MAX_LABEL_CHARS = 200
MAX_QUESTION_CHARS = 100_000

_NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")
# Control characters, and those that make text display in another order than it is read by a tool.
_DECEPTIVE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")

Status = str | Callable[..., str | None] | Literal[False]
Approve = str | bool | Callable[..., str | bool | Awaitable[str | bool | None] | None] | None
Enabled = Callable[[Context[Any]], bool | Awaitable[bool]] | None


class ToolOptions(TypedDict, total=False):
    """What every kind of tool can be declared with. See `docs/tools.md`."""

    status: Status
    approve: Approve
    enabled: Enabled
    read_only: bool
    idempotent: bool
    timeout: float | None
    show_sources: bool


def check_options(owner: str, options: Iterable[str]) -> None:
    """Raise `ConfigError` for a name that is not in `ToolOptions`."""
    known = ToolOptions.__annotations__
    if unknown := set(options) - known.keys():
        raise ConfigError(f"{owner} has no option {min(unknown)}=. It has {', '.join(known)}.")


class Tool:
    """A tool from a raw JSON schema. `run(arguments, ctx)` is sync or async.

    Raises `ConfigError` for anything that the API would reject or that could never work.
    """

    def __init__(
        self,
        *,
        name: str,
        description: str,
        input_schema: dict[str, Any],
        run: Callable[[dict[str, Any], Context[Any]], Any],
        status: Status = WORKING,
        approve: Approve = None,
        enabled: Enabled = None,
        read_only: bool = False,
        idempotent: bool = False,
        timeout: float | None = None,
        show_sources: bool = False,
    ) -> None:
        self.name = name
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise self._mistake("give it a name= of 1 to 64 of a-z, A-Z, 0-9, _ and -")
        if not callable(run):
            raise self._mistake("run= must be a function of the arguments and the context")
        if enabled is not None:
            threads.check_arguments(f"Tool {name!r}: enabled=", enabled, "ctx")
        if timeout is not None and not (
            isinstance(timeout, int | float) and 0 < timeout < math.inf
        ):
            raise self._mistake(
                f"timeout= must be a finite number of seconds above 0, not {timeout!r}"
            )
        if inspect.iscoroutinefunction(status):
            raise self._mistake("status= can't be async; use ctx.progress for what takes time")
        try:
            schema = schemas.for_api(input_schema)
        except ValueError as error:
            raise self._mistake(f"its input schema can't be used: {error}") from None

        self.definition: dict[str, Any] = {"name": name, "input_schema": schema}
        if description and description.strip():
            self.definition["description"] = plain.clean(description)
        self.run = run
        self.hidden = status is False
        self.enabled = enabled
        self.read_only = read_only
        self.idempotent = idempotent
        self.timeout = timeout
        self.show_sources = show_sources
        self._check = schemas.checker(schema)
        self._defaults = {
            argument: about.get("default") if isinstance(about, dict) else None
            for argument, about in schema.get("properties", {}).items()
        }
        self._status = self._wording("status", WORKING if status is False else status)
        self._approve: Wording | None = None
        if approve is not None and approve is not False:
            self._approve = self._wording("approve", (lambda: True) if approve is True else approve)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    async def is_enabled(self, ctx: Context[Any], timeout_s: float | None = None) -> bool:
        """Whether this turn gets the tool. If `enabled` raises or takes too long, it does not."""
        if self.enabled is None:
            return True
        try:
            async with asyncio.timeout(timeout_s):
                return bool(await threads.call(self.enabled, ctx))
        except Exception:
            log.exception("enabled= of tool %s failed, so the tool is left out", self.name)
            return False

    def validate(self, input: dict[str, Any]) -> dict[str, Any]:
        """The arguments for a call. Raises `ToolError` with what Claude should change."""
        try:
            return self._convert(input)
        except ValueError as error:
            raise ToolError(f"The tool did not run, as its input is invalid. {error}") from None

    def label(self, arguments: dict[str, Any], ctx: Context[Any]) -> str:
        """The call's status line. Never raises."""
        try:
            text = str(self._status(self._defaults | arguments, ctx) or "")
        except Exception:
            log.exception("status= of tool %s failed", self.name)
            return WORKING
        text = legible(" ".join(text.split(maxsplit=MAX_LABEL_CHARS)))
        return text[: MAX_LABEL_CHARS - 1] + "…" if len(text) > MAX_LABEL_CHARS else text or WORKING

    async def question(self, arguments: dict[str, Any], ctx: Context[Any]) -> str | None:
        """What to ask before the call, if anything. If this raises, the call must not run."""
        if self._approve is None:
            return None
        answer = await threads.call(self._approve, self._defaults | arguments, ctx)
        if answer is None or answer is False:
            return None
        if not isinstance(answer, str) or not answer.strip():
            label = self.label(arguments, ctx)
            return NEUTRAL_QUESTION if label == WORKING else f"{label}: {NEUTRAL_QUESTION.lower()}"
        if len(answer) > MAX_QUESTION_CHARS:
            raise ToolError("The tool did not run: its input is too long for a person to approve.")
        return legible(answer)

    async def invoke(self, arguments: dict[str, Any], ctx: Context[Any]) -> object:
        """Run the tool. Cancelling a sync one waits for its thread, unless cancelled again."""
        return await threads.call_to_end(self.run, arguments, ctx)

    def _convert(self, input: dict[str, Any]) -> dict[str, Any]:
        self._check(input)
        return copy.deepcopy(input)  # A tool that edits its arguments must not edit the history.

    def _wording(self, option: str, source: str | Callable[..., Any]) -> Wording:
        try:
            return compile_wording(source, self._defaults)
        except ValueError as error:
            raise self._mistake(f"{option}= can't be used: {error}") from None

    def _mistake(self, what: str) -> ConfigError:
        return ConfigError(f"Tool {self.name!r}: {what}.")


@runtime_checkable
class Toolset(Protocol):
    """Tools that are known only at run time, such as an MCP server's."""

    async def tools(self) -> Sequence[Tool]:
        """Called at each turn, so it must be cheap, and neither raise nor wait for a dead peer."""

    async def aclose(self) -> None:
        """Release everything. The toolset can be used again, also on another event loop."""


def legible(text: str) -> str:
    """Text that reads as it is, for a person who decides by it."""
    return _DECEPTIVE.sub("\ufffd", plain.clean(text).replace("\r\n", "\n"))
