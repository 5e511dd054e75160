"""A turn in the AI SDK's words: as chunks of a UI message stream, and as stored UI messages."""

from collections.abc import Sequence
from typing import Any

import msgspec

from backstream import events as e
from backstream.errors import Refused
from backstream.server.frontends.turns import ASK, History, Part, Turn, client_id, is_open, status
from backstream.server.frontends.writer import Chunk, Words, Writer, outdated

ANSWER = "~answer"  # After a message's id, it names the assistant message of that turn.
RESTARTED = "The answer restarted, and this copy is out of date. Please reload."

# Without `providerExecuted`, the client would take the call for its own to run.
_ROW: Chunk = {"toolName": "activity", "input": {}, "providerExecuted": True}
_ERRORS = {
    "failed": "This step failed.",
    "stopped": "This step was stopped.",
    "unknown": "It is not known whether this step happened.",
}
_FINISH = {"complete": "stop", "length": "length", "refused": "content-filter"}


class UIPart(msgspec.Struct, rename="camel"):
    """A part as the client posts it."""

    type: str
    text: str = ""
    url: str = ""
    filename: str | None = None
    tool_call_id: str | None = None
    state: str | None = None
    provider_executed: bool | None = None
    approval: dict[str, Any] | None = None
    output: Any = None
    error_text: str | None = None


class Chunks(Writer):
    def __init__(
        self, history: History, version: int, held: Sequence[UIPart] = (), told: str | None = None
    ) -> None:
        """`held` is the message that the client continues. `told` is a cursor that it has."""
        super().__init__(history)
        self.was_reset = False
        self._version = version
        self._held = held
        self._told = told
        self._step: int | None = None  # The first part of the step that this response has open.
        self._in_step: set[str | None] = set()  # Only these rows can be given a new title.

    def choose(self, named: Turn | None) -> Turn | None:
        if named:
            return named
        turn = self.history.latest
        return None if turn and turn.done and self._told == self.history.transcript.cursor else turn

    def idle(self) -> None:
        pass

    def start(self, id: str) -> None:
        self.emit("start", messageId=id + ANSWER)

    def join(self, turn: Turn, answered: set[str]) -> None:
        rows = {it.id: index for index, it in enumerate(turn.parts) if isinstance(it, e.Activity)}
        held: dict[int, UIPart] = {}
        index = -1
        for part in self._held:
            if part.type == "step-start":
                self._in_step.clear()
            elif part.tool_call_id in rows or part.tool_call_id is None:
                index = rows.get(part.tool_call_id or "", index + 1)
                held[index] = part
                self._in_step.add(part.tool_call_id)
            elif not part.provider_executed:
                self._settle(part)
        for index, mine in enumerate(turn.parts[: max(held, default=-1) + 1]):
            theirs = held.get(index)
            if theirs and isinstance(mine, Words):
                mine = type(mine)(theirs.text)
            elif theirs and isinstance(mine, e.Activity) and mine.id not in answered:
                mine = (
                    mine if theirs.output == status(mine) and not is_open(mine) else outdated(mine)
                )
            self.shown.append(mine)

    def _settle(self, call: UIPart) -> None:
        """Make an answered call ours, or `sendAutomaticallyWhen` would post it for ever."""
        ours = {"toolCallId": call.tool_call_id, "providerExecuted": True}
        if call.state == "output-available":
            self.out.append({"type": "tool-output-available", "output": call.output, **ours})
        elif call.state == "output-error":
            self.emit("tool-output-error", errorText=call.error_text or "", **ours)

    def _enter_step(self, turn: Turn, index: int) -> None:
        """`reset-step` clears one step, so each begins after parts that are there to stay."""
        if self._step is not None:
            after_call = 0 < index <= turn.durable and isinstance(self.shown[index - 1], e.Activity)
            if not after_call or index == self._step or any(map(is_open, self.shown)):
                return
            self.emit("finish-step")
        self.emit("start-step")
        self._step, self._in_step = index, set()

    def open_words(self, turn: Turn, index: int) -> Chunk:
        self._enter_step(turn, index)
        kind = _kind(turn.parts[index])
        self.emit(f"{kind}-start", id=str(index))
        return {"type": f"{kind}-delta", "id": str(index)}

    def close_words(self, words: Words, delta: Chunk) -> None:
        self.emit(f"{_kind(words)}-end", id=delta["id"])

    def put(self, turn: Turn, index: int, before: Part | None) -> None:
        part = turn.parts[index]
        if before is None:
            self._enter_step(turn, index)
        if not isinstance(part, e.Activity):
            self.out.append(_part(part, index))
            return
        if before is None:
            self._in_step.add(part.id)
        plain = is_open(part) and part.progress is None
        old_title = before.label if isinstance(before, e.Activity) else None
        if part.id in self._in_step and (plain or part.label != old_title):
            title = {"toolCallId": part.id, "title": part.label, "dynamic": True}
            self.emit("tool-input-available", **title, **_ROW)
            if plain:
                return
        if part.state == "denied" and before is None:  # A denied part must have an approval.
            self.emit("tool-approval-request", toolCallId=part.id, approvalId=part.id)
        self._output(part)

    def _output(self, row: e.Activity, *, paused: bool = False) -> None:
        fields = _outcome(row, paused)
        self.emit(f"tool-{fields.pop('state')}", toolCallId=row.id, **fields)

    def retract(self, turn: Turn, kept: int) -> None:
        if self._version >= 7 and self._step is not None and kept >= self._step:
            self.emit("reset-step")
            self.was_reset = True
            del self.shown[self._step :]
            return
        for part in self.shown[kept:]:
            if not isinstance(part, e.Activity):
                raise Refused("conflict", RESTARTED)
            self._output(e.Activity(part.id, "stopped", part.label))
        del self.shown[kept:]

    def pause(self, questions: list[e.Activity]) -> None:
        approvals = [row for row in questions if not row.ask]
        for row in self.shown if approvals else ():
            if isinstance(row, e.Activity) and is_open(row) and row not in approvals:
                self._output(row, paused=True)
        for row in questions:
            if not (ask := row.ask):
                self.emit("tool-approval-request", toolCallId=row.id, approvalId=row.id)
                continue
            input = ask.input if ask.tool else {"question": row.label, "schema": ask.schema}
            call = {"toolCallId": ask.id + ASK, "toolName": ask.tool or "ask", "input": input}
            self.emit("tool-input-available", **call, dynamic=None if ask.tool else True)
        self._end("tool-calls")

    def finish(self, turn: Turn, done: e.Done) -> None:
        if done.reason == "error":
            self.emit("message-metadata", messageMetadata=_ending(done))
            self.fail("error", done.message or "")
        else:
            self._end(_FINISH.get(done.reason, "other"), _ending(done))

    def _end(self, reason: str, metadata: Chunk | None = None) -> None:
        if self._step is not None:
            self.emit("finish-step")
        self.emit("finish", finishReason=reason, messageMetadata=metadata)

    def fail(self, code: str, message: str) -> None:
        self.emit("error", errorText=message)


