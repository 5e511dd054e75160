"""An agent as a tool, and structured output."""

import asyncio
import datetime
from decimal import Decimal
from typing import Literal

import pytest
from pydantic import BaseModel, Field
from support import by_header, outline, serving, turn

from backstream import BrowserTool, Context, OutcomeUnknown, TurnFailed
from backstream.testing import Gate, Reply, Stall, ToolUse

DELEGATE = ToolUse("billing", {"task": "secret task"})


@pytest.fixture
def billing(make_agent):
    return make_agent(name="billing", system="secret prompt")


@pytest.fixture
def desk(make_agent, billing):
    return make_agent(tools=[billing.as_tool(status="Asking billing")])


@pytest.fixture
async def server(desk, store):
    app = desk.app(auth=by_header, store=store, deps=lambda user, conversation: "tenant")
    async with serving(app) as server:
        yield server


def add_refund(agent, **options):
    refunds = []

    @agent.tool(status="Refunding", **options)
    def secret_refund(ctx: Context) -> str:
        """Refund the order."""
        refunds.append((ctx.user, ctx.conversation, ctx.deps))
        ctx.show("receipt", {"total": 5})
        return "secret receipt"

    return refunds


def result(claude):
    return claude.requests[-1].blocks("tool_result")[0]["content"]


async def test_steps_are_progress_and_the_rest_stays_private(server, desk, billing, claude):
    refunds, usage, calls = add_refund(billing), [], []
    desk.on_usage(lambda ctx, used: usage.append(ctx.user))
    desk.on_call(lambda ctx, call: calls.append((call.name, call.state)))
    claude.script(
        DELEGATE, Reply("secret aside", ToolUse("secret_refund")), "secret report", "Done."
    )
    tab = await server.tab()
    await tab.send("Refund")
    await tab.until("activity", label="Asking billing", progress="Refunding")
    await tab.done()
    later = await server.tab()

    assert tab.outline == [
        "> Refund",
        "[done] Asking billing",
        "card receipt",
        "Done.",
        "<complete>",
    ]
    assert later.transcript.items == tab.transcript.items
    assert "secret" not in "".join(tab.frames + later.frames)
    inner = claude.requests[1]
    assert (inner.system, inner.last_user_text) == ("secret prompt", "secret task")
    assert (refunds, result(claude)) == ([("ada", "c", "tenant")], "secret report")
    assert usage == ["ada"] * 4
    assert [name for name, state in calls if state == "done"] == ["secret_refund", "billing"]
    listed = (await server.http("GET", "/conversations")).data["conversations"]
    assert [each["id"] for each in listed] == ["c"]


@pytest.mark.parametrize("approved", [True, False])
async def test_an_approval_reaches_the_person(server, billing, claude, approved):
    refunds = add_refund(billing, approve="Refund?")
    claude.script(DELEGATE, ToolUse("secret_refund"), "Report", "Done.")
    first = await server.tab()
    await first.send("Refund")
    row = await first.until("activity", state="waiting", label="Refund?")
    await first.close()
    tab = await server.tab()
    for _ in range(2):
        await tab.command("decide", id=row.id, approved=approved)
    assert (await tab.done()).reason == "complete"
    assert len(refunds) == approved
    assert tab.outline[2] == ("[done] Refund?" if approved else "[denied] Refund?")


async def test_questions_come_up_through_two_levels_of_stream(make_agent, desk, billing, claude):
    @billing.tool
    async def iban(ctx: Context) -> str:
        """Get the account."""
        return await ctx.ask("Which account?")

    zone = BrowserTool(name="zone", description="The time zone.")
    top = make_agent(tools=[make_agent(name="desk", tools=[billing, zone])])
    claude.script(
        ToolUse("desk", {"task": "Go"}), Reply(DELEGATE, ToolUse("zone"), ToolUse("zone"))
    )
    claude.script(ToolUse("iban"), "Report", "Report", "Done.")
    transcript = await turn(top, answer=lambda row: row.ask.tool or "DE02")
    assert claude.requests[3].tool_results[0].text == "DE02"
    assert [it.text for it in claude.requests[4].tool_results] == ["Report", "zone", "zone"]
    assert outline(transcript.items)[1:3] == ["[done] Working", "[done] Which account?"]


@pytest.mark.parametrize("effects", [True, False])
async def test_stop_closes_its_stream(server, billing, claude, effects):
    add_refund(billing, read_only=not effects)
    gate = Gate()
    claude.script(DELEGATE, ToolUse("secret_refund"), Reply("Rep", gate, Stall()), "Fine.")
    tab = await server.tab()
    await tab.send("Refund")
    await gate.reached()
    await tab.command("stop")
    assert (await tab.done()).reason == "stopped"
    await claude.idle()
    await tab.ask("Next")
    assert tab.outline[1] == "[stopped] Asking billing"
    assert ("secret_refund {}: done" in result(claude)) == effects


