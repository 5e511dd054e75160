"""Edit, regenerate, withdraw, steer, and turns that the server starts."""

import asyncio
import uuid

import pytest
from support import outline, turn

from backstream.testing import Gate, Reply, ToolUse


@pytest.fixture
def refunds(agent):
    made = []

    @agent.tool(status="Refunding")
    def refund() -> None:
        """Refund the order."""
        made.append("refund")

    return made


def texts(request):
    return [block["text"] for block in request.blocks("text")]


async def refreshed(server, tab):
    """What the tab shows, once a new one is seen to show the same."""
    later = await server.tab()
    assert (later.transcript.items, later.transcript.queue) == (
        tab.transcript.items,
        tab.transcript.queue,
    )
    return tab.outline


async def test_an_edit_replaces_its_message_and_all_after_it(server, claude):
    claude.script("A", "B", "C", "New B")
    tab = await server.tab()
    for id in "abc":
        await tab.ask(id, id=id)
    away = await server.tab()
    await away.close()
    for _ in range(2):  # The client resends it.
        await tab.command("edit", id="d", turn="b", text="new b")
    await tab.done()

    assert await refreshed(server, tab) == [
        "> a",
        "A",
        "<complete>",
        "> new b",
        "New B",
        "<complete>",
    ]
    assert (await server.tab(transcript=away.transcript)).outline == tab.outline
    assert texts(claude.requests[-1]) == ["a", "A", "new b"]
    await tab.command("edit", id="e", turn="c", text="gone")
    await tab.until("error", code="not_found", id="e")


async def test_an_edit_waits_for_the_answer_and_cannot_be_blank(server, claude):
    claude.script(Reply("A", gate := Gate()))
    tab = await server.tab()
    await tab.send("a", id="a")
    await tab.command("edit", id="b", turn="a", text="b")
    await tab.until("error", code="conflict", id="b")
    gate.open()
    await tab.done()
    await tab.command("edit", id="b", turn="a", text=" ")
    await tab.until("error", code="bad_request", id="b")
    assert await refreshed(server, tab) == ["> a", "A", "<complete>"]


async def test_regenerating_asks_before_it_repeats_an_effect(server, claude, refunds):
    claude.script(ToolUse("refund"), "Refunded.")
    tab = await server.tab()
    await tab.ask("Refund", id="m0")
    for number, approved in enumerate([False, True]):
        claude.script(ToolUse("refund"), "Again.")
        await tab.command("regenerate", id=f"m{number + 1}", turn=f"m{number}")
        row = await tab.until("activity", state="waiting")
        assert "already done" in row.label
        assert "refund {}: done" in texts(claude.requests[-1])[0]
        assert refunds == ["refund"]
        await tab.command("decide", id=row.id, approved=approved)
        await tab.done()
    assert refunds == ["refund"] * 2
    assert await refreshed(server, tab) == ["> Refund", "[done] Refunding", "Again.", "<complete>"]
    assert "already taken" not in "".join(tab.frames)


async def test_stream_can_replace_a_message_and_repeats_no_effect(agent, claude, refunds):
    claude.script(ToolUse("refund"), "Refunded.", ToolUse("refund"), "It was refunded.")
    first = await turn(agent, "Refund", conversation="c")
    second = await turn(agent, "Refund it", conversation="c", replaces=first.items[0].id)
    assert (second.answer, refunds) == ("It was refunded.", ["refund"])
    assert texts(claude.requests[-1])[1:] == ["Refund it"]


async def test_a_withdrawn_message_never_reaches_claude(server, claude):
    claude.script(Reply("A", gate := Gate()), "C")
    tab = await server.tab()
    for id in "abc":
        await tab.send(id, id=id)
    await tab.command("withdraw", id="b")
    await tab.until("withdrawn", id="b")
    assert list((await server.tab()).transcript.queue) == ["c"]
    await tab.command("withdraw", id="a")
    await tab.until("error", code="not_found", id="a")
    await tab.send("b", id="b")  # A late resend must not bring it back.
    await tab.until("error", code="conflict", id="b")
    gate.open()
    await tab.done()
    await tab.done()
    assert await refreshed(server, tab) == ["> a", "A", "<complete>", "> c", "C", "<complete>"]
    assert texts(claude.requests[-1]) == ["a", "A", "c"]


