"""One request: obey it, then follow its turn to the end or to a question.

Leaving stops nothing, since a client's Stop and a refresh both just close the connection.
"""

import asyncio
import contextlib
import secrets
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from backstream import commands as c
from backstream import events as e
from backstream.conversation.conversation import NOW
from backstream.conversation.feed import Deleted
from backstream.errors import Refused, StoreError
from backstream.server import http
from backstream.server.frontends.posted import Posted
from backstream.server.frontends.turns import Turn, client_id, is_open
from backstream.server.frontends.writer import Chunk, Writer
from backstream.server.visit import Visit

Output = Callable[[list[Chunk]], Awaitable[None]]  # An empty list is a heartbeat.


class Follower:
    def __init__(self, visit: Visit, posted: Posted, writer: Writer) -> None:
        self.id: str | None = None  # The message whose turn is followed, once that is settled.
        self.begun = asyncio.Event()
        self.finished = False
        self.visit = visit
        self._posted = posted
        self._writer = writer
        self._history = writer.history
        self._partial = False  # The history lacks the turns before this request's.
        self._joined = False
        self._retrying = False
        self._after_stop: c.Command | None = None
        self._answered: set[str] = set()  # A row may still say `waiting` for a moment.
        self._claiming: set[str] = set()
        self._runner = secrets.token_hex(8)

    async def run(self, output: Output, read: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Ends early when `read` does. Raises `Stalled`, or what refuses the request."""
        writer, history = self._writer, self._history

        async def write(events: list[e.Event]) -> bool:
            if len(events) == 1 and (chunk := writer.extend(events[0])):
                history.transcript.apply(events[0])
                await output([chunk])
                return False
            over = await self._take(events)
            chunks, writer.out = writer.out, []
            if chunks or (self.id is not None and e.Ping() in events):
                await output(chunks)
            return over

        async def follow(after: str | None) -> None:
            with contextlib.closing(await self.visit.conversation.watch(after)) as viewer:
                await self.visit.stream(viewer, write, read())

        try:
            if self._is_news():
                self._partial = True
                await follow(NOW)
            if not self._partial:
                history.clear()
                await follow(None)
        except (Refused, StoreError, Deleted) as error:
            refusal = http.public(error)
            if self.id is None:
                raise refusal from None
            writer.close()
            writer.fail(refusal.code, refusal.message)
            async with asyncio.timeout(self.visit.limits.send_timeout_s):
                await output(writer.out)
        finally:
            if self._posted.message:
                self.visit.conversation.linger()

    async def stop(self) -> None:
        """Stop the followed turn, or keep it from beginning."""
        if self.id is not None:
            with contextlib.suppress(Refused):
                await self.visit.submit(c.Withdraw(self.id))
            await self.visit.submit(c.Stop(self.id))

    def _is_news(self) -> bool:
        """Whether this is a new message to a quiet conversation, which needs no replay."""
        conversation, message = self.visit.conversation, self._posted.message
        if not (message and conversation.journal) or conversation.attended:
            return False
        state = conversation.journal.state
        return not state.has_work and message.id not in state.messages

    async def _take(self, events: list[e.Event]) -> bool:
        for event in events:
            self._history.apply(event)
        if not self._history.synced:
            return False
        for event in events:
            if isinstance(event, e.Error) and event.code == "unavailable":
                raise Refused("unavailable", event.message)
            self._retrying &= not isinstance(event, e.Retrying)
        if self._partial and (e.Rewind() in events if self.id else not self._is_news()):
            self._partial = False  # A snapshot may be needed after all, so `run` starts over.
            return True
        if self.id is None:
            if (id := await self._obey()) is None:
                self._writer.idle()
                return True
            self.id = id
            self.begun.set()
            self._writer.start(client_id(id))
        if self._after_stop and (latest := self._history.latest) and latest.done:
            command, self._after_stop = self._after_stop, None
            await self.visit.submit(command)
        if self.id in self._history.seen and not self._retrying:
            return await self._advance()
        return False

    async def _obey(self) -> str | None:
        """Returns the id of the message to follow."""
        message, latest = self._posted.message, self._history.latest
        command = await message.command(self.visit, self._history) if message else None
        if command is None:  # A new message is never an answer. It stops a turn that asks.
            for row in latest.waiting if latest else ():
                if not (row.ask and row.ask.is_claim):
                    await self._answer(row.question_id)
            if message and message.id in self._history.transcript.queue:
                return message.id
            turn = self._writer.choose(self._history.find(message.id) if message else None)
            return turn.message.id if turn else None
        if isinstance(command, c.Retry):
            self._retrying = True
            await self.visit.submit(command)
            return command.turn
        running = latest and not latest.done and not self._history.transcript.queue
        if latest and running and not isinstance(command, c.Send):
            # The client has already dropped the answer that is under way.
            self._after_stop = command
            await self.visit.submit(c.Stop(latest.message.id))
        else:
            await self.visit.submit(command)
        return command.id

    async def _answer(self, id: str) -> None:
        misfit = None
        for reading in self._posted.answers.get(id, ()):
            try:
                await self.visit.submit(reading)
            except Refused as refusal:
                if refusal.code != "bad_request":
                    raise
                misfit = refusal
            else:
                self._answered.add(id)
                return
        if misfit:
            raise misfit

    async def _advance(self) -> bool:
        writer = self._writer
        turn = next((it for it in self._history.turns() if it.message.id == self.id), None)
        if turn is None:
            raise Refused("conflict", "That message was withdrawn or changed elsewhere.")
        if not self._joined:
            self._joined = True
            writer.join(turn, self._answered)
        writer.show(turn)
        if turn.done:
            self.finished = True
            writer.close()
            writer.finish(turn, turn.done)
            return True
        if questions := await self._questions(turn):
            writer.close()
            writer.pause(questions)
        return bool(questions)

    async def _questions(self, turn: Turn) -> list[e.Activity]:
        """What this client must answer. A browser tool with effects is given out only once."""
        questions = []
        for row in turn.waiting:
            if (id := row.question_id) in self._answered:
                continue
            if row.ask and row.ask.is_claim:
                self._answered.add(id)
                self._claiming.add(row.id)
                await self.visit.submit(c.Answer(id, self._runner))
            else:
                self._claiming.discard(row.id)
                if not row.ask or row.ask.runner in (None, self._runner):
                    questions.append(row)
        # No later response could give out what this one has claimed.
        self._claiming &= {it.id for it in turn.parts if isinstance(it, e.Activity) and is_open(it)}
        return [] if self._claiming else questions