async def test_stop_while_it_waits_for_an_approval(server, billing, claude):
    refunds = add_refund(billing, approve="Refund?")
    claude.script(DELEGATE, ToolUse("secret_refund"))
    tab = await server.tab()
    await tab.send("Refund")
    row = await tab.until("activity", state="waiting")
    await tab.command("stop")
    await tab.command("decide", id=row.id, approved=True)
    await tab.done()
    assert tab.outline[1:] == ["[stopped] Asking billing", "[stopped] Refund?", "<stopped>"]
    assert refunds == []


async def test_stop_waits_for_its_tool_with_effects(server, billing, claude):
    began, may_end = asyncio.Event(), asyncio.Event()

    @billing.tool
    async def pay(ctx: Context) -> None:
        """Pay."""
        began.set()
        await may_end.wait()

    claude.script(DELEGATE, ToolUse("pay"), "Fine.")
    tab = await server.tab()
    await tab.send("Pay")
    await began.wait()
    await tab.command("stop")
    await tab.until("activity", progress="Working: Stopping after this step")
    may_end.set()
    await tab.done()
    await tab.ask("Next")
    assert "pay {}: done" in result(claude)


async def test_an_unknown_outcome_inside_is_unknown_outside(desk, billing, claude):
    @billing.tool
    def pay() -> None:
        """Pay."""
        raise OutcomeUnknown("The bank hung up.")

    claude.script(DELEGATE, ToolUse("pay"), "Not sure.", "Please check.")
    assert outline((await turn(desk)).items)[1] == "[unknown] Asking billing"
    assert claude.requests[-1].body["tool_choice"] == {"type": "none"}


async def test_an_approval_that_expires_inside_is_closed_outside(make_agent, claude, store):
    billing = make_agent(name="billing", limits={"approval_expiry_s": 1.5})
    refunds, gate = add_refund(billing, approve="Refund?"), Gate()
    claude.script(DELEGATE, ToolUse("secret_refund"), Reply(gate, "Report"), "Done.")
    async with serving(make_agent(tools=[billing]).app(auth=by_header, store=store)) as server:
        tab = await server.tab()
        await tab.send("Refund")
        await tab.until("activity", label="Refund?", state="denied")
        gate.open()
        await tab.done()
    assert refunds == []


async def test_the_web_pages_that_it_cites_go_with_its_answer(desk, claude):
    page = {"type": "web_search_result_location", "url": "https://example.com/vat", "title": "VAT"}
    cited = {"type": "text", "text": "It is 19%.", "citations": [page]}
    claude.script(DELEGATE, Reply(cited, cited), "Done.")
    await turn(desk)
    assert result(claude) == "It is 19%.It is 19%.\n\nSources:\n- VAT https://example.com/vat"


class Invoice(BaseModel):
    total: Decimal = Field(gt=0)
    due: datetime.date


GIVEN = {"total": 19.99, "due": "2027-02-01"}
INVOICE = Invoice(total=Decimal("19.99"), due=datetime.date(2027, 2, 1))


async def test_output_is_asked_for_validated_and_typed(make_agent, claude):
    agent = make_agent(output=Invoice)
    wrong = ToolUse("final_result", GIVEN | {"total": -1})
    claude.script("It is 19.99.", wrong, ToolUse("final_result", GIVEN))
    assert await agent.run("Read it", conversation="c") == INVOICE
    assert "final_result" in claude.requests[1].last_user_text
    assert "total" in claude.requests[2].tool_results[0].text

    claude.script(*["No."] * 3)  # The last turn's result is not this one's.
    with pytest.raises(TurnFailed, match="did not give a result"):
        await agent.run("And this?", conversation="c")


@pytest.mark.parametrize(
    ("type", "given", "wanted"),
    [
        (list[Invoice], {"value": [GIVEN]}, [INVOICE]),
        (Invoice | None, {"value": None}, None),
        (Literal["spam", "ham"], {"value": "ham"}, "ham"),
        (dict[str, int], {}, {}),
        (bool, {"value": False}, False),
    ],
)
async def test_output_of_other_types(make_agent, claude, type, given, wanted):
    claude.script(ToolUse("final_result", given))
    assert await make_agent(output=type).run("Go") == wanted


@pytest.mark.parametrize("show", [False, True])
async def test_output_goes_to_the_hook_and_is_public_on_request(make_agent, claude, store, show):
    agent, ends = make_agent(output=Invoice, show_output=show), asyncio.Queue()

    @agent.on_turn_end
    async def keep(ctx, end):
        ends.put_nowait(end.output)

    claude.script(ToolUse("final_result", GIVEN))
    async with serving(agent.app(auth=by_header, store=store)) as server:
        tab = await server.tab()
        await tab.ask("Read it")
        assert await ends.get() == INVOICE
        assert (await server.tab()).transcript.items == tab.transcript.items
    shown = [{"total": "19.99", "due": "2027-02-01"}] if show else []
    assert [item.data for item in tab.transcript.items[1:-1]] == shown
    assert ("2027-02-01" in "".join(tab.frames)) == show


async def test_a_sub_agents_output_is_its_result(make_agent, claude):
    agent = make_agent(tools=[make_agent(name="billing", output=Invoice)])
    claude.script(DELEGATE, ToolUse("final_result", GIVEN), "Done.")
    await turn(agent)
    assert Invoice.model_validate_json(result(claude)) == INVOICE
