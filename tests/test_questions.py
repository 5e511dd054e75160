"""`ctx.ask`, and tools that run in the browser."""

import asyncio
import datetime
from typing import Literal

import pytest
from pydantic import BaseModel
from support import by_header, outline, serving, turn

from backstream import BrowserTool, ConfigError, Context, ToolError
from backstream.testing import Reply, ToolUse


class Delivery(BaseModel):
    day: datetime.date
    slot: Literal["morning", "evening"]


MONDAY = {"day": "2027-01-11", "slot": "morning"}


def add_booking(agent, question="When?", **options):
    booked = []

    @agent.tool(status="Booking", **options)
    async def secret_booking(ctx: Context) -> str:
        """Book a delivery."""
        booked.append(await ctx.ask(question, Delivery))
        return "secret reference"

    return booked


def result(claude):
    [only] = claude.requests[-1].tool_results
    return only.text


async def test_an_answer_is_validated_and_counts_once(agent, claude, store):
    booked = add_booking(agent)
    claude.script(ToolUse("secret_booking"), "Booked.")
    async with serving(agent.app(auth=by_header, store=store)) as server:
        first = await server.tab()
        await first.send("Book")
        ask = (await first.until("activity", state="waiting")).ask
        tab, stranger = await server.tab(), await server.tab(user="eve")
        assert tab.transcript.items[-1].ask == ask
        assert ask.schema["required"] == ["day", "slot"]

        await stranger.command("answer", id=ask.id, value=MONDAY)
        await stranger.until("error", code="not_found")
        await tab.command("answer", id=ask.id, value=MONDAY | {"slot": "night"})
        assert "slot" in (await tab.until("error", code="bad_request")).message
        await tab.command("decide", id=ask.id, approved=True)
        await tab.until("error", code="bad_request")
        # The schema lets this day pass, and the type does not.
        await tab.command("answer", id=ask.id, value=MONDAY | {"day": "2027-02-30"})
        again = await tab.until("activity", state="waiting")
        assert again.label.startswith("When?\n") and "day" in again.label
        await tab.command("answer", id=again.ask.id, value=MONDAY)
        await tab.command("answer", id=again.ask.id, value=MONDAY | {"slot": "evening"})
        await tab.done()
        await first.done()
        later = await server.tab()

    assert booked == [Delivery(**MONDAY)]
    assert tab.transcript.items[-3].answer == "day: 2027-01-11, slot: morning"
    assert later.transcript.items == tab.transcript.items == first.transcript.items
    assert "secret" not in "".join(tab.frames)


@pytest.mark.parametrize(
    ("command", "states", "told"),
    [
        ({"type": "answer", "error": "No"}, ["failed", "denied"], "declined"),
        ({"type": "stop"}, ["stopped", "stopped"], "stopped"),
        ({"type": "send", "text": "Monday"}, ["stopped", "stopped"], "stopped"),
    ],
    ids=["decline", "stop", "message"],
)
async def test_a_question_that_gets_no_answer(agent, claude, store, command, states, told):
    booked = add_booking(agent)
    claude.script(ToolUse("secret_booking"), "Fine.", "Fine.")
    async with serving(agent.app(auth=by_header, store=store)) as server:
        tab = await server.tab()
        await tab.send("Book")
        row = await tab.until("activity", state="waiting")
        await tab.command(**command, id=row.ask.id)
        await tab.done()
        await tab.ask("Next")
    assert [it.state for it in tab.transcript.items if it.type == "activity"] == states
    assert told in claude.requests[-1].blocks("tool_result")[0]["content"]
    assert booked == []


@pytest.mark.parametrize(("expiry_s", "patience_s"), [(0.01, 60), (60, 0.01)])
async def test_a_question_closes_when_its_tool_goes_on(
    make_agent, claude, store, expiry_s, patience_s
):
    agent, go_on = make_agent(limits={"approval_expiry_s": expiry_s}), asyncio.Event()

    @agent.tool
    async def wrap(ctx: Context) -> str:
        """Wrap the gift."""
        try:
            return await asyncio.wait_for(ctx.ask("Which colour?"), patience_s)
        except (ToolError, TimeoutError):
            await go_on.wait()
            return "red"

    claude.script(ToolUse("wrap"), "Red.", "Welcome.")
    async with serving(agent.app(auth=by_header, store=store)) as server:
        tab = await server.tab()
        await tab.send("Wrap")
        await tab.until("activity", label="Which colour?", state="denied")
        await tab.send("Thanks")  # No question waits, so this must not stop the turn.
        await tab.until("queued")
        go_on.set()
        assert (await tab.done()).reason == "complete"


async def test_stream_answers_and_the_wait_is_not_the_tools_time(agent, claude):
    booked = add_booking(agent, "When\u202e?", timeout=0.7)

    async def answer(row):
        assert (
            row.label == "When\ufffd?"
        )  # As in an approval, text cannot be made to read backwards.
        await asyncio.sleep(0.8)
        return Delivery(**MONDAY)

    claude.script(*[ToolUse("secret_booking"), "Fine."] * 2)
    await turn(agent, answer=answer)
    assert booked == [Delivery(**MONDAY)]
    await turn(agent)
    assert "declined" in result(claude)


async def test_a_sync_tool_can_ask(agent, claude):
    @agent.tool
    def count(ctx: Context) -> int:
        """Count the guests."""
        return asyncio.run(ctx.ask("How many?", int)) + 1

    claude.script(ToolUse("count"), "Fine.")
    await turn(agent, answer=lambda row: 3)
    assert result(claude) == "4"


