"""Before a turn's steps: its dependencies, the application's consent, its prompt and tools."""

import dataclasses
import logging
from typing import Any

import msgspec

from backstream import plain
from backstream import records as r
from backstream.conversation.hooks import within
from backstream.conversation.run import Run, public_message
from backstream.tools.tool import Tool

log = logging.getLogger(__name__)

_REFUSED = "This message can't be answered right now."


async def prepare(run: Run) -> None:
    turn = run.turn
    if turn.stopping:  # Only its hooks are left, and they need `deps`.
        await _find_deps(run)
        return
    async with run.interruptible():
        await _find_deps(run)
        if turn.too_old or turn.crashes > run.limits.max_recoveries:
            run.fail("This answer was interrupted and could not be finished. Please try again.")
        elif not turn.steps and (refusal := await _refusal(run, turn.message)):
            run.verdict = r.Ended("refused", refusal)
        else:
            definitions = await _find_tools(run)
            # Within a turn the prefix must not change. A retry may mend it, if the API allows.
            if not turn.steps and not run.state.history.open_server_calls():
                await _configure(run, definitions)


async def join_steering(run: Run) -> None:
    """Let in the queued messages that asked to join this turn."""
    for message in [message for message in run.state.queue.values() if message.steer]:
        if run.host.own_deps and not message.own_deps:  # It must not get to use them.
            return
        if run.state.history.open_server_calls() or await _refusal(run, message):
            return  # It keeps its place in the queue.
        if message.id in run.state.queue:
            run.journal.add(r.Joined(message.id))


async def _find_deps(run: Run) -> None:
    ctx, deps = run.ctx, run.host.deps
    if callable(deps):
        deps = await within(run.limits.hook_timeout_s, deps, ctx.user, ctx.conversation)
    if deps is not None:
        run.ctx = dataclasses.replace(ctx, deps=deps)


async def _refusal(run: Run, message: r.Accepted) -> str | None:
    for hook in run.host.hooks("before_turn"):
        ctx = dataclasses.replace(run.ctx, message=public_message(message))
        answer = await within(run.limits.hook_timeout_s, hook, ctx)
        if isinstance(answer, str) and answer.strip():
            return plain.clean(answer)
        if answer is False:
            return _REFUSED
    return None


async def _find_tools(run: Run) -> list[dict[str, Any]]:
    definitions = []
    # The application's own tools keep their names, whatever a toolset offers.
    own = {entry.name for entry in run.setup.tools if isinstance(entry, Tool)}
    own |= {entry.get("name", "") for entry in run.setup.tools if isinstance(entry, dict)}
    for entry in run.setup.tools:
        if isinstance(entry, dict):
            definitions.append(entry)
            continue
        for tool in [entry] if isinstance(entry, Tool) else await entry.tools():
            if tool is not entry and (tool.name in own or tool.name in run.tools):
                log.warning(
                    "Two tools are named %r. The one from %r is left out.", tool.name, entry
                )
            elif await tool.is_enabled(run.ctx, run.limits.hook_timeout_s):
                run.tools[tool.name] = tool
                definitions.append(tool.definition)
    return definitions


async def _configure(run: Run, definitions: list[dict[str, Any]]) -> None:
    system = run.setup.system
    if callable(system):
        system = await within(run.limits.hook_timeout_s, system, run.ctx)
    if isinstance(system, str):
        system = plain.clean(system) if system.strip() else None
    now = {"system": msgspec.json.encode(system), "tools": msgspec.json.encode(definitions)}
    history = run.state.history
    changed = {name: msgspec.Raw(new) for name, new in now.items() if new != getattr(history, name)}
    if changed:
        run.journal.add(r.Configured(**changed))  # type: ignore[arg-type]
