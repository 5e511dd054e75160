"""Where a conversation stands: a pure fold of its records."""

from dataclasses import dataclass, field
from typing import Any

import msgspec

from backstream import records as r
from backstream.claude import repairs
from backstream.claude.history import Effect, History, Part
from backstream.conversation import sources
from backstream.events import Activity, Source

OUTPUT_TOOL = "final_result"
PAUSES = ("pause_turn", "compaction")


@dataclass(slots=True)
class Question:
    asked: r.Asked
    answered: r.Answered | None = None

    @property
    def approved(self) -> bool:
        return self.answered is not None and self.answered.declined is None

    @property
    def declined(self) -> str | None:
        return self.answered.declined if self.answered else None


@dataclass(slots=True)
class Call:
    id: str
    row: str
    label: str | None
    problem: str | None
    name: str
    input: dict[str, Any]
    approval: Question | None = None
    started: r.Started | None = None
    finished: r.Finished | None = None


@dataclass(slots=True)
class Turn:
    message: r.Accepted
    number: int
    replaced_effects: frozenset[str]  # Tools that took effect in the turns that this one replaces.
    steps: int = 0
    notes: int = 0
    stop_reason: str | None = None
    container: str | None = None
    calls: dict[str, Call] = field(default_factory=dict)  # Those of the latest response.
    questions: dict[str, Question] = field(default_factory=dict)
    server_rows: dict[str, Activity] = field(default_factory=dict)
    needs_break: bool = False  # Only hidden calls have come since the last text.
    unknown: bool = False
    stopping: bool = False
    crashes: int = 0
    too_old: bool = False
    ended: r.Ended | None = None

    def open_calls(self) -> list[Call]:
        return [call for call in self.calls.values() if not call.finished]

    def open_questions(self) -> list[Question]:
        calls = {call.id for call in self.open_calls()}
        return [q for q in self.questions.values() if not q.answered and q.asked.call in calls]


class State:
    def __init__(self) -> None:
        self.history = History()
        self.messages: dict[str, r.Accepted] = {}
        self.queue: dict[str, r.Accepted] = {}
        self.withdrawn: set[str] = set()
        self.places: dict[str, int] = {}  # For each turn in the transcript, where an edit cuts.
        self.call_ids: set[str] = set()
        self.sources: dict[str, Source] = {}
        self.outputs: dict[str, dict[str, Any]] = {}  # Structured results, by turn.
        self.latest: Turn | None = None
        self.paused_until: float | None = None
        self.updated = 0.0

    @property
    def running(self) -> Turn | None:
        return None if self.latest is None or self.latest.ended else self.latest

    @property
    def has_work(self) -> bool:
        return bool(self.queue or self.running)

    def apply(self, record: r.Record) -> None:
        self.updated = record.at
        self.paused_until = record.until if isinstance(record, r.Paused) else None
        match record:
            case r.Accepted():
                self.messages[record.id] = self.queue[record.id] = record
            case r.Withdrew():
                del self.queue[record.id]
                self.withdrawn.add(record.id)
            case r.Began():
                self._begin(self.queue.pop(record.id))
            case r.Joined():
                self._say(self.queue.pop(record.id))
            case r.Configured():
                self.history = self.history.without_thinking()
                self.history.system = bytes(record.system) or self.history.system
                self.history.tools = bytes(record.tools) or self.history.tools
            case r.Repaired():
                self.history = repairs.apply(self.history, record)
            case _ if self.latest:
                self._advance(self.latest, record)

    def _advance(self, turn: Turn, record: r.Record) -> None:
        match record:
            case r.Responded():
                self._respond(turn, record)
            case r.Started():
                call = turn.calls[record.call]
                call.started = record
                if record.effects:
                    arguments = msgspec.json.encode(call.input)[:300].decode(errors="ignore")
                    self.history.effects[call.id] = Effect(turn.number, call.name, arguments)
            case r.Finished():
                self._finish(turn, turn.calls[record.call], record)
            case r.Asked():
                turn.questions[record.id] = question = Question(record)
                if record.kind == "approval" and record.id == turn.calls[record.call].row:
                    turn.calls[record.call].approval = question
            case r.Answered():
                turn.questions[record.id].answered = record
            case r.Showed():
                turn.needs_break = False
            case r.Noted():
                self.history.parts.append(Part.note(turn.number, record.text))
                turn.notes, turn.stop_reason = turn.notes + 1, None
            case r.Stopped():
                turn.stopping = True
            case r.Resumed() if not turn.ended:
                turn.crashes += record.crashed
                turn.too_old |= record.too_old
            case r.Ended():
                turn.ended = record
                if record.reason == "refused":  # Left in, it would be refused again and again.
                    by_claude = turn.stop_reason == "refusal"
                    first = self.history.first_unanswered() if by_claude else turn.number
                    self.history = self.history.before(first)
            case r.Retried():
                if self.history.parts[-1].role == "assistant" and turn.stop_reason not in PAUSES:
                    self.history = self.history.continued()
                turn.ended = turn.stop_reason = None
                turn.steps = turn.notes = turn.crashes = 0
                turn.stopping = turn.too_old = False

    def _begin(self, message: r.Accepted) -> None:
        self.history = self.history.closed()
        self.history.turn = place = number = self.history.turn + 1
        if message.replaces is not None:
            place = self.places[message.replaces]
            self.places = {id: other for id, other in self.places.items() if other < place}
            self.history = self.history.before(place)
        self.places[message.id] = place
        effects = self.history.effects.values() if place < number else ()
        tools = frozenset(effect.tool for effect in effects if effect.turn >= place)
        self.latest = Turn(message, number, tools)
        self._say(message)

    def _say(self, message: r.Accepted) -> None:
        for file in message.attachments:
            self.history.parts.append(Part("user", self.history.turn, "file", b"", file=file))
            self.sources[file.name] = Source(file.name)
        if message.text.strip():
            self.history.add("user", [{"type": "text", "text": message.text}])

    def _respond(self, turn: Turn, record: r.Responded) -> None:
        if record.stop_reason != "refusal":
            self.history.proven = len(self.history.parts)
        self.history.add("assistant", record.blocks)
        self.sources |= sources.offered(record.blocks)
        turn.steps += 1
        turn.stop_reason = record.stop_reason
        turn.container = record.container or turn.container
        turn.server_rows = record.server_rows
        uses = (block for block in record.blocks if block["type"] == "tool_use")
        turn.calls = {
            call.id: Call(call.id, call.row, call.label, call.problem, use["name"], use["input"])
            for call, use in zip(record.calls, uses, strict=True)
        }
        self.call_ids.update(turn.calls)
        spoke = turn.needs_break or any(block["type"] == "text" for block in record.blocks)
        turn.needs_break = spoke and {call.label for call in record.calls} == {None}

    def _finish(self, turn: Turn, call: Call, record: r.Finished) -> None:
        call.finished = record
        turn.unknown |= record.state == "unknown"
        if effect := self.history.effects.get(call.id):
            effect.outcome = record.state
        if record.show_sources and isinstance(record.content, list):
            self.sources |= sources.offered(record.content)
        if call.name == OUTPUT_TOOL and record.state == "done":
            self.outputs[turn.message.id] = call.input
        results = [other.finished for other in turn.calls.values() if other.finished]
        if len(results) == len(turn.calls):  # They go back together, in call order.
            self.history.add("user", map(_result_block, results))


def _result_block(record: r.Finished) -> r.Block:
    block = {"type": "tool_result", "tool_use_id": record.call, "content": record.content}
    return block if record.state == "done" else block | {"is_error": True}