def cart(**options):
    return BrowserTool(
        name="add_to_cart",
        description="secret description",
        input_schema={"type": "object", "properties": {"sku": {"type": "string"}}},
        result=int,
        **{"status": "Adding {sku}"} | options,
    )


ADD = ToolUse("add_to_cart", {"sku": "A-1"})


async def test_a_browser_tool_with_effects_runs_in_one_tab(make_agent, claude, store):
    claude.script(ADD, "Added.")
    async with serving(make_agent(tools=[cart()]).app(auth=by_header, store=store)) as server:
        tab, other = await server.tab(), await server.tab()
        await tab.send("Add")
        claim = (await tab.until("activity", state="waiting")).ask
        assert (claim.tool, claim.input) == ("add_to_cart", None)
        await tab.command("answer", id=claim.id, value="one")
        ask = (await tab.until("activity", state="waiting")).ask
        await other.command("answer", id=claim.id, value="two")
        assert (ask.input, ask.runner) == ({"sku": "A-1"}, "one")
        assert (await server.tab()).transcript.items[-1].ask == ask
        await tab.command("answer", id=ask.id, value="three")
        await tab.until("error", code="bad_request")
        await tab.command("answer", id=ask.id, value=3)
        await tab.command("answer", id=ask.id, value=4)
        await tab.done()
        await other.done()
    assert other.outline == tab.outline == ["> Add", "[done] Adding A-1", "Added.", "<complete>"]
    assert result(claude) == "3"
    assert "secret" not in "".join(tab.frames)


@pytest.mark.parametrize(
    ("options", "answers", "state"),
    [
        ({"timeout": 0.05}, [], "failed"),
        ({"timeout": 1.5}, [{"value": "tab"}], "unknown"),
        ({"timeout": 0.05, "idempotent": True}, [], "unknown"),
        ({"timeout": 0.05, "read_only": True}, [], "failed"),
        ({}, [{"value": "tab"}, {"error": "Sold out"}], "failed"),
        ({"read_only": True, "status": False}, [{"value": 1}], "done"),
    ],
    ids=["no tab", "tab closed", "idempotent", "read only", "error", "hidden"],
)
async def test_how_a_browser_call_ends(make_agent, claude, store, options, answers, state):
    claude.script(ADD, "Fine.")
    agent = make_agent(tools=[cart(**options)])
    async with serving(agent.app(auth=by_header, store=store)) as server:
        tab = await server.tab()
        await tab.send("Add")
        for answer in answers:
            row = await tab.until("activity", state="waiting")
            await tab.command("answer", id=row.ask.id, **answer)
        await tab.done()
    assert [(it.state, it.ask) for it in tab.transcript.items[1:-2]] == [(state, None)]


async def test_stop_keeps_the_result_of_a_browser_call_that_has_begun(make_agent, claude, store):
    claude.script(ADD, "Fine.")
    async with serving(make_agent(tools=[cart()]).app(auth=by_header, store=store)) as server:
        tab = await server.tab()
        await tab.send("Add")
        claim = (await tab.until("activity", state="waiting")).ask
        await tab.command("answer", id=claim.id, value="tab")
        ask = (await tab.until("activity", state="waiting")).ask
        await tab.command("stop")
        await tab.command("answer", id=ask.id, value=3)
        await tab.done()
    assert tab.outline == ["> Add", "[done] Adding A-1", "<stopped>"]


async def test_stream_plays_the_browser_after_approval_and_validation(make_agent, claude):
    agent, seen = make_agent(tools=[cart(approve="Add {sku}?")]), []

    def browser(row):
        seen.append(row.ask.input)
        return 1

    claude.script(*[Reply(ToolUse("add_to_cart", {"sku": 1}), ADD), "Fine."] * 2)
    await turn(agent, answer=browser)
    assert seen == []
    transcript = await turn(agent, answer=browser, approve=lambda question: True)
    assert seen == [{"sku": "A-1"}]
    assert outline(transcript.items)[1:3] == ["[failed] Working", "[done] Adding A-1"]


@pytest.mark.parametrize("nested", [False, True], ids=["own", "sub-agent"])
@pytest.mark.parametrize("read_only", [True, False], ids=["read only", "effects"])
async def test_a_question_across_a_clean_restart(make_agent, claude, store, nested, read_only):
    agent = make_agent(name="inner", limits={"drain_s": 0.01})
    booked = add_booking(agent, read_only=read_only)
    if nested:
        agent = make_agent(tools=[agent], limits={"drain_s": 0.01})
        claude.script(ToolUse("inner", {"task": "Book"}))
    claude.script(ToolUse("secret_booking"))
    claude.respond = lambda request: "Fine."
    async with serving(agent.app(auth=by_header, store=store)) as server:
        tab = await server.tab()
        await tab.send("Book")
        ask = (await tab.until("activity", state="waiting")).ask
    async with serving(agent.app(auth=by_header, store=store)) as server:
        tab = await server.tab(transcript=tab.transcript)
        if read_only:
            await tab.command("answer", id=ask.id, value=MONDAY)
        if tab.outline[-1] != "<complete>":
            await tab.done()
    assert booked == [Delivery(**MONDAY)] * read_only
    assert tab.outline[2:] == [
        f"[{'done' if read_only else 'stopped'}] When?",
        "Fine.",
        "<complete>",
    ]


def test_a_timeout_that_the_journal_could_not_store_is_refused():
    with pytest.raises(ConfigError, match="finite"):
        cart(timeout=float("inf"))
