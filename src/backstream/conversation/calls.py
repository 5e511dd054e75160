"""The calls of one response: which may run, which must ask first, and which must not."""

import asyncio
import time

from backstream import records as r
from backstream.conversation.execution import NOT_RUN, UNKNOWN, Execution
from backstream.conversation.hooks import within
from backstream.conversation.run import Run
from backstream.conversation.state import Call
from backstream.errors import ToolError

_EXPIRED = "The person did not answer in time, so this was not done."
_SIBLING_DENIED = "This was not done, because the person said no to an action that came with it."
_AGAIN = "This was already done for the answer that is being replaced. Do it again?"


async def run_calls(run: Run) -> None:
    """Take the open calls as far as they can go. If only approvals are missing, pause the turn."""
    turn, ready = run.turn, []
    if not turn.stopping:
        async with run.interruptible():
            executions = [Execution(run, call) for call in turn.open_calls()]
            ready = [each for each in executions if await _admit(run, each)]
    if turn.stopping:
        await close_calls(run)
    if turn.stopping or run.leaving:
        return
    approvals = [call.approval for call in turn.calls.values() if call.approval]
    waiting = [q.asked for q in turn.open_questions() if q in approvals]
    harmless = [each for each in ready if each.read_only and not each.call.approval]
    if waiting:
        ready = harmless
        if not ready:
            run.journal.add(r.Paused(min(asked.expires for asked in waiting)))
    elif not all(question.approved for question in approvals):
        for each in [each for each in ready if each not in harmless]:
            if not each.call.approval:
                ready.remove(each)
                await each.finish("denied", _SIBLING_DENIED)
    # A "no" may have arrived since its call was admitted. The next round settles that call.
    ready = [each for each in ready if not each.call.approval or each.call.approval.approved]
    for each in list(ready):
        if not await each.claim():
            ready.remove(each)
    try:
        await run.journal.commit()  # Nothing runs before its start is on disk.
        if len(ready) == 1:
            await ready[0].execute()
        elif ready:
            async with asyncio.TaskGroup() as group:
                for each in ready:
                    group.create_task(each.execute())
    finally:
        for each in ready:
            each.release()


async def close_calls(run: Run) -> None:
    """Give every open call a result, without running any."""
    for call in run.turn.open_calls():
        await _close(Execution(run, call))


async def _close(execution: Execution) -> None:
    call = execution.call
    if call.problem:
        await execution.finish("failed", call.problem)
    elif call.approval and call.approval.declined:
        await execution.finish("denied", call.approval.declined)
    elif call.started and call.started.effects:
        await execution.finish("unknown", UNKNOWN)
    else:
        await execution.finish("stopped", NOT_RUN)


async def _admit(run: Run, execution: Execution) -> bool:
    """Whether the call may run once it has its approval. If not, it gets its result here."""
    call, approval = execution.call, execution.call.approval
    ran = call.started and not (call.started.repeatable and execution.repeatable)
    if call.problem or (approval and approval.declined) or ran:
        await _close(execution)
    elif approval and not approval.answered and time.time() >= approval.asked.expires:
        await execution.finish("denied", _EXPIRED)
    else:
        try:
            await _validate_and_ask(run, execution, call)
            return True
        except Exception as error:
            if call.started:
                await _close(execution)
            else:
                await execution.fail(error)
    return False


async def _validate_and_ask(run: Run, execution: Execution, call: Call) -> None:
    if (tool := execution.tool) is None:
        raise ToolError(f"There is no tool named {call.name!r}.")
    execution.arguments = tool.validate(call.input)
    if call.approval or call.started:
        return
    question = await within(run.limits.hook_timeout_s, tool.question, execution.arguments, run.ctx)
    if call.name in run.turn.replaced_effects:
        question = f"{question or call.label or 'An action'}\n{_AGAIN}"
    if question:
        expires = time.time() + run.limits.approval_expiry_s
        run.journal.add(r.Asked(call.row, call.id, "approval", question, expires))
        execution.tell("waiting")
