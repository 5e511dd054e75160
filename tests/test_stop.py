"""Stop, from any tab, at any moment."""

import asyncio
import threading

import pytest
from support import PATIENCE_S, by_header, eventually, outline, serving, turn

from backstream import Context
from backstream.testing import Gate, HTTPError, Reply, Stall, Thinking, ToolUse

SEARCH = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"q": "a"}}


@pytest.fixture
async def server(agent, store):
    async with serving(agent.app(auth=by_header, store=store)) as server:
        yield server


async def stop(server):
    other = await server.tab()
    await other.command("stop")
    return other


async def test_the_request_closes_and_claude_sees_the_text_so_far(claude, server):
    claude.script(Reply("It is 14", Gate(), " and dry."), "Fine.")
    tab = await server.tab()
    await tab.send("Weather?")
    await tab.until("text")
    other = await stop(server)
    await tab.done()
    await other.done()
    await asyncio.wait_for(claude.idle(), PATIENCE_S)
    assert tab.outline == other.outline == ["> Weather?", "It is 14", "<stopped>"]
    await tab.ask("Go on")
    assert claude.requests[1].messages[1]["content"] == [{"type": "text", "text": "It is 14"}]


@pytest.mark.parametrize(
    ("replies", "shown"),
    [
        ([Stall()], []),
        ([Reply("\n", Gate())], ["\n"]),
        ([Thinking("Let me see", midway=Gate())], ["[stopped] Thinking"]),
        ([Reply(Thinking("Hm"), "So", Gate())], ["[done] Thinking", "So"]),
        ([ToolUse("refund", {"order": 1}, midway=Gate())], ["[stopped] Working"]),
        ([Reply("So", ToolUse("refund"), Gate())], ["So", "[stopped] Working"]),
        ([Reply(SEARCH, Gate())], ["[stopped] Searching the web"]),
        ([Reply(SEARCH, stop_reason="pause_turn"), Stall()], ["[stopped] Searching the web"]),
        ([HTTPError(429, headers={"retry-after": "200"})], []),
    ],
)
async def test_the_next_message_works_wherever_it_fell(agent, claude, server, replies, shown):
    refunds = []
    agent.tool(lambda: refunds.append(1), name="refund")
    claude.script(*replies, "Fine.")
    tab = await server.tab()
    await tab.send("Go")
    await eventually(lambda: len(claude.requests) == len(replies))
    await tab.until("user")
    for line in shown or ["[waiting"] * isinstance(replies[0], HTTPError):
        await tab.until("activity" if line.startswith("[") else "text")
    await stop(server)
    await tab.done()
    await tab.ask("Again")
    assert tab.outline == ["> Go", *shown, "<stopped>", "> Again", "Fine.", "<complete>"]
    assert refunds == []


@pytest.mark.parametrize("where", ["before_turn", "enabled", "approve"])
async def test_it_does_not_wait_for_the_applications_functions(agent, claude, server, where):
    reached, ran = asyncio.Event(), []

    async def hang(ctx):
        reached.set()
        await asyncio.sleep(3600)

    if where == "before_turn":
        agent.before_turn(hang)
    else:
        agent.tool(lambda: ran.append(1), name="refund", **{where: hang})
    claude.script(ToolUse("refund"))
    tab = await server.tab()
    await tab.send("Go")
    await reached.wait()
    await stop(server)
    assert ((await asyncio.wait_for(tab.done(), 20)).reason, ran) == ("stopped", [])


async def test_a_read_is_cancelled_and_an_effect_keeps_its_true_result(agent, claude, server):
    started, cancelled, finish = [], asyncio.Event(), threading.Event()

    @agent.tool(status="Reading", read_only=True)
    async def read() -> None:
        started.append(1)
        try:
            await asyncio.sleep(3600)
        finally:
            cancelled.set()

    @agent.tool(status="Refunding")
    def refund(ctx: Context) -> str:
        started.append(1)
        finish.wait(PATIENCE_S)
        return f"Refunded, stopping={ctx.stopping}"

    @agent.tool(status="Saving", idempotent=True)
    async def save(ctx: Context) -> str:
        started.append(1)
        await eventually(lambda: ctx.stopping and finish.is_set())
        return "Saved"

    claude.script(Reply(ToolUse("read"), ToolUse("refund"), ToolUse("save")), "Fine.")
    tab = await server.tab()
    await tab.send("Go")
    await eventually(lambda: len(started) == 3)
    await stop(server)
    await tab.until("activity", label="Refunding", progress="Stopping after this step")
    await cancelled.wait()
    finish.set()
    await tab.done()
    assert tab.outline[1:] == [
        "[stopped] Reading",
        "[done] Refunding",
        "[done] Saving",
        "<stopped>",
    ]
    await tab.ask("And?")
    results = [result.text for result in claude.requests[1].tool_results]
    assert results[1:] == ["Refunded, stopping=True", "Saved"]


async def test_it_ends_only_the_turn_that_is_meant(claude, server):
    claude.script(Reply("One", Gate()), Reply("Two", gate := Gate()))
    tab = await server.tab()
    await tab.command("stop")  # Nothing runs yet.
    await tab.send("1", id="1")
    await tab.until("text")
    await tab.send("2", id="2")
    await tab.command("stop", turn="1")
    await tab.until("text")
    await tab.command("stop", turn="1")
    await tab.send("", id="blank")
    await tab.until("error", id="blank")
    gate.open()
    await tab.done()
    assert tab.outline == ["> 1", "One", "<stopped>", "> 2", "Two", "<complete>"]


@pytest.mark.parametrize(
    ("declared", "state"),
    [({"read_only": True}, "failed"), ({"idempotent": True}, "unknown"), ({}, "unknown")],
)
async def test_a_timeout_follows_what_the_tool_declared(agent, claude, declared, state):
    runs = []

    @agent.tool(timeout=0.05, **declared)
    async def hang() -> None:
        runs.append(1)
        await asyncio.sleep(3600)

    # After an unknown outcome, even a Claude that ignores `tool_choice` can't repeat the call.
    claude.script(*[ToolUse("hang")] * (1 + (state == "unknown")), "Sorry.")
    shown = outline((await turn(agent)).items)
    assert (shown[1], shown[-2:], runs) == (f"[{state}] Working", ["Sorry.", "<complete>"], [1])
    choice = claude.requests[1].body["tool_choice"]["type"]
    assert choice == ("none" if state == "unknown" else "auto")
