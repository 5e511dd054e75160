"""What the application's hooks are told, and the queue that tells them."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from backstream import threads
from backstream.events import Reason, State
from backstream.tools.context import Context

log = logging.getLogger(__name__)

Hook = Callable[..., Any]
HookName = Literal["before_turn", "on_usage", "on_call", "on_turn_end"]


@dataclass(frozen=True)
class Usage:
    """The tokens of one request. The counts include the API's compaction, and `raw` is as sent."""

    model: str
    request_id: str | None
    failed: bool
    input_tokens: int
    output_tokens: int
    cache_creation_input_tokens: int
    cache_read_input_tokens: int
    raw: dict[str, Any] = field(repr=False)

    @classmethod
    def of(cls, model: str, request_id: str | None, failed: bool, raw: dict[str, Any]) -> "Usage":
        parts = [raw, *(i for i in raw.get("iterations") or () if i.get("type") == "compaction")]
        names = ("input", "output", "cache_creation_input", "cache_read_input")
        counts = {f"{n}_tokens": sum(part.get(f"{n}_tokens") or 0 for part in parts) for n in names}
        return cls(model, request_id, failed, raw=raw, **counts)


@dataclass(frozen=True)
class CallUpdate:
    """A call's new state, with its private details."""

    id: str
    name: str
    input: dict[str, Any]
    state: State
    result: str | list[dict[str, Any]] | None = None  # As Claude gets it.
    error: BaseException | None = None


@dataclass(frozen=True)
class TurnEnd:
    turn: str  # The id of the message that began it.
    reason: Reason
    message: str | None
    output: Any = None  # The validated result, if the agent has `output=`.


async def within(seconds: float, function: Hook, *args: Any) -> Any:
    """Call one of the application's functions. Whatever goes wrong raises an `Exception`."""
    task = asyncio.current_task()
    try:
        async with asyncio.timeout(seconds):
            return await threads.call(function, *args)
    except (SystemExit, asyncio.CancelledError) as error:
        if task and task.cancelling():
            raise
        raise RuntimeError(f"{function!r} raised {error!r}") from error


class HookQueue:
    """Calls a conversation's hooks in order, beside its turns, so a slow one holds up nothing."""

    def __init__(self, timeout_s: float, spawn: Callable[..., asyncio.Task[None]]) -> None:
        self._timeout_s = timeout_s
        self._spawn = spawn
        self._waiting: list[tuple[Hook, Context[Any], object]] = []
        self._task: asyncio.Task[None] | None = None

    def tell(self, hooks: Sequence[Hook], ctx: Context[Any], news: object) -> None:
        self._waiting += [(hook, ctx, news) for hook in hooks]
        if self._waiting and (self._task is None or self._task.done()):
            self._task = self._spawn(self._call_all())

    async def settled(self, timeout_s: float | None = None) -> None:
        if self._task and not self._task.done():
            await asyncio.wait([self._task], timeout=timeout_s)

    async def _call_all(self) -> None:
        while self._waiting:
            hook, ctx, news = self._waiting.pop(0)
            try:
                await within(self._timeout_s, hook, ctx, news)
            except Exception:
                log.exception("The hook %r failed", hook)
