"""The turn: stream a response, run its tools, send the results back, and repeat.

Each step is chosen from the journal alone, so recovery is this same loop, begun in the middle.
"""

import logging

from backstream import records as r
from backstream import telemetry
from backstream.conversation.attempts import Attempts
from backstream.conversation.calls import close_calls, run_calls
from backstream.conversation.hooks import TurnEnd
from backstream.conversation.prepare import join_steering, prepare
from backstream.conversation.run import FAILED, Run
from backstream.conversation.state import OUTPUT_TOOL, PAUSES
from backstream.events import Reason

log = logging.getLogger(__name__)

_TOO_LONG = "The answer reached its length limit."
_ENDINGS: dict[str, tuple[Reason, str | None]] = {
    "end_turn": ("complete", None),
    "stop_sequence": ("complete", None),
    "max_tokens": ("length", _TOO_LONG),
    "model_context_window_exceeded": ("length", _TOO_LONG),
    "refusal": ("refused", "Claude can't help with that."),
}
_HOOK_GRACE_S = 1


async def take_turn(run: Run) -> None:
    """Take a turn to its end, or to a pause. Raises what `Journal.commit` does."""
    with telemetry.turn(run.setup.name, run.ctx.conversation, run.model) as span:
        try:
            await prepare(run)
            ending = await _steps(run)
        except Exception:
            if run.journal.error:
                raise run.journal.error from None
            log.exception("A turn of %r failed", run.key)
            await _take_back_text(run)
            ending = r.Ended("stopped") if run.turn.stopping else r.Ended("error", FAILED)
        if ending:
            await _end(run, ending)
            if ending.reason == "error":
                span.fail("error")
    await run.hooks.settled(_HOOK_GRACE_S)


async def _steps(run: Run) -> r.Ended | None:
    while not (ending := _ending(run)):
        if run.leaving or run.state.paused_until is not None:
            break
        if run.turn.open_calls():
            await run_calls(run)
        elif run.turn.stop_reason == "end_turn":
            run.journal.add(r.Noted(f"Call {OUTPUT_TOOL} now, with the final result."))
        else:
            await _respond(run)
    return ending


async def _respond(run: Run) -> None:
    steps = run.turn.steps
    async with run.interruptible():
        await join_steering(run)
        await run.journal.clear_tail()
        await Attempts(run, await run.host.claude()).respond()
    if run.turn.steps == steps:
        await _take_back_text(run)


async def _take_back_text(run: Run) -> None:
    """Retract what was shown of a response that is not in the journal."""
    await run.journal.clear_tail()
    run.feed.rewind()


def _ending(run: Run) -> r.Ended | None:
    turn, reason = run.turn, run.turn.stop_reason
    if run.verdict:
        return run.verdict
    if turn.open_calls():
        return None
    if turn.stopping:
        return r.Ended("stopped")
    if run.setup.output and turn.message.id in run.state.outputs:
        return r.Ended("complete")
    if reason == "tool_use" and not turn.calls:
        reason = "end_turn"
    if reason == "end_turn" and run.setup.output and not turn.unknown:
        may_remind = turn.stop_reason == "end_turn" and turn.notes < 2
        return None if may_remind else r.Ended("error", "Claude did not give a result.")
    if reason is not None and reason not in ("tool_use", *PAUSES):
        return r.Ended(*_ENDINGS.get(reason, ("error", "The answer ended unexpectedly.")))
    if turn.steps >= run.limits.max_steps:
        return r.Ended("limit", "This took more steps than one answer may. Ask me to continue.")
    return None


async def _end(run: Run, ending: r.Ended) -> None:
    await close_calls(run)
    await run.hooks.settled(_HOOK_GRACE_S)  # So that a quota has usually counted this turn.
    run.journal.add(ending)
    await run.journal.commit()
    if run.host.hooks("on_turn_end"):
        convert, output = run.setup.output, run.state.outputs.get(run.turn.message.id)
        result = convert(output) if convert and output is not None else None
        run.tell("on_turn_end", TurnEnd(run.turn.message.id, ending.reason, ending.message, result))
