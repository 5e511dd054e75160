"""An agent as a tool.

Each call is a conversation of its own, named after the call. So a call that runs again after a
crash finds that conversation and carries on, and the promises hold inside it as they do outside.
"""

import asyncio
import contextlib
import math
from typing import Any

from backstream import commands as c
from backstream import events as e
from backstream import records as r
from backstream.conversation.channel import CallChannel, Interrupted, Unanswered
from backstream.conversation.conversation import Conversation
from backstream.conversation.host import Setup
from backstream.conversation.service import Service
from backstream.errors import BackstreamError, OutcomeUnknown, Refused, ToolError
from backstream.tools.context import Context
from backstream.tools.tool import Tool, ToolOptions, Toolset, check_options
from backstream.transcript import Transcript

_TASK = "task"
_TIMEOUT_S = 3600  # Its own limits bound each of its steps.
_SCHEMA = {
    "type": "object",
    "properties": {
        _TASK: {
            "type": "string",
            "pattern": r"\S",
            "description": "What to do, with every detail. The agent sees nothing else.",
        }
    },
    "required": [_TASK],
    "additionalProperties": False,
}


class SubAgent(Tool):
    def __init__(self, setup: Setup, name: str, description: str, options: ToolOptions) -> None:
        check_options(f"Tool {name!r}", options)
        self.setup = setup
        options = {"timeout": _TIMEOUT_S, **options, "idempotent": True}
        super().__init__(
            name=name, description=description, input_schema=_SCHEMA, run=self._delegate, **options
        )

    @property
    def read_only(self) -> bool:
        """Asked late, since the agent may get its tools after it has become one."""
        return self._declared_read_only or all(map(_only_reads, self.setup.tools))

    @read_only.setter
    def read_only(self, declared: bool) -> None:
        self._declared_read_only = declared

    async def _delegate(self, arguments: dict[str, Any], ctx: Context[Any]) -> Any:
        channel = ctx.channel
        assert isinstance(channel, CallChannel) and isinstance(channel.run.host, Service)
        run, service = channel.run, channel.run.host.child(self.setup, ctx.deps)
        key = run.key._replace(conversation=f"{run.key.conversation}/{channel.call.row}")
        with service.conversation(key) as conversation:
            delegation = _Delegation(channel, service, conversation)
            try:
                await delegation.follow(c.Send(_TASK, arguments[_TASK], ctx.message.context))
            except asyncio.CancelledError:
                if not run.journal.error and (run.turn.stopping or not run.leaving):
                    with contextlib.suppress(BackstreamError):
                        await conversation.submit(c.Stop(), service)
                raise
            except BackstreamError as error:
                raise OutcomeUnknown("The agent's work was cut off.") from error
            return await delegation.result()


def _only_reads(tool: Tool | Toolset | dict[str, Any]) -> bool:
    if isinstance(tool, dict):  # Of the server tools, only the API's MCP connector has effects.
        return tool.get("type") != "mcp_toolset"
    return isinstance(tool, Tool) and tool.read_only


class _Delegation:
    """Carries progress, cards and questions up to the person, and answers and Stop down."""

    def __init__(self, channel: CallChannel, service: Service, conversation: Conversation) -> None:
        self._channel = channel
        self._service = service
        self._conversation = conversation
        self._transcript = Transcript()
        self._errands: dict[str, asyncio.Task[None]] = {}
        self._browser = asyncio.Lock()  # Its questions share the call's one row.

    async def follow(self, task: c.Send) -> None:
        conversation = self._conversation
        with contextlib.closing(await conversation.watch(None, math.inf)) as viewer:
            await conversation.submit(task, self._service)
            self._errands["stop"] = self._service.spawn(self._keep_going())
            batches = viewer.batches()
            try:
                async for events in batches:
                    for event in events:
                        self._transcript.apply(event)
                        if isinstance(event, e.Done):
                            return await conversation.settled(_TASK)
                        await self._pass_up(event)
            finally:
                for errand in self._errands.values():
                    errand.cancel()
                await batches.aclose()

    async def _pass_up(self, event: e.Event) -> None:
        match event:
            case e.Card():
                self._channel.show(event.name, event.data)
            case e.Activity(state="running"):
                self._channel.progress(": ".join(filter(None, [event.label, event.progress])))
            case e.Activity(state="waiting"):
                turn = (await self._conversation.state()).running
                for asked in [question.asked for question in turn.open_questions()] if turn else ():
                    if asked.id not in self._errands:
                        self._errands[asked.id] = self._service.spawn(self._ask(asked))

    async def _ask(self, asked: r.Asked) -> None:
        with contextlib.suppress(Interrupted, Unanswered, Refused):  # `_keep_going` ends the wait.
            async with self._browser if asked.kind == "browser" else contextlib.nullcontext():
                answer = await self._channel.question(
                    asked.id,
                    asked.kind,
                    asked.label,
                    asked.ask,
                    asked.schema,
                    expires=asked.expires,
                    stoppable=asked.kind != "browser",
                )
            command: c.Command = c.Answer(asked.id, answer.value, answer.declined)
            if asked.kind == "approval":
                command = c.Decide(asked.id, answer.declined is None)
            await self._conversation.submit(command, self._service)

    async def _keep_going(self) -> None:
        """Pass on a Stop. No sweep looks at this conversation, so also wake it when it is due."""
        run = self._channel.run
        while True:
            waits = [asyncio.Future[None]() if run.interrupted.done() else run.interrupted]
            with contextlib.suppress(Refused):
                if run.turn.stopping:
                    await self._conversation.submit(c.Stop(), self._service)
                elif not self._conversation.worker and not run.leaving:
                    await self._conversation.submit(None, self._service)
            await asyncio.wait(waits, timeout=run.limits.sweep_s)

    async def result(self) -> Any:
        state = await self._conversation.state()
        turn, convert = state.latest, self._service.setup.output
        assert turn and turn.ended
        effects = [
            f"{it.tool} {it.arguments}: {it.outcome}" for it in state.history.effects.values()
        ]
        taken = (
            f"Actions that it took, and that must not be repeated: {'; '.join(effects) or 'none'}."
        )
        if turn.unknown:
            raise OutcomeUnknown(taken)
        if turn.ended.reason != "complete":
            error = Interrupted if turn.ended.reason == "stopped" else ToolError
            raise error(f"The agent did not finish ({turn.ended.reason}). {taken}")
        return convert(state.outputs[_TASK]) if convert else _with_sources(self._transcript)


def _with_sources(transcript: Transcript) -> str:
    """Citations do not pass from one conversation to another, so they go as text."""
    sources = dict.fromkeys(item for item in transcript.items if isinstance(item, e.Source))
    lines = [f"- {source.title} {source.url or ''}".rstrip() for source in sources]
    return "\n".join([transcript.answer, "", "Sources:", *lines]) if lines else transcript.answer
