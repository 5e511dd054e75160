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
from backstream.conversation.conversation import Conversation
from backstream.conversation.feed import Deleted
from backstream.errors import Refused, StoreError
from backstream.server import http
from backstream.server.access import Gate
from backstream.server.frontends.posted import Posted
from backstream.server.frontends.turns import Turn, client_id, is_open, question_id
from backstream.server.frontends.writer import Chunk, Writer
from backstream.server.visit import Visit

_LINGER_S = 120

Output = Callable[[list[Chunk]], Awaitable[None]]  # An empty list is a heartbeat.


class Follower:
    def __init__(self, gate: Gate, visit: Visit, posted: Posted, writer: Writer) -> None:
        self.id: str | None = None  # The message whose turn is followed, once that is settled.
        self.begun = asyncio.Event()
        self.finished = False
        self._gate = gate
        self._visit = visit
        self._posted = posted
        self._writer = writer
        self._history = writer.history
        self._joined = False
        self._retrying = False
        self._after_stop: c.Command | None = None
        self._answered: set[str] = set()  # A row may still say `waiting` for a moment.
        self._claiming: set[str] = set()
        self._runner = secrets.token_hex(8)

    async def run(self, output: Output, read: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Ends early when `read` does. Raises `Stalled`, or what refuses the request."""
        writer, remember = self._writer, self._history.transcript.apply

        async def write(events: list[e.Event]) -> bool:
            if len(events) == 1 and (chunk := writer.extend(events[0])):
                remember(events[0])
                await output([chunk])
                return False
            over = await self._take(events)
            chunks, writer.out = writer.out, []
            if chunks or (self.id is not None and e.Ping() in events):
                await output(chunks)
            return over

        try:
            with contextlib.closing(await self._visit.conversation.watch(None)) as viewer:
                await self._visit.stream(viewer, write, read())
        except (Refused, StoreError, Deleted) as error:
            refusal = http.public(error)
            if self.id is None:
                raise refusal from None
            writer.close()
            writer.fail(refusal.code, refusal.message)
            await output(writer.out)

    async def stop(self) -> None:
        """Stop the followed turn, or keep it from beginning."""
        if self.id is not None:
            with contextlib.suppress(Refused):
                await self._visit.submit(c.Withdraw(self.id))
            await self._visit.submit(c.Stop(self.id))

    async def _take(self, events: list[e.Event]) -> bool:
        self._history.apply(events)
        if not self._history.synced:
            return False
        for event in events:
            if isinstance(event, e.Error) and event.code == "unavailable":
                raise Refused("unavailable", event.message)
            self._retrying &= not isinstance(event, e.Retrying)
        if self.id is None:
            if (id := await self._obey()) is None:
                self._writer.idle()
                return True
            self.id = id
            self.begun.set()
            if self._posted.message:
                self._visit.service.spawn(_linger(self._visit.conversation))
            self._writer.start(client_id(id))
        if self._after_stop and (latest := self._history.latest) and latest.done:
            command, self._after_stop = self._after_stop, None
            await self._visit.submit(command)
        if self.id in self._history.seen and not self._retrying:
            return await self._advance()
        return False

    async def _obey(self) -> str | None:
        """Returns the id of the message to follow."""
        message, latest = self._posted.message, self._history.latest
        command = await message.command(self._gate, self._visit, self._history) if message else None
        if command is None:  # A new message is never an answer. It stops a turn that asks.
            for row in latest.waiting if latest else ():
                if not _is_claim(row):
                    await self._answer(question_id(row))
            if message and message.id in self._history.transcript.queue:
                return message.id
            turn = self._writer.choose(self._history.find(message.id) if message else None)
            return turn.message.id if turn else None
        if isinstance(command, c.Retry):
            self._retrying = True
            await self._visit.submit(command)
            return command.turn
        running = latest and not latest.done and not self._history.transcript.queue
        if latest and running and not isinstance(command, c.Send):
            # The client has already dropped the answer that is under way.
            self._after_stop = command
            await self._visit.submit(c.Stop(latest.message.id))
        else:
            await self._visit.submit(command)
        return command.id

    async def _answer(self, id: str) -> None:
        readings = self._posted.answers.get(id, ())
        for reading in readings:
            try:
                await self._visit.submit(reading)
            except Refused as refusal:
                if refusal.code != "bad_request" or reading is readings[-1]:
                    raise
            else:
                self._answered.add(id)
                return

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
            if (id := question_id(row)) in self._answered:
                continue
            if _is_claim(row):
                self._answered.add(id)
                self._claiming.add(row.id)
                await self._visit.submit(c.Answer(id, self._runner))
            else:
                self._claiming.discard(row.id)
                if not row.ask or row.ask.runner in (None, self._runner):
                    questions.append(row)
        # No later response could give out what this one has claimed.
        self._claiming &= {it.id for it in turn.parts if isinstance(it, e.Activity) and is_open(it)}
        return [] if self._claiming else questions


async def _linger(conversation: Conversation) -> None:
    """Keep it loaded, as an open socket would, so the next request reads no journal or file."""
    with conversation.in_use():
        await asyncio.sleep(_LINGER_S)


def _is_claim(row: e.Activity) -> bool:
    return bool(row.ask and row.ask.tool and row.ask.input is None)
