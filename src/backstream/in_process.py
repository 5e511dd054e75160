"""One turn with no server: `agent.stream` and `agent.run`."""

import asyncio
import contextlib
import math
import secrets
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, TypedDict

from backstream import commands as c
from backstream import events as e
from backstream import plain, threads
from backstream.conversation.conversation import NOW, Conversation
from backstream.conversation.feed import Deleted, Viewer
from backstream.conversation.host import DepsFunction, Setup
from backstream.conversation.service import Service
from backstream.errors import BackstreamError, StoreError, TurnFailed
from backstream.store import MEMORY_URL
from backstream.tools.results import to_json
from backstream.transcript import Transcript

Approver = Callable[[str], bool | Awaitable[bool]]
Answerer = Callable[[e.Activity], Any]


class TurnOptions(TypedDict, total=False):
    """See `docs/agent.md`."""

    user: str
    conversation: str | None
    store: str | None
    deps: DepsFunction | None
    approve: Approver | None
    answer: Answerer | None
    context: dict[str, Any] | None
    files: Mapping[str, bytes] | None


@dataclass
class Exchange:
    setup: Setup
    user: str = "local"
    conversation: str | None = None
    store: str | None = None
    deps: DepsFunction | None = None
    approve: Approver | None = None
    answer: Answerer | None = None
    context: dict[str, Any] | None = None
    files: Mapping[str, bytes] | None = None

    def __post_init__(self) -> None:
        self._id = secrets.token_hex(8)
        self._asked: set[str] = set()
        self._output: dict[str, Any] | None = None

    async def result(self, text: str) -> Any:
        transcript = Transcript()
        async for event in self.events(text):
            transcript.apply(event)
        if isinstance(event, e.Done) and event.reason == "complete":
            if self.setup.output is None:
                return transcript.answer
            if self._output is not None:
                return self.setup.output(self._output)
        raise TurnFailed(f"The turn gave no result. It ended in {event!r}.")

    async def events(self, text: str) -> AsyncGenerator[e.Event, None]:
        name = self.setup.name if self.store else self.setup.unique_name
        url = self.store or MEMORY_URL
        service = await Service.open(self.setup, url, self.deps, one_user=True, name=name)
        async with contextlib.AsyncExitStack() as stack:
            stack.callback(service.leave)
            await service.claude()  # A missing key is the caller's to fix, not a failed turn.
            key = service.key(
                self.user, self._id if self.conversation is None else self.conversation
            )
            conversation = stack.enter_context(service.conversation(key))
            if self.conversation is None and self.store is None:
                stack.callback(self._forget, service, conversation)
            files = [await service.attach(key, *file) for file in (self.files or {}).items()]
            ids = tuple(file.id for file in files)
            send = c.Send(self._id, plain.clean(text), to_json(self.context), ids)
            viewer = stack.enter_context(
                contextlib.closing(await conversation.watch(NOW, math.inf))
            )
            # Our message also wakes a turn that a crash left. Nobody else would answer for it.
            orphaned = not conversation.attended
            ours = done = False
            try:
                await conversation.submit(send, service)
                if not conversation.worker:
                    stack.callback(service.spawn(_keep_going(conversation, service)).cancel)
                async for event in await stack.enter_async_context(aclosing(_each(viewer))):
                    ours = ours or (type(event) is e.User and event.id == self._id)
                    if type(event) is e.Queued or type(event) is e.Withdrawn:
                        if event.id != self._id:
                            continue
                        done = type(event) is e.Withdrawn
                        yield e.Done("stopped") if done else event
                    elif ours:
                        if done := type(event) is e.Done:
                            await self._settle(conversation)
                        yield event
                    if done:
                        return
                    if type(event) is e.Activity and (ours or orphaned):
                        await self._reply(event, conversation, service)
            finally:
                if not done:
                    for command in (c.Withdraw(self._id), c.Stop(self._id))[ours:]:
                        with contextlib.suppress(BackstreamError):
                            await conversation.submit(command, service)

    async def _settle(self, conversation: Conversation) -> None:
        await conversation.settled(self._id)
        if self.setup.output:
            self._output = (await conversation.state()).outputs.get(self._id)

    async def _reply(self, row: e.Activity, conversation: Conversation, service: Service) -> None:
        id = row.ask.id if row.ask else row.id
        if row.state != "waiting" or id in self._asked:
            return
        self._asked.add(id)
        command: c.Command
        if row.ask is None:
            # Only True approves: a "no" that someone typed is truthy too.
            said = await threads.call(self.approve, row.label) if self.approve else False
            command = c.Decide(id, said is True)
        elif self.answer is None:
            command = c.Answer(id, error="Nobody is there to answer.")
        elif row.ask.tool and row.ask.input is None:  # A browser tool's claim.
            command = c.Answer(id, self._id)
        else:
            command = c.Answer(id, to_json(await threads.call(self.answer, row)))
        await conversation.submit(command, service)

    def _forget(self, service: Service, conversation: Conversation) -> None:
        """Nobody can name this conversation again. A stopped turn's tools finish first."""

        async def forget() -> None:
            await conversation.settled(self._id)
            with contextlib.suppress(StoreError):
                await service.delete(self.user, self._id)

        if not service.node.closed:
            service.spawn(forget())


async def _each(viewer: Viewer) -> AsyncGenerator[e.Event, None]:
    try:
        async with aclosing(viewer.batches()) as batches:
            async for events in batches:
                for event in events:
                    if type(event) is e.Error and event.code == "unavailable":
                        raise StoreError(event.message)
                    if type(event) is not e.Synced:
                        yield event
    except Deleted:
        raise TurnFailed("The conversation was deleted.") from None


async def _keep_going(conversation: Conversation, service: Service) -> None:
    """While another node has the conversation, be ready to take over, as a server is."""
    while True:
        await asyncio.sleep(service.setup.limits.sweep_s)
        with contextlib.suppress(BackstreamError):
            await conversation.submit(None, service)
