"""A turn in AG-UI's words: as the events of a run, and as stored messages."""

from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from backstream import events as e
from backstream.server.frontends.turns import (
    ASK,
    History,
    Part,
    Turn,
    client_id,
    is_open,
    status,
)
from backstream.server.frontends.writer import Chunk, Words, Writer, outdated

_APPROVAL = {
    "type": "object",
    "properties": {"approved": {"type": "boolean"}},
    "required": ["approved"],
}
# Or the client keeps its activities when a snapshot has none.
_WHOLE = {"@ag-ui/client": {"authoritativeActivityTypes": None}}


class Events(Writer):
    def __init__(
        self, history: History, ids: Chunk, held: Mapping[str, str], *, version_1: bool
    ) -> None:
        """`ids` name the thread and the run. `held` has the role of each posted message."""
        super().__init__(history)
        self._ids = ids
        self._held = dict(held)
        self._version_1 = version_1
        self._only_adds = False  # A new message to a quiet conversation needs no snapshot.

    def choose(self, named: Turn | None) -> Turn | None:
        return self.history.latest  # The snapshot brings the others.

    def idle(self) -> None:
        self.start("")
        self._snapshot()
        self.emit("RUN_FINISHED", **self._ids)

    def start(self, id: str) -> None:
        latest = self.history.latest
        self._only_adds = not self.history.find(id) and not (latest and not latest.done)
        self.emit("RUN_STARTED", **self._ids)

    def join(self, turn: Turn, answered: set[str]) -> None:
        rows = [(i, it) for i, it in enumerate(turn.parts) if isinstance(it, e.Activity)]
        asked = [index for index, row in rows if row.question_id in answered]
        if asked:  # The run before this one left the client at that question.
            held = (i for i in range(len(turn.parts)) if _id(turn, i) in self._held)
            self.shown = turn.parts[: max(*asked, *held, 0) + 1]
            for index, row in rows:
                settled = f"{row.id}~result" in self._held
                if index < len(self.shown) and index not in asked and not settled:
                    self.shown[index] = outdated(row)
        elif not self._only_adds:
            self.retract(turn, 0)

    def retract(self, turn: Turn, kept: int) -> None:
        self._snapshot()
        self.shown = list(turn.parts)

    def _snapshot(self) -> None:
        stored = messages(self.history)
        theirs = [id for id, role in self._held.items() if role == "user"]
        ours = [it["id"] for it in stored if it["role"] == "user"]
        if theirs != ours[: len(theirs)]:  # The client never reorders what it has.
            self.emit("MESSAGES_SNAPSHOT", messages=[], metadata=_WHOLE)
        if all(it["role"] != "reasoning" for it in stored):  # It would keep its own.
            stale = (id for id, role in self._held.items() if role == "reasoning")
            stored += [{"id": id, "role": "reasoning", "content": ""} for id in stale]
        self.emit("MESSAGES_SNAPSHOT", messages=stored, metadata=_WHOLE)
        self._held = {it["id"]: it["role"] for it in stored}

    def open_words(self, turn: Turn, index: int) -> Chunk:
        id = _id(turn, index)
        if isinstance(turn.parts[index], e.Text):
            self.emit("TEXT_MESSAGE_START", messageId=id, role="assistant")
            return {"type": "TEXT_MESSAGE_CONTENT", "messageId": id}
        self._held[id] = "reasoning"
        self.emit("REASONING_START", messageId=id)
        self.emit("REASONING_MESSAGE_START", messageId=id, role="reasoning")
        return {"type": "REASONING_MESSAGE_CONTENT", "messageId": id}

    def close_words(self, words: Words, delta: Chunk) -> None:
        if isinstance(words, e.Text):
            self.emit("TEXT_MESSAGE_END", messageId=delta["messageId"])
        else:
            self.emit("REASONING_MESSAGE_END", messageId=delta["messageId"])
            self.emit("REASONING_END", messageId=delta["messageId"])

    def put(self, turn: Turn, index: int, before: Part | None) -> None:
        for message in _messages(turn, index, self.history):
            match message:
                case {"role": "activity"}:
                    self._activity(message)
                case {"role": "tool", "id": id, "toolCallId": call, "content": content}:
                    self.emit("TOOL_CALL_RESULT", messageId=id, toolCallId=call, content=content)
                case {"role": "user", "id": id}:
                    part = turn.parts[index]
                    assert isinstance(part, e.User)
                    self._held[id] = "user"
                    self.emit("TEXT_MESSAGE_START", messageId=id, role="user")
                    self.emit("TEXT_MESSAGE_CONTENT", messageId=id, delta=part.text or " ")
                    self.emit("TEXT_MESSAGE_END", messageId=id)
                case {"id": id, "toolCalls": [call]} if before is None:
                    self._call(id, call["id"], "activity", {})

    def _activity(self, message: Chunk) -> None:
        fields = {"activityType": message["activityType"], "content": message["content"]}
        self.emit("ACTIVITY_SNAPSHOT", messageId=message["id"], **fields)

    def _call(self, parent: str, id: str, name: str, input: Any) -> None:
        self.emit("TOOL_CALL_START", toolCallId=id, toolCallName=name, parentMessageId=parent)
        self.emit("TOOL_CALL_ARGS", toolCallId=id, delta=_json(input))
        self.emit("TOOL_CALL_END", toolCallId=id)

    def pause(self, questions: list[e.Activity]) -> None:
        interrupts, calls = [], []
        for row in questions:
            if row.ask and row.ask.tool:
                calls.append(id := row.ask.id + ASK)
                self._call(f"{id}~call", id, row.ask.tool, row.ask.input)
            else:
                reason = "input_required" if row.ask else "tool_call"
                schema = row.ask.schema if row.ask else _APPROVAL
                interrupt = {"id": row.question_id, "reason": reason, "message": row.label}
                interrupts.append(interrupt | {"toolCallId": row.id, "responseSchema": schema})
        outcome: Chunk | None = {"type": "interrupt", "interrupts": interrupts}
        if not interrupts:  # Left to itself, the client would also list our open rows.
            outcome = {"type": "success", "pendingToolCallIds": calls} if self._version_1 else None
        self.emit("RUN_FINISHED", **self._ids, outcome=outcome)

    def finish(self, turn: Turn, done: e.Done) -> None:
        for message in _notice(turn):
            self._activity(message)
        if done.reason == "error":
            self.fail("error", done.message or "")
        else:
            cancelled = done.reason == "stopped" and self._version_1
            outcome = {"type": "cancelled"} if cancelled else None
            self.emit("RUN_FINISHED", **self._ids, outcome=outcome)

    def fail(self, code: str, message: str) -> None:
        self.emit("RUN_ERROR", code=code, message=message)


