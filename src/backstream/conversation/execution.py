"""One call of a tool: its start, its time limit, Stop, and its result."""

import asyncio
import copy
import dataclasses
import inspect
import logging
from collections.abc import Callable
from typing import Any

from backstream import plain, telemetry
from backstream import records as r
from backstream.conversation.channel import CallChannel, Interrupted
from backstream.conversation.hooks import CallUpdate
from backstream.conversation.run import Run
from backstream.conversation.state import Call
from backstream.errors import OutcomeUnknown, ToolError
from backstream.events import State
from backstream.tools import results
from backstream.tools.tool import Tool

log = logging.getLogger(__name__)

NOT_RUN = "The turn was stopped, so this was not done."
UNKNOWN = (
    "The outcome of this action is unknown: it may or may not have happened. Do not try it"
    " again. Tell the person, so that it can be checked."
)
_BUSY = "The tool did not run: too many tools are running. Tell the person to try again later."

Content = str | list[r.Block]


class Execution:
    def __init__(self, run: Run, call: Call) -> None:
        self.call = call
        self.tool = tool = run.tools.get(call.name)
        self.read_only = bool(tool and tool.read_only)
        self.repeatable = bool(tool and (tool.read_only or tool.idempotent))
        self.arguments: dict[str, Any] = {}
        self._run = run
        self._ctx = dataclasses.replace(run.ctx, call_id=call.id)
        self._rerun = call.started is not None
        self._give_back: Callable[..., None] | None = None

    async def claim(self) -> bool:
        """Take a slot and add the call's start to the journal, or fail it if there is none."""
        run, limits = self._run, self._run.limits
        shares = run.host.shares(
            "tools", run.key.user, limits.max_running_tools, limits.max_running_tools_per_user
        )
        shares["tool", self.call.name] = limits.max_running_calls_per_tool
        if not self._rerun and not run.setup.slots.has_room(shares):
            log.warning(
                "Refused a call of %r for %r: too many are running", self.call.name, run.key
            )
            await self.finish("failed", _BUSY)
            return False
        self._give_back = run.setup.slots.take(shares)
        run.journal.add(r.Started(self.call.id, not self.read_only, self.repeatable))
        return True

    def release(self) -> None:
        """Give back the slot of a call that never got to run."""
        if self._give_back:
            self._give_back()
            self._give_back = None

    async def execute(self) -> None:
        """Run the tool and commit its result. If this is cancelled, one with effects may finish."""
        assert self.tool and self._give_back
        run = self._run
        if run.turn.stopping and not self._rerun:
            await self.finish("stopped", NOT_RUN)
            return
        timeout_s = self.tool.timeout or run.limits.tool_timeout_s
        channel = CallChannel(run, self.call)
        self.tell("running")
        with telemetry.call(self.call.name, self.call.id) as span:
            task = run.host.spawn(self._invoke(self.tool, channel))
            task.add_done_callback(self._give_back)  # A thread keeps its slot until it returns.
            self._give_back = None
            try:
                async with asyncio.timeout(timeout_s) as channel.clock:
                    await self._wait(task, channel)
            except TimeoutError:
                log.error("Tool %r timed out after %g s for %r", self.call.name, timeout_s, run.key)
                await self._cut_short(task, channel, "failed", "The tool timed out.")
            except asyncio.CancelledError:
                channel.close()
                timer = task.get_loop().call_later(0 if self.repeatable else timeout_s, task.cancel)
                task.add_done_callback(lambda _: timer.cancel())
                raise
            else:
                await self._conclude(task, channel)
            if self.call.finished and self.call.finished.state != "done":
                span.fail(self.call.finished.state)
        await run.journal.commit()

    async def _invoke(self, tool: Tool, channel: CallChannel) -> Content | BaseException:
        try:
            value = await tool.invoke(
                self.arguments, dataclasses.replace(self._ctx, channel=channel)
            )
            value = await value if inspect.isawaitable(value) else value  # A forgotten `await`.
            if isinstance(value, Exception):  # A forgotten `raise`.
                return value
            return await results.to_content(value, self._run.limits.max_result_chars)
        except (asyncio.CancelledError, KeyboardInterrupt):
            raise
        except BaseException as error:
            return error

    async def _wait(self, task: asyncio.Task[Any], channel: CallChannel) -> None:
        run = self._run
        await asyncio.wait([task, run.interrupted], return_when=asyncio.FIRST_COMPLETED)
        can_be_dropped = self.read_only if run.turn.stopping else self.repeatable
        if not task.done() and not can_be_dropped:
            if run.turn.stopping:
                channel.progress("Stopping after this step")
            await asyncio.wait([task])

    async def _conclude(
        self, task: asyncio.Task[Content | BaseException], channel: CallChannel
    ) -> None:
        channel.close()
        if not task.done():
            task.cancel()
            if self._run.turn.stopping:  # Otherwise the node is leaving, and the next reruns it.
                await self._cut_short(task, channel, "stopped", NOT_RUN)
        elif task.cancelled():
            await self._cut_short(task, channel, "failed", "The tool failed.")
        elif isinstance(outcome := task.result(), BaseException):
            await self.fail(outcome)
        else:
            await self.finish("done", outcome)

    async def _cut_short(
        self, task: asyncio.Task[Any], channel: CallChannel, state: State, text: str
    ) -> None:
        channel.close()
        if not task.cancelling():
            task.cancel()
        await (self.finish(state, text) if self.read_only else self.finish("unknown", UNKNOWN))

    async def fail(self, error: BaseException) -> None:
        state: State = "stopped" if isinstance(error, Interrupted) else "failed"
        text = str(error)
        if isinstance(error, OutcomeUnknown) and not self.read_only:
            state, text = "unknown", f"{UNKNOWN} {error}"
        elif not isinstance(error, ToolError):
            log.error("Tool %r failed for %r", self.call.name, self._run.key, exc_info=error)
            text = "The tool failed."
        await self.finish(state, text, error)

    async def finish(
        self, state: State, content: Content, error: BaseException | None = None
    ) -> None:
        run = self._run
        if state != "done":
            content = results.error_content(plain.clean(str(content)), run.limits.max_result_chars)
        self.tell(state, content, error)
        if state == "unknown":  # Told first, so that another crash cannot keep it from the hook.
            await run.hooks.settled()
        show_sources = bool(self.tool and self.tool.show_sources)
        run.journal.add(r.Finished(self.call.id, state, content, show_sources))

    def tell(
        self, state: State, result: Content | None = None, error: BaseException | None = None
    ) -> None:
        if self._run.host.hooks("on_call"):
            # Copies, since a hook that redacts them for its log must not change what runs.
            input, result = copy.deepcopy((self.call.input, result))
            update = CallUpdate(self.call.id, self.call.name, input, state, result, error)
            self._run.tell("on_call", update, self._ctx)
