"""The view: what each record adds to the public transcript.

With `response.py`, which shows a response as it arrives, it is the only way from private to public.
"""

from typing import Any

from msgspec.structs import replace

from backstream import events as e
from backstream import records as r
from backstream.conversation.state import Call, State, Turn


def events_of(record: r.Record, state: State) -> list[e.Event]:
    """`state` already includes the record."""
    match record:
        case r.Accepted(queued=True):
            return [queued(record)]
        case r.Withdrew():
            return [e.Withdrawn(record.id)]
        case r.Began() | r.Joined():
            message = state.messages[record.id]
            public, steered = queued(message), isinstance(record, r.Joined)
            user = e.User(public.id, public.text, public.attachments, public.origin, steered)
            return [user] if message.replaces is None else [e.Truncate(message.replaces), user]
        case r.Showed():
            return [record.card]
    return _of_turn(record, state.latest) if state.latest else []


def _of_turn(record: r.Record, turn: Turn) -> list[e.Event]:
    match record:
        case r.Asked():
            row = _row(record, turn)
            return [e.Activity(row, "waiting", record.label, ask=record.ask)]
        case r.Answered():
            return [_answered(record, turn.questions[record.id].asked, turn)]
        case r.Finished():
            return _finished(turn.calls[record.call], record.state, turn)
        case r.Ended():
            unanswered = [replace(row, state="stopped") for row in turn.server_rows.values()]
            return [*unanswered, e.Done(record.reason, record.message)]
        case r.Retried():
            return [e.Retrying(turn.message.id)]
    return []


def _finished(call: Call, state: e.State, turn: Turn) -> list[e.Event]:
    """The last state of every status line that the call still has open."""
    rows: dict[str, e.Event] = {}
    for question in [each for each in turn.questions.values() if each.asked.call == call.id]:
        row = _row(question.asked, turn)
        if row == call.row or not question.answered:
            rows[row] = e.Activity(
                row, state if row == call.row else "stopped", question.asked.label
            )
    if own := activity(call, state):
        rows[call.row] = own
    return list(rows.values())


def queued(message: r.Accepted) -> e.Queued:
    if message.label is None:
        return e.Queued(message.id, message.text, message.attachments)
    return e.Queued(message.id, message.label, origin="server")


def activity(call: Call, state: e.State, progress: str | None = None) -> e.Activity | None:
    """A call's status line. A hidden call has one only if it had to ask."""
    if call.approval is None:
        return None if call.label is None else e.Activity(call.row, state, call.label, progress)
    question = call.approval.asked.label
    if not call.approval.approved:
        return e.Activity(call.row, state, question)
    return e.Activity(call.row, state, call.label or question, progress, approved=question)


def _row(asked: r.Asked, turn: Turn) -> str:
    """A browser tool asks on its call's own row. Any other question is its own row."""
    return turn.calls[asked.call].row if asked.kind == "browser" else asked.id


def _answered(record: r.Answered, asked: r.Asked, turn: Turn) -> e.Activity:
    call, row = turn.calls[asked.call], _row(asked, turn)
    if record.declined is not None and asked.kind != "browser":
        return e.Activity(row, "denied", asked.label)
    if row == call.row:
        return activity(call, "running") or e.Activity(row, "running", asked.label)
    if asked.kind == "approval":
        return e.Activity(row, "done", asked.label, approved=asked.label)
    return e.Activity(row, "done", asked.label, answer=_in_words(record.value))


def _in_words(value: Any) -> str:
    match value:
        case bool():
            return "Yes" if value else "No"
        case dict():
            return ", ".join(f"{name}: {_in_words(item)}" for name, item in value.items())
        case list():
            return ", ".join(map(_in_words, value))
    return "" if value is None else str(value)
