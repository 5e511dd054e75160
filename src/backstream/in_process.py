"""One turn with no server: `agent.stream` and `agent.run`."""

import asyncio
import contextlib
import math
import secrets
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing, closing
from dataclasses import dataclass
from typing import Any, TypedDict

from backstream import commands as c
from backstream import events as e
from backstream import plain, threads
from backstream.conversation.conversation import NOW, Conversation
from backstream.conversation.host import DepsFunction, Setup
from backstream.conversation.service import Service
from backstream.errors import BackstreamError, ConfigError, StoreError, TurnFailed
from backstream.store import MEMORY_URL, SCRATCH_URL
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
    steer: bool
    replaces: str | None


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
    steer: bool = False
    replaces: str | None = None

    def __post_init__(self) -> None:
        for name in ("approve", "answer"):
            if function := getattr(self, name):
                threads.check_arguments(f"{name}=", function, "question")
        files = self.files or {}
        if not isinstance(files, Mapping) or not all(
            isinstance(it, bytes) for it in files.values()
        ):
            raise ConfigError("files= must be a dict of names and bytes.")
        self._id = secrets.token_hex(8)
        self._turn: str | None = None  # The turn that our message began or joined.
        self._ended = False
        self._answers = False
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
        if not isinstance(text, str):
            raise ConfigError("The message must be text. For a history, pass conversation=.")
        name = self.setup.name if self.store else f"{self.setup.name}-{self.setup.token}"
        url = self.store or (SCRATCH_URL if self.conversation is None else MEMORY_URL)
        service = await Service.open(
            self.setup, url, self.deps, one_user=True, own_deps=self.deps is not None, name=name
        )
        async with contextlib.AsyncExitStack() as stack:
            stack.callback(service.leave)
            await service.claude()  # A missing key is the caller's to fix, not a failed turn.
            id = self._id if self.conversation is None else self.conversation
            conversation = stack.enter_context(service.conversation(service.key(self.user, id)))
            if url == SCRATCH_URL:
                stack.push_async_callback(self._forget, service)
            else:
                stack.callback(conversation.linger)
            message = await self._message(plain.clean(text), conversation, service)
            viewer = stack.enter_context(closing(await conversation.watch(NOW, math.inf)))
            # Our message also wakes a turn that a crash left. Nobody else would answer for it.
            self._answers = not conversation.attended
            stack.push_async_callback(self._stop, conversation, service)
            await conversation.submit(message, service)
            if not conversation.worker:
                stack.callback(service.spawn(_keep_going(conversation, service)).cancel)
            async for events in await stack.enter_async_context(aclosing(viewer.batches())):
                for event in events:
                    if type(event) is e.Text and self._turn:
                        yield event
                    elif own := await self._own(event, conversation):
                        yield own
                    if self._ended:
                        return
                    if type(event) is e.Activity and self._answers:
                        await self._reply(event, conversation, service)

    async def _message(self, text: str, conversation: Conversation, service: Service) -> c.Command:
        files = (self.files or {}).items()
        ids = tuple([(await service.attach(conversation.key, *file)).id for file in files])
        if self.replaces is None:
            return c.Send(self._id, text, to_json(self.context), ids, self.steer)
        return c.Edit(self._id, self.replaces, text, None if self.files is None else ids)

    async def _own(self, event: e.Event, conversation: Conversation) -> e.Event | None:
        """The event, if it is about our message or its turn. Others share the conversation."""
        match event:
            case e.Error(code="unavailable"):
                raise StoreError(event.message)
            case e.Synced():
                return None
            case e.Queued() | e.Withdrawn() if event.id != self._id:
                return None
            case e.Queued() | e.Truncate(turn=self.replaces):
                return event
            case e.Withdrawn():
                self._ended = True
                return e.Done("stopped")
            case e.User(id=self._id, steered=False):
                self._turn, self._answers = self._id, True
            case e.User(id=self._id):
                joined = (await conversation.state()).latest
                self._turn = joined.message.id if joined else self._id
            case e.Done() if self._turn:
                self._ended = True
                await conversation.settled(self._turn)
                if self.setup.output:
                    self._output = (await conversation.state()).outputs.get(self._turn)
        return event if self._turn else None

    async def _stop(self, conversation: Conversation, service: Service) -> None:
        """Returns once tools with effects have finished, unless it is cancelled again."""
        if self._ended:
            return
        with service.resources.kept_open():
            try:
                await self._take_back(conversation, service)
            except asyncio.CancelledError:
                # The loop is ending. With no Stop stored, the next run would resume this turn.
                await self._take_back(conversation, service)
                raise
            await conversation.settled(self._id)

    async def _take_back(self, conversation: Conversation, service: Service) -> None:
        for command in (c.Withdraw(self._id), c.Stop(self._id)):
            with contextlib.suppress(BackstreamError):
                await conversation.submit(command, service)

    async def _reply(self, row: e.Activity, conversation: Conversation, service: Service) -> None:
        id = row.question_id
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
        elif row.ask.is_claim:
            command = c.Answer(id, self._id)
        else:
            command = c.Answer(id, to_json(await threads.call(self.answer, row)))
        await conversation.submit(command, service)

    async def _forget(self, service: Service) -> None:
        """Nobody can name this conversation again."""
        with contextlib.suppress(StoreError):
            await service.delete(self.user, self._id)


async def _keep_going(conversation: Conversation, service: Service) -> None:
    """While another node has the conversation, be ready to take over, as a server is."""
    while True:
        await asyncio.sleep(service.setup.limits.sweep_s)
        with contextlib.suppress(BackstreamError):
            await conversation.submit(None, service)
