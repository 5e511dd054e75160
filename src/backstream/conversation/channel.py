"""A running call's way to the person: progress, cards and questions."""

import asyncio
import hashlib
import itertools
import logging
import threading
import time
from collections.abc import Callable
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from backstream import plain
from backstream import records as r
from backstream.conversation import view
from backstream.conversation.run import Run
from backstream.conversation.state import Call, Question
from backstream.errors import ToolError
from backstream.events import Ask, Card
from backstream.tools import results
from backstream.tools.shape import Shape
from backstream.tools.tool import legible

log = logging.getLogger(__name__)

_PROGRESS_CHARS = 500
_EXPIRED = "Nobody answered in time."
_SETTLE_S = 0.1


class Interrupted(ToolError):
    """The turn was stopped, or the server shut down, while a question was waiting."""


class Unanswered(ToolError):
    """A question expired."""


class CallChannel:
    clock: asyncio.Timeout

    def __init__(self, run: Run, call: Call) -> None:
        self.run = run
        self.call = call
        self._loop = asyncio.get_running_loop()
        self._thread = threading.get_ident()
        self._closed = False
        # Numbered, so that a call that runs again finds its cards and answers in the journal.
        self._cards = itertools.count()
        self._asks = itertools.count()
        self._open_questions = 0
        self._time_left = 0.0

    def close(self) -> None:
        """The call has its result, or is no longer ours. Nothing more is published."""
        self._closed = True

    @property
    def stopping(self) -> bool:
        return self._closed or self.run.turn.stopping

    def progress(self, text: str) -> None:
        self._on_loop(self._publish_progress, plain.clean(str(text)[:_PROGRESS_CHARS]))

    def _publish_progress(self, text: str) -> None:
        # A browser tool's question is on this same row, and must not be replaced.
        asking = any(q.asked.kind == "browser" for q in self._questions())
        if not asking and (event := view.activity(self.call, "running", text)):
            self.run.feed.publish(event)

    def _questions(self) -> list[Question]:
        return [q for q in self.run.turn.open_questions() if q.asked.call == self.call.id]

    def show(self, name: str, data: Any) -> None:
        try:
            id = f"{self.call.row}-{next(self._cards)}"
            card = Card(id, plain.clean(str(name)), results.to_json(data))
            if len(msgspec.json.encode(card)) > self.run.limits.max_card_bytes:
                raise ValueError("it is over Limits.max_card_bytes")
        except ValueError as error:  # The tool may have had its effect, so it must not fail now.
            log.error("The card %r of tool %r is left out: %s", name, self.call.name, error)
        else:
            self._on_loop(self._commit, r.Showed(card))

    def _commit(self, record: r.Record) -> None:
        self.run.journal.add(record)
        self.run.journal.commit_soon()

    def _on_loop(self, function: Callable[[Any], None], argument: Any) -> None:
        if self._closed or self.run.journal.error:
            return
        if threading.get_ident() == self._thread:
            function(argument)
        else:
            self._loop.call_soon_threadsafe(self._on_loop, function, argument)

    async def ask(self, question: str, answer_type: Any) -> Any:
        if threading.get_ident() != self._thread:  # A sync tool, through `asyncio.run`.
            asking = asyncio.run_coroutine_threadsafe(self.ask(question, answer_type), self._loop)
            return await asyncio.wrap_future(asking)
        shape, label = Shape(answer_type), legible(question)
        while True:
            # With its words in the key, an old answer is never taken for another question's.
            key = f"q{next(self._asks)}-{hashlib.sha256(label.encode()).hexdigest()[:8]}"
            answer = await self.question(
                key, "question", label, Ask("", shape.schema), shape.schema
            )
            if answer.declined is not None:
                raise ToolError("The person declined to answer.")
            try:
                return shape.validate(answer.value)
            except ValueError as error:  # The type has rules that its schema cannot express.
                label = legible(f"{question}\n{error}")

    async def question(
        self,
        key: str,
        kind: Literal["approval", "question", "browser"],
        label: str,
        ask: Ask | None = None,
        schema: dict[str, Any] | None = None,
        *,
        expires: float | None = None,
        stoppable: bool = True,
    ) -> r.Answered:
        """Journal a question, unless it is there already, and wait for its stored answer.

        Raises `Interrupted` or `Unanswered`.
        """
        run, id = self.run, f"{self.call.row}-{key}"
        if id not in run.turn.questions:
            if self.stopping:
                raise Interrupted("The turn was stopped before the person answered.")
            if expires is None:
                expires = time.time() + run.limits.approval_expiry_s
            elif expires <= time.time():
                raise Unanswered(_EXPIRED)
            self._commit(
                r.Asked(id, self.call.id, kind, label, expires, ask and replace(ask, id=id), schema)
            )
        question = run.turn.questions[id]
        self._count_open(+1)
        try:
            async with asyncio.timeout(question.asked.expires - time.time()):
                while not question.answered:
                    if self._closed or (stoppable and run.interrupted.done() and self._must_end()):
                        raise Interrupted("The turn was stopped before the person answered.")
                    await run.journal.changed()
        except TimeoutError:
            self._expire(question)
        except asyncio.CancelledError:
            # Either the tool has given up waiting, or the node is going down and about to close
            # this channel. Then the question must stay open for the next node.
            self._loop.call_later(_SETTLE_S, self._expire, question)
            raise
        finally:
            self._count_open(-1)
        await run.journal.commit()
        if not question.answered or question.answered.declined == _EXPIRED:
            raise Unanswered(_EXPIRED)
        return question.answered

    def _expire(self, question: Question) -> None:
        """The call may go on, and must not seem to wait for the person."""
        if not (question.answered or self.stopping):
            self._on_loop(self._commit, r.Answered(question.asked.id, declined=_EXPIRED))

    def _must_end(self) -> bool:
        """A leaving node hands a repeatable call over, with its question still open."""
        return self.run.turn.stopping or not (self.call.started and self.call.started.repeatable)

    def _count_open(self, change: int) -> None:
        """The tool's time limit does not run while it waits for an answer."""
        self._open_questions += change
        if self._closed or self.clock.expired():
            return
        if (deadline := self.clock.when()) is not None:
            self._time_left = deadline - self._loop.time()
        self.clock.reschedule(None if self._open_questions else self._loop.time() + self._time_left)
