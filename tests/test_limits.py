"""The limits on queues, turns and tools: each refuses at once, and spares everyone else."""

import asyncio
import threading

import pytest
from support import PATIENCE_S, by_header, eventually, outline, serving, turn

from backstream import ConfigError, Limits
from backstream.testing import Gate, Reply, ToolUse


async def test_a_full_queue_refuses_and_then_takes_the_same_message(make_agent, claude, store):
    agent = make_agent(limits={"max_queued_messages": 2})
    claude.script(Reply("One", gate := Gate()))
    claude.respond = lambda request: "Fine."
    async with serving(agent.app(auth=by_header, store=store)) as server:
        tab = await server.tab()
        for id in "1234":
            await tab.send(id, id=id)
        await tab.until("error", id="4", code="busy")
        gate.open()
        await tab.until("user", id="3")
        await tab.send("4", id="4")
        await tab.until("user", id="4")


async def test_running_turns_are_limited_for_each_user_and_in_all(make_agent, claude, store):
    agent = make_agent(limits={"max_running_turns": 2, "max_running_turns_per_user": 1})
    gate = Gate()
    claude.respond = lambda request: Reply("So", gate)
    async with serving(agent.app(auth=by_header, store=store)) as server:
        tabs = []
        for user, heard in [("ada", "text"), ("ada", "error"), ("bob", "text"), ("eve", "error")]:
            tabs.append(tab := await server.tab(f"c{len(tabs)}", user=user))
            await tab.send("Hi", id="m")
            assert getattr(await tab.until(heard), "code", "busy") == "busy"
        gate.open()
        for running, refused in (tabs[:2], tabs[2:]):
            await running.done()
            assert (await refused.ask("Hi", id="m")).reason == "complete"


async def test_a_turn_that_waits_for_approval_takes_no_place(make_agent, claude, store):
    agent = make_agent(limits={"max_running_turns": 1})
    agent.tool(lambda: None, name="refund", approve="Refund?")
    claude.script(ToolUse("refund"), "Hello.")
    async with serving(agent.app(auth=by_header, store=store)) as server:
        await (waiting := await server.tab("a")).send("Refund")
        await waiting.until("activity", state="waiting")
        assert (await (await server.tab("b")).ask("Hi")).reason == "complete"


@pytest.mark.parametrize(
    ("limit", "refused"),
    [
        ("max_running_tools", ["ada hang", "ada quick", "bob hang", "bob quick"]),
        ("max_running_tools_per_user", ["ada hang", "ada quick"]),
        ("max_running_calls_per_tool", ["ada hang", "bob hang"]),
    ],
)
async def test_hung_threads_keep_their_places_and_no_more(
    make_agent, claude, store, limit, refused
):
    agent, finish, returned = make_agent(limits={limit: 2}), threading.Event(), []

    @agent.tool(timeout=0.2, read_only=True)
    def hang(forever: bool = False) -> None:
        if forever:
            returned.append(finish.wait(PATIENCE_S))

    agent.tool(lambda: None, name="quick")

    async def is_refused(user, name):
        claude.script(ToolUse(name), "So.")
        await (await server.tab(user=user)).ask("Go")
        return "too many" in claude.requests[-1].tool_results[0].text

    claude.script(Reply(*[ToolUse("hang", {"forever": True})] * 2), "It timed out.")
    async with serving(agent.app(auth=by_header, store=store)) as server:
        await (await server.tab()).ask("Go")
        calls = [f"{user} {name}" for user in ("ada", "bob") for name in ("hang", "quick")]
        assert [call for call in calls if await is_refused(*call.split())] == refused
        finish.set()
        await eventually(lambda: len(returned) == 2)
        assert False in [await is_refused("ada", "hang") for _ in range(2)]


async def test_many_blocked_sync_tools_leave_threads_for_the_rest(agent, claude):
    meeting = threading.Barrier(100, timeout=PATIENCE_S)
    agent.tool(lambda: meeting.wait(), name="meet", status=False)
    claude.script(Reply(*[ToolUse("meet")] * 100), "Met.")
    await turn(agent)
    assert not any(result.is_error for result in claude.requests[1].tool_results)


@pytest.mark.parametrize("error", [asyncio.CancelledError, GeneratorExit, BaseException])
async def test_nothing_that_a_tool_raises_ends_the_turn(agent, claude, error):
    @agent.tool(read_only=True)
    async def odd() -> None:
        raise error

    claude.script(ToolUse("odd"), "Sorry.")
    assert outline((await turn(agent)).items)[1:] == ["[failed] Working", "Sorry.", "<complete>"]


@pytest.mark.parametrize("value", [0, -1, None, "5", float("inf"), float("nan")])
def test_a_limit_that_could_not_be_kept_or_stored_is_refused(value):
    with pytest.raises(ConfigError, match="approval_expiry_s"):
        Limits(approval_expiry_s=value)