def messages(history: History) -> list[Chunk]:
    stored = []
    for turn in reversed(list(history.turns())):
        stored.append(_user(turn.message, history))
        for index in range(len(turn.parts)):
            stored += _messages(turn, index, history)
        stored += _notice(turn)
    return stored + [_user(message, history) for message in history.transcript.queue.values()]


def _id(turn: Turn, index: int) -> str:
    """The same in every run, so that a snapshot finds what was streamed."""
    part = turn.parts[index]
    if isinstance(part, e.Activity | e.Card):
        return f"{part.id}~{part.type}"
    return f"{turn.message.id}~{part.type}{index}"


def _messages(turn: Turn, index: int, history: History) -> Iterator[Chunk]:
    id = _id(turn, index)
    match part := turn.parts[index]:
        case e.Text():
            yield {"id": id, "role": "assistant", "content": part.text}
        case e.Thinking():
            yield {"id": id, "role": "reasoning", "content": part.text}
        case e.Activity():  # Some frontends show only tool calls, and others only activities.
            function = {"name": "activity", "arguments": "{}"}
            call = {"id": part.id, "type": "function", "function": function}
            yield {"id": id, "role": "assistant", "toolCalls": [call]}
            yield _activity(f"{part.id}~status", "status", status(part))
            if not is_open(part):
                result = {"toolCallId": part.id, "content": _json(status(part))}
                yield {"id": f"{part.id}~result", "role": "tool", **result}
        case e.Card():
            yield _activity(id, "card", {"name": part.name, "data": part.data})
        case e.Source():
            link = {"url": part.url} if part.url else {}
            yield _activity(id, "source", {"title": part.title, **link})
        case e.User():
            yield _user(part, history)


def _notice(turn: Turn) -> Iterator[Chunk]:
    if turn.done and turn.done.message:
        content = {"reason": turn.done.reason, "message": turn.done.message}
        yield _activity(f"{turn.message.id}~notice", "notice", content)


def _activity(id: str, kind: str, content: Chunk) -> Chunk:
    return {"id": id, "role": "activity", "activityType": kind, "content": content}


def _user(message: e.User | e.Queued, history: History) -> Chunk:
    files: list[Chunk] = [
        {
            "type": "image" if file.media_type.startswith("image/") else "document",
            "source": {"type": "url", "value": history.url(file), "mimeType": file.media_type},
            "metadata": {"filename": file.name},
        }
        for file in message.attachments
    ]
    content = [*files, {"type": "text", "text": message.text}] if files else message.text
    origin = {"metadata": {"origin": message.origin}} if message.origin else {}
    return {"id": client_id(message.id), "role": "user", "content": content, **origin}


def _json(value: Any) -> str:
    return msgspec.json.encode(value).decode()
