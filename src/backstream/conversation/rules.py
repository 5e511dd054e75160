"""What each command means: a pure function from a command and a state to new records."""

from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from backstream import commands as c
from backstream import records as r
from backstream.conversation.state import Question, State
from backstream.errors import Refused
from backstream.events import Attachment
from backstream.limits import Limits
from backstream.tools import schemas

DENIED = "The person said no, so this was not done."


def records_for(
    command: c.Command, state: State, files: Sequence[Attachment], limits: Limits, now: float
) -> list[r.Record]:
    """Raises `Refused`. A command that was already obeyed makes no records."""
    turn = state.running
    match command:
        case c.Send() | c.Prompt() | c.Edit() | c.Regenerate():
            if command.id in state.withdrawn:
                raise Refused("conflict", "That message was withdrawn.")
            if command.id in state.messages:
                return []
            return _accept(_message(command, state, tuple(files)), state, limits)
        case c.Withdraw():
            if command.id in state.withdrawn:
                return []
            if command.id not in state.queue or state.queue[command.id].label is not None:
                raise Refused("not_found", "That message is no longer waiting.")
            return [r.Withdrew(command.id)]
        case c.Stop():
            meant = turn and not turn.stopping and command.turn in (None, turn.message.id)
            return [r.Stopped()] if meant else []
        case c.Retry():
            latest = state.latest
            if latest and latest.message.id == command.turn and not state.queue:
                if latest.ended is None:
                    return []
                if latest.ended.reason == "error":
                    return [r.Retried()]
            raise Refused("conflict", "Only the latest turn can be retried, and only if it failed.")
        case c.Decide() | c.Answer():
            question = state.latest and state.latest.questions.get(command.id)
            if not question:
                raise Refused("not_found", "That question is not waiting for an answer.")
            if not turn or question not in turn.open_questions() or now >= question.asked.expires:
                return []
            if turn.stopping and question.asked.kind != "browser":  # A true result is still kept.
                return []
            return [_answer(command, question)]


def _message(
    command: c.Send | c.Prompt | c.Edit | c.Regenerate, state: State, files: tuple[Attachment, ...]
) -> r.Accepted:
    if isinstance(command, c.Send):
        return r.Accepted(command.id, command.text, command.context, files, command.steer)
    if isinstance(command, c.Prompt):
        return r.Accepted(command.id, command.text, label=command.label)
    if state.has_work:
        raise Refused("conflict", "Wait for the answer, or stop it, before changing a message.")
    if command.turn not in state.places:
        raise Refused("not_found", "That message does not begin a turn of this conversation.")
    old = state.messages[command.turn]
    new = r.Accepted(command.id, old.text, old.context, old.attachments, replaces=old.id)
    if isinstance(command, c.Regenerate):
        return replace(new, label=old.label)
    attachments = old.attachments if command.attachments is None else files
    return replace(new, text=command.text, attachments=attachments)


def _accept(message: r.Accepted, state: State, limits: Limits) -> list[r.Record]:
    if not message.text.strip() and not message.attachments:
        raise Refused("bad_request", "The message is empty.")
    if len(msgspec.json.encode(message.context)) > limits.max_context_bytes:
        raise Refused("too_large", f"The context is over {limits.max_context_bytes:,} bytes.")
    if sum(file.size for file in message.attachments) * 4 / 3 > 0.95 * limits.max_request_bytes:
        raise Refused("too_large", "These files are too large to send together. Send fewer.")
    if not state.has_work:
        return [message, r.Began(message.id)]
    if len(state.queue) >= limits.max_queued_messages:
        raise Refused("busy", "Too many messages are waiting. Let Claude answer some first.")
    records: list[r.Record] = [replace(message, queued=True)]
    turn = state.running
    # Typing is never an answer, not even "yes". The person has moved on from the question.
    if turn and not turn.stopping and message.label is None:
        asking = any(question.asked.kind != "browser" for question in turn.open_questions())
        records += [r.Stopped()] if asking else []
    return records


def _answer(command: c.Decide | c.Answer, question: Question) -> r.Answered:
    wants_decision = question.asked.kind == "approval"
    if isinstance(command, c.Decide):
        if not command.approved:
            return r.Answered(command.id, declined=DENIED)
        if wants_decision:
            return r.Answered(command.id, True)
        raise Refused("bad_request", "That question needs an answer, not an approval.")
    if wants_decision:
        raise Refused("bad_request", "That question needs an approval, not an answer.")
    if command.error is not None:
        return r.Answered(command.id, declined=command.error[:2000])
    try:
        schemas.checker(question.asked.schema or {})(command.value)
    except ValueError as error:
        raise Refused("bad_request", f"That answer does not fit. {error}") from None
    return r.Answered(command.id, command.value)
