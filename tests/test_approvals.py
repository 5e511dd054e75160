"""Approvals wait, count once, run what was asked about, and hold back their siblings."""

from decimal import Decimal

import pytest
from simulation import Life
from support import by_header, outline, serving, turn

from backstream.testing import Reply, ToolUse

REFUND = ToolUse("refund", {"amount": "9.99"})


def equip(agent):
    ran = []

    @agent.tool(status="Refunding", approve="Refund {amount}?")
    def refund(amount: Decimal) -> None:
        ran.append(amount)

    agent.tool(lambda: ran.append("email"), name="email", status="Emailing")
    agent.tool(lambda: ran.append("read"), name="read", status="Reading", read_only=True)
    return ran


@pytest.fixture
def ran(agent):
    return equip(agent)


@pytest.fixture
async def server(agent, store):
    async with serving(agent.app(auth=by_header, store=store)) as server:
        yield server


async def asked(tab):
    await tab.send("Refund")
    return await tab.until("activity", state="waiting")


async def test_it_waits_across_a_restart_and_counts_once(agent, claude, store, ran):
    claude.script(REFUND, "Done.")
    async with serving(agent.app(auth=by_header, store=store)) as server:
        question = await asked(await server.tab())
    async with serving(agent.app(auth=by_header, store=store)) as server:
        one, two = await server.tab(), await server.tab()
        assert (one.outline, ran) == (["> Refund", "[waiting] Refund 9.99?"], [])
        for tab in (one, two, one):
            await tab.command("decide", id=question.id, approved=True, input={"amount": "1000"})
        await one.command("decide", id=question.id, approved=False)
        await one.done()
        await two.done()
    assert one.outline == two.outline == ["> Refund", "[done] Refunding", "Done.", "<complete>"]
    assert one.transcript.items[1].approved == "Refund 9.99?"
    assert ran == [Decimal("9.99")]


@pytest.mark.parametrize("approved", [True, False])
async def test_siblings_with_effects_wait_and_share_the_answer(claude, server, ran, approved):
    claude.script(Reply(ToolUse("email"), REFUND, ToolUse("read")), "Done.")
    tab = await server.tab()
    question = await asked(tab)
    await tab.until("activity", label="Reading", state="done")
    assert ran == ["read"]
    await tab.command("decide", id=question.id, approved=approved)
    await tab.command("decide", id=question.id, approved=not approved)
    await tab.done()
    email, refund, _ = claude.requests[1].tool_results
    assert len(ran) == (3 if approved else 1)
    assert ["said no" in result.text for result in (email, refund)] == [not approved] * 2


async def test_each_question_has_its_own_answer(claude, server, ran):
    claude.script(Reply(REFUND, ToolUse("refund", {"amount": "5"}), ToolUse("email")), "Done.")
    tab = await server.tab()
    first, second = await asked(tab), await tab.until("activity", state="waiting")
    await tab.command("decide", id=second.id, approved=True)
    await tab.until("activity", id=second.id, state="running")
    await tab.command("decide", id=first.id, approved=False)
    await tab.done()
    assert ran == [5]
    assert tab.outline[1:4] == ["[denied] Refund 9.99?", "[done] Refunding", "[denied] Emailing"]


@pytest.mark.parametrize("stop_first", [True, False])
async def test_typing_yes_approves_nothing(claude, server, ran, stop_first):
    claude.script(Reply(REFUND, ToolUse("email")), "Fine.")
    tab = await server.tab()
    question = await asked(tab)
    if stop_first:
        await tab.command("stop")
    await tab.send("yes")
    await tab.command("decide", id=question.id, approved=True)
    await tab.until("done", reason="complete")
    assert tab.outline[1:] == [
        *("[stopped] Refund 9.99?", "[stopped] Emailing", "<stopped>"),
        *("> yes", "Fine.", "<complete>"),
    ]
    assert ran == []
    assert "not done" in claude.requests[1].tool_results[0].text


async def test_only_a_true_decision_by_its_owner_counts(claude, server, ran):
    claude.script(REFUND)
    tab, stranger = await server.tab(), await server.tab(user="eve")
    question = await asked(tab)
    await stranger.command("decide", id=question.id, approved=True)
    await stranger.until("error", code="not_found")
    for command, fields in [("decide", {"approved": "no"}), ("answer", {"value": True})]:
        await tab.command(command, id=question.id, **fields)
        await tab.until("error", code="bad_request")
    assert ((await server.tab()).outline[-1], ran) == ("[waiting] Refund 9.99?", [])


async def test_it_expires(make_agent, claude, store):
    ran = equip(agent := make_agent(limits={"approval_expiry_s": 0.05}))
    claude.script(Reply(REFUND, ToolUse("email")), "Too late.")
    async with serving(agent.app(auth=by_header, store=store)) as server:
        await asked(tab := await server.tab())
        await tab.done()
    assert (tab.outline[1:3], ran) == (["[denied] Refund 9.99?", "[denied] Emailing"], [])
    assert "in time" in claude.requests[1].tool_results[0].text


@pytest.mark.parametrize("change", ["type", "enabled"])
async def test_the_call_is_checked_again_before_it_runs(make_agent, claude, tmp_path, change):
    old, new = make_agent(), make_agent()
    ran = equip(old)

    @new.tool(enabled=lambda ctx: change != "enabled")
    def refund(amount: int if change == "type" else Decimal) -> None:
        ran.append(amount)

    claude.script(REFUND, "Sorry.")
    life = await Life(old, tmp_path / "chat.db").start()
    question = await asked(life.tab())
    await life.crash()
    life = await Life(new, life.path).start()
    await (tab := life.tab()).command("decide", id=question.id, approved=True)
    await tab.done()
    await life.crash()
    assert (tab.outline[1], ran) == ("[failed] Refunding", [])


@pytest.mark.parametrize(("approve", "state"), [(lambda: None, "done"), (lambda: 1 / 0, "failed")])
async def test_a_function_may_waive_the_question_but_not_by_failing(agent, claude, approve, state):
    ran = []
    agent.tool(lambda: ran.append(1), name="refund", approve=approve)
    claude.script(ToolUse("refund"), "So.")
    assert outline((await turn(agent)).items)[1] == f"[{state}] Working"
    assert len(ran) == (state == "done")
