"""The four hooks."""

import asyncio

import pytest
from simulation import Life
from support import by_header, eventually, outline, serving, turn

from backstream import ConfigError, Context
from backstream.testing import Gate, Reply, StreamError, ToolUse


async def test_before_turn_refuses_with_its_message_and_claude_never_hears(agent, claude):
    @agent.before_turn
    def quota(ctx):
        return "You are over your quota." if ctx.message.text == "One too many" else None

    claude.script("Hello.")
    done = (await turn(agent, "One too many", conversation="c")).items[-1]
    assert (done.reason, done.message) == ("refused", "You are over your quota.")
    assert (await turn(agent, conversation="c")).text == "Hello."
    assert b"too many" not in claude.requests[0].raw


async def test_a_before_turn_that_fails_lets_nothing_through(agent, claude, caplog):
    agent.before_turn(lambda ctx: {}["secret"])
    done = (await turn(agent)).items[-1]
    assert (done.reason, claude.requests) == ("error", [])
    assert "secret" in caplog.text
    assert "secret" not in done.message


async def test_a_steering_message_does_not_get_past_before_turn(agent, claude, store):
    agent.before_turn(lambda ctx: "No." if ctx.message.text == "Sneak" else None)
    agent.tool(lambda: None, name="look")
    claude.script(Reply("So", gate := Gate(), ToolUse("look")), "Done.")
    async with serving(agent.app(auth=by_header, store=store)) as server:
        await (tab := await server.tab()).send("Go")
        await tab.until("text")
        await tab.send("Sneak", steer=True)
        await tab.until("queued")
        gate.open()
        await tab.until("done", reason="refused")
    assert b"Sneak" not in claude.requests[-1].raw


async def test_on_usage_hears_every_request(agent, claude):
    heard = []
    agent.on_usage(lambda ctx, it: heard.append((ctx.user, it.failed, it.input_tokens)))
    claude.script(
        Reply("It", StreamError(), usage={"input_tokens": 11}),
        Reply("It is", usage={"input_tokens": 12}),
        Reply("Stopped", Gate(), usage={"input_tokens": 13}),
    )
    await turn(agent, user="ada")
    events = agent.stream("Hi", user="ada")
    while (await anext(events)).type != "text":
        pass
    await events.aclose()
    await eventually(lambda: len(heard) == 3)
    assert heard == [("ada", True, 11), ("ada", False, 12), ("ada", False, 13)]


async def test_on_call_hears_each_state_and_cannot_change_the_call(agent, claude):
    heard = []

    @agent.tool(approve="Refund?")
    def refund(order: str) -> str:
        raise ValueError(order)

    @agent.on_call
    async def log(ctx, call):
        heard.append((call.name, call.state, call.input["order"], repr(call.error)))
        call.input["order"] = "redacted"

    agent.on_turn_end(lambda ctx, end: heard.append(end.reason))
    claude.script(ToolUse("refund", {"order": "1042"}), "Sorry.")
    await turn(agent, approve=lambda question: True)
    assert heard == [
        ("refund", "waiting", "1042", "None"),
        ("refund", "running", "1042", "None"),
        ("refund", "failed", "1042", "ValueError('1042')"),
        "complete",
    ]


async def test_recovery_reports_an_unknown_call_even_across_another_crash(agent, claude, tmp_path):
    ids, heard = [], []

    @agent.tool
    async def refund(ctx: Context) -> None:
        ids.append(ctx.call_id)
        await asyncio.sleep(3600)

    @agent.on_call
    async def reconcile(ctx, call):
        if call.state == "unknown":
            heard.append((call.id, ctx.deps))
            await asyncio.sleep(3600 * (len(heard) == 1))

    agent.on_turn_end(lambda ctx, end: heard.append((end.turn, ctx.deps)))
    claude.script(ToolUse("refund"), "Please check.")
    first, second, third = (Life(agent, tmp_path / "chat.db") for _ in range(3))
    await (await first.start()).tab().send("Refund", id="m")
    await eventually(lambda: ids)
    await first.crash()
    await second.start()
    await eventually(lambda: heard)
    await second.crash()
    await third.start()
    await eventually(lambda: len(heard) == 3)
    await third.crash()
    assert heard == [(*ids, second), (*ids, third), ("m", third)]


@pytest.mark.parametrize("error", [ValueError, SystemExit, asyncio.CancelledError])
async def test_a_hook_that_fails_breaks_no_turn_and_no_other_hook(agent, claude, error):
    heard = []

    async def fail(ctx, news):
        raise error

    for add in (agent.on_usage, agent.on_call, agent.on_turn_end):
        add(fail)
        add(lambda ctx, news: heard.append(type(news).__name__))
    agent.tool(lambda: None, name="look")
    claude.script(ToolUse("look"), "Dry.")
    assert outline((await turn(agent)).items)[1:] == ["[done] Working", "Dry.", "<complete>"]
    assert heard == ["Usage", "CallUpdate", "CallUpdate", "Usage", "TurnEnd"]


async def test_a_slow_hook_holds_up_no_turn_and_a_shutdown_waits_for_it(make_agent, claude, store):
    agent, heard, finish = make_agent(limits={"hook_timeout_s": 3600}), [], asyncio.Event()

    @agent.on_turn_end
    async def slow(ctx, end):
        await finish.wait()
        await asyncio.sleep(0.1)
        heard.append(end.turn)

    claude.script("One.", "Two.")
    async with serving(agent.app(auth=by_header, store=store)) as server:
        await (tab := await server.tab()).ask("Hi", id="1")
        await tab.send("Again", id="2")
        await tab.until("text", text="Two.")
        finish.set()
    assert heard == ["1", "2"]


def test_a_hook_that_could_never_be_called_is_refused(agent):
    with pytest.raises(ConfigError, match=r"\(ctx, usage\)"):
        agent.on_usage(lambda usage: None)
