"""`agent.stream` and `agent.run`: beside each other, beside an app, and in a script."""

import asyncio
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import MODEL, PATIENCE_S, by_header, outline, serving, turn

from backstream import Agent, ConfigError, Context, ToolError
from backstream.conversation.resources import Resources
from backstream.testing import Gate, Reply, ToolUse


async def test_concurrent_streams_each_get_their_own_turn(agent, claude):
    claude.respond = lambda request: f"Re: {request.last_user_text}"
    turns = await asyncio.gather(*(turn(agent, text, conversation="c") for text in "abc"))
    assert [outline(each.items) for each in turns] == [
        [f"> {text}", f"Re: {text}", "<complete>"] for text in "abc"
    ]


async def test_leaving_a_stream_early_stops_the_turn(agent, claude):
    claude.script(Reply("So far", Gate(), chunk=50), "Next.")
    events = agent.stream("Hi", conversation="c")
    async for event in events:
        if event.type == "text":
            break
    await events.aclose()
    await claude.idle()
    assert (await turn(agent, conversation="c")).text == "Next."
    assert b"So far" in claude.requests[-1].raw


@pytest.mark.parametrize(("said", "runs"), [(True, 1), (False, 0), ("no", 0), (None, 0)])
async def test_stream_approves_only_on_true(agent, claude, said, runs):
    ran, asked = [], []
    agent.tool(lambda: ran.append(1), name="refund", approve="Refund it?")
    claude.script(ToolUse("refund", {}), "OK.")
    approve = None if said is None else lambda question: asked.append(question) or said
    await turn(agent, approve=approve)
    assert (len(ran), asked) == (runs, [] if said is None else ["Refund it?"])


async def test_a_stream_with_no_conversation_keeps_nothing(agent, claude):
    claude.script("Hello.")
    await turn(agent, user="ada")
    [node] = Resources.here()._nodes.values()
    assert await node.store.summaries(f"default-{agent._setup.token}", "ada", None, 10) == []


@pytest.mark.parametrize("steer", [False, True])
async def test_a_browsers_message_never_gets_the_deps_of_a_job(agent, claude, store, steer):
    seen = []

    @agent.tool(approve=lambda ctx: ctx.message.text == "Job")
    def who(ctx: Context) -> None:
        seen.append((ctx.message.text, ctx.deps))

    async def approve(question):
        await tab.until("activity", state="waiting")
        return True

    claude.script(Reply("Hm", gate := Gate(), ToolUse("who", {})), "OK", ToolUse("who", {}), "OK")
    async with serving(agent.app(auth=by_header, store=store, deps=lambda *_: "guest")) as server:
        tab = await server.tab()
        where = {"user": "ada", "conversation": "c", "store": store}
        job = asyncio.create_task(
            agent.run("Job", deps=lambda *_: "admin", approve=approve, **where)
        )
        await gate.reached()
        await tab.send("Browser", steer=steer)
        await tab.until("queued")
        gate.open()
        await job
        await tab.done()
        await tab.done()
    assert seen == [("Job", "admin"), ("Browser", "guest")]


async def test_closing_an_agent_spares_what_an_app_still_uses(make_agent, claude, store):
    closed = []

    class Toolset:
        async def tools(self):
            return []

        async def aclose(self):
            closed.append(self)

    own, shared = Toolset(), Toolset()
    helper = make_agent(name="helper", tools=[shared])
    async with make_agent(tools=[helper]).app(auth=by_header, store=store).lifespan():
        claude.script("OK")
        await (brief := make_agent(tools=[own, shared])).run("Hi")
        await brief.aclose()
        assert closed == [own]
    assert closed == [own, shared]


async def test_a_slow_enabled_function_leaves_its_tool_out(make_agent, claude):
    agent = make_agent(limits={"hook_timeout_s": 0.01})
    agent.tool(lambda: "", name="slow", enabled=lambda ctx: time.sleep(1) or True)
    claude.script("OK")
    await turn(agent)
    assert claude.requests[0].tool_names == []