async def test_a_steering_message_joins_at_the_next_step(server, claude, refunds):
    claude.script(Reply("Wait.", gate := Gate(), ToolUse("refund")), "Both.", "Later.")
    tab = await server.tab()
    await tab.send("Refund")
    await gate.reached()
    await tab.send("No hurry")
    await tab.send("In euros", steer=True)
    await tab.until("queued", text="In euros")
    gate.open()
    assert (await tab.until("user", text="In euros")).steered
    await tab.done()
    await tab.done()

    assert await refreshed(server, tab) == [
        *("> Refund", "Wait.", "[done] Refunding", "> In euros", "Both.", "<complete>"),
        *("> No hurry", "Later.", "<complete>"),
    ]
    last = claude.requests[1].messages[-1]["content"]
    assert [block.get("text", block["type"]) for block in last] == ["tool_result", "In euros"]


async def test_with_no_next_step_a_steering_message_gets_its_own_turn(server, claude):
    claude.script(Reply("A", gate := Gate()), "B")
    tab = await server.tab()
    await tab.send("a")
    await gate.reached()
    await tab.send("b", steer=True)
    await tab.until("queued")
    gate.open()
    assert not (await tab.until("user", text="b")).steered
    await tab.done()
    assert tab.outline == ["> a", "A", "<complete>", "> b", "B", "<complete>"]


async def test_steering_does_not_get_past_before_turn(server, agent, claude, refunds):
    agent.before_turn(lambda ctx: "Not that." if ctx.message.text == "Rude" else None)
    claude.script(Reply(gate := Gate(), ToolUse("refund")), "Refunded.")
    tab = await server.tab()
    await tab.send("Refund")
    await gate.reached()
    await tab.send("Rude", steer=True)
    await tab.until("queued")
    gate.open()
    assert [(await tab.done()).reason for _ in range(2)] == ["complete", "refused"]
    assert b"Rude" not in claude.requests[-1].raw


async def test_stream_can_steer(agent, claude, refunds):
    claude.script(Reply(gate := Gate(), ToolUse("refund")), "Both.")
    first = asyncio.create_task(turn(agent, "Refund", conversation="c"))
    await gate.reached()
    events = []
    async for event in agent.stream("In euros", conversation="c", steer=True):
        gate.open()
        events += [event] if event.type != "checkpoint" else []
    assert outline(events) == ["queued", "> In euros", "Both.", "<complete>"]
    assert outline((await first).items)[-3:] == outline(events)[1:]


@pytest.mark.parametrize("id", ["job-7", 7, uuid.UUID(int=7)], ids=type)
async def test_the_server_starts_a_turn_once_and_shows_only_its_label(app, server, claude, id):
    claude.script("It is ready.", "Bye.")
    for _ in range(2):  # A webhook that is delivered twice, with nobody connected.
        await app.conversations.send("ada", "c", "secret job 7", label="Export done", id=id)
    tab = await server.tab()
    if "<complete>" not in tab.outline:
        await tab.done()
    await tab.close()
    tab = await server.tab()
    await tab.ask("Thanks")

    assert tab.outline[:4] == ["> Export done", "It is ready.", "<complete>", "> Thanks"]
    assert tab.transcript.items[0].origin == "server"
    assert texts(claude.requests[-1]) == ["secret job 7", "It is ready.", "Thanks"]
    listed = (await server.http("GET", "/conversations")).data
    assert "secret" not in str([tab.frames, listed, await app.conversations.export("ada", "c")])


async def test_a_server_turn_waits_for_an_approval_and_is_seen_live(app, server, agent, claude):
    agent.tool(lambda: "Paid", name="pay", approve="Pay?")
    claude.script(ToolUse("pay"), "Paid.", "Shipped.", "Sent.")
    tab = await server.tab()
    await tab.send("Pay")
    row = await tab.until("activity", state="waiting")
    await app.conversations.send("ada", "c", "secret parcel", label="Parcel", id="hook")
    await tab.until("queued", text="Parcel", origin="server")
    await tab.command("withdraw", id="hook")
    await tab.until("error", id="hook")
    await tab.command("decide", id=row.id, approved=True)
    assert [(await tab.done()).reason for _ in range(2)] == ["complete"] * 2
    await tab.command("regenerate", id="again", turn="hook")
    await tab.done()

    assert (await refreshed(server, tab))[-3:] == ["> Parcel", "Sent.", "<complete>"]
    assert claude.requests[-1].last_user_text == "secret parcel"
    assert "secret" not in "".join(tab.frames)