def messages(history: History) -> list[Chunk]:
    stored = []
    for turn in reversed(list(history.turns())):
        answer: Chunk = {"id": client_id(turn.message.id) + ANSWER, "role": "assistant"}
        paused = any(not row.ask for row in turn.waiting)
        answer["parts"] = [_part(part, index, paused) for index, part in enumerate(turn.parts)]
        if turn.done:
            answer["metadata"] = _ending(turn.done)
        elif turn.parts and isinstance(turn.parts[-1], Words):
            answer["parts"][-1]["state"] = "streaming"
        stored += [_user(turn.message, history), answer]
    return stored + [_user(message, history) for message in history.transcript.queue.values()]


def _user(message: e.User | e.Queued, history: History) -> Chunk:
    parts = [
        {"type": "file", "mediaType": it.media_type, "filename": it.name, "url": history.url(it)}
        for it in message.attachments
    ]
    if message.text or not parts:
        parts.append({"type": "text", "text": message.text})
    origin = {"metadata": {"origin": message.origin}} if message.origin else {}
    return {"id": client_id(message.id), "role": "user", "parts": parts, **origin}


def _part(part: Part, index: int, paused: bool = False) -> Chunk:
    """A stored part. But for words and activities, it is also the chunk that makes it."""
    match part:
        case e.Text() | e.Thinking():
            return {"type": _kind(part), "text": part.text, "state": "done"}
        case e.Activity():
            row = {"type": "dynamic-tool", "toolCallId": part.id, "title": part.label, **_ROW}
            if part.state == "waiting" and not part.ask:
                return row | {"state": "approval-requested", "approval": {"id": part.id}}
            if part.state == "denied":
                row["approval"] = {"id": part.id, "approved": False}
            return row | _outcome(part, paused)
        case e.Card():
            return {"type": f"data-{part.name}", "id": part.id, "data": part.data}
        case e.User():
            return {"type": "data-steered", "id": part.id, "data": {"text": part.text}}
        case e.Source():
            source = {"sourceId": str(index), "title": part.title}
            if part.url:
                return {"type": "source-url", "url": part.url, **source}
            return {"type": "source-document", "mediaType": "application/octet-stream", **source}


def _outcome(row: e.Activity, paused: bool) -> Chunk:
    if row.state == "denied":
        return {"state": "output-denied"}
    if row.state in _ERRORS:
        return {"state": "output-error", "errorText": _ERRORS[row.state]}
    # The client posts no approval while a call beside it is preliminary.
    more = {"preliminary": True} if is_open(row) and not paused else {}
    return {"state": "output-available", "output": status(row), **more}


def _kind(part: Part) -> str:
    return "text" if isinstance(part, e.Text) else "reasoning"


def _ending(done: e.Done) -> Chunk:
    return {"reason": done.reason} | ({"message": done.message} if done.message else {})