def script(claude, code, *arguments):
    command, env = [sys.executable, "-W", "error", "-c", code, *arguments], os.environ | claude.env
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=PATIENCE_S)


SCRIPT = """
import asyncio, time, backstream

agent = backstream.Agent("claude-sonnet-5-6")
agent.tool(lambda: time.sleep(1000), name="hang", timeout=0.1, read_only=True)
for _ in range(2):
    print(asyncio.run(agent.run("Hi", conversation="c")))
"""


def test_a_script_runs_loop_after_loop_and_exits_past_a_hung_tool(claude):
    claude.script("One.", ToolUse("hang", {}), "Two.")
    ran = script(claude, SCRIPT)
    assert (ran.returncode, ran.stdout) == (0, "One.\nTwo.\n")
    assert len(ran.stderr.splitlines()) == 1
    assert b"One." in claude.requests[-1].raw


LEAVING = """
import asyncio, contextlib, sys, backstream

agent = backstream.Agent("claude-sonnet-5-6")
where = {"conversation": "c", "store": sys.argv[1]}

@agent.tool
async def charge(ctx) -> str:
    ctx.progress("Charging")
    await asyncio.sleep(0.2)
    return "Charged."

async def bare():
    async for event in agent.stream("First", **where):
        if event.type == "text":
            break

async def closing():
    async with contextlib.aclosing(agent.stream("Second", **where)) as events:
        async for event in events:
            if getattr(event, "progress", None):
                break

asyncio.run(bare())
asyncio.run(closing())
print(asyncio.run(agent.run("Third", **where)))
"""


def test_a_script_that_leaves_early_stops_its_turn_and_keeps_its_effect(claude, store):
    claude.script(Reply("So far", Gate()), ToolUse("charge", {}), "OK")
    ran = script(claude, LEAVING, store)
    assert (ran.stdout, ran.stderr) == ("OK\n", "")
    assert [request.last_user_text[-5:] for request in claude.requests] == [
        "First",
        "econd",
        "Third",
    ]
    assert claude.requests[-1].tool_results[0].text == "Charged."


async def test_a_name_is_taken_while_its_agent_exists(agent, claude, store):
    claude.respond = lambda request: "OK"
    first = Agent(MODEL, system="HR")
    await first.run("My salary", conversation="c", store=store)
    with pytest.raises(ConfigError, match="Two agents"):
        await agent.run("Hi", conversation="c", store=store)
    del first
    for _ in range(3):
        await Agent(MODEL).run("Hi", store=store)
    assert len(Resources.here()._claudes) == 1


async def test_a_forced_tool_choice_still_lets_claude_answer(make_agent, claude):
    agent = make_agent(tool_choice={"type": "any"}, deps=lambda user, conversation: "shared")
    agent.tool(lambda ctx: ctx.deps, name="look")
    claude.script(ToolUse("look", {}), "OK")
    await turn(agent)
    assert [request.body["tool_choice"]["type"] for request in claude.requests] == ["any", "auto"]
    assert claude.requests[1].tool_results[0].text == "shared"


@pytest.mark.parametrize(
    "options",
    [
        {"text": None},
        {"files": ["a.txt"]},
        {"files": {"a.txt": "text"}},
        {"approve": True},
        {"deps": lambda user: None},
        {"store": Path("chat.db")},
        {"store": "sqlite:///chat.db?timeout=5"},
    ],
)
async def test_a_mistaken_option_gets_one_line(agent, options):
    with pytest.raises(ConfigError):
        await agent.run(**{"text": "Hi"} | options)


async def test_a_forgotten_await_or_raise_does_what_was_meant(agent, claude):
    @agent.tool
    async def pay():
        return asyncio.sleep(0, "Paid.")

    agent.tool(lambda: ToolError("No funds."), name="refund")
    claude.script(Reply(ToolUse("pay", {}), ToolUse("refund", {})), "OK")
    await turn(agent)
    results = [(it.text, it.is_error) for it in claude.requests[1].tool_results]
    assert results == [("Paid.", False), ("No funds.", True)]
