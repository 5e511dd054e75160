"""What holds for every frontend, checked with its own client."""

import asyncio
import base64

import frontends
import pytest
from support import eventually

from backstream import BrowserTool, Context
from backstream.testing import Gate, HTTPError, Reply, StreamError, Thinking, ToolUse

drivers, front = frontends.drivers, frontends.front


@pytest.fixture(params=["ai7", "ai6", "socket", "ag-ui"])
def kind(request):
    return request.param


def only(*kinds):
    return pytest.mark.parametrize("kind", kinds)


@pytest.fixture
def refunds(agent):
    made = []

    @agent.tool(status="Refunding {order}", approve="Refund {order}?")
    def secret_refund(order: str) -> str:
        """Refund an order."""
        made.append(order)
        return "secret receipt"

    @agent.tool(status="Writing a note")
    def secret_note(ctx: Context) -> str:
        """Write a note."""
        made.append("note")
        ctx.show("note", None)
        return "secret note"

    return made


def refund(order="A"):
    return ToolUse("secret_refund", {"order": order})


NOTE = ToolUse("secret_note", {})


async def reloaded(server, kind=None):
    client = await (server.client(kind) if kind else server.client())
    await client.do("load")
    return client


async def test_a_turn_is_live_private_and_the_same_when_stored(make_agent, claude, front):
    agent, go, gate = make_agent(show_thinking="summaries"), asyncio.Event(), Gate()

    @agent.tool(status="Checking {city}", read_only=True)
    async def secret_weather(city: str, key: str, ctx: Context) -> str:
        """Get the weather."""
        ctx.progress("Asking the station")
        await go.wait()
        ctx.show("forecast", {"celsius": 14})
        return "secret result"

    @agent.tool(status="Trying", read_only=True)
    def secret_fault() -> str:
        """Fail."""
        raise ValueError("secret fault")

    page = {"type": "web_search_result_location", "url": "https://met.example/", "title": "Met"}
    cited = {"type": "text", "text": "14 °C", "citations": [page]}
    call = ToolUse("secret_weather", {"city": "Oslo", "key": "secret key"})
    claude.script(
        Reply(Thinking("Hm."), "Let me", gate, " look.", call, ToolUse("secret_fault", {})),
        Reply("It is ", cited, ".\n\ndata: dry\r\n"),
    )
    server = await front(agent)
    client = await server.client()
    client.begin("send", "Weather?")
    await client.shows("Let me")
    gate.open()
    await client.until(lambda: "Asking the station" in str(client.messages))
    go.set()
    await client.rests()

    assert client.error is None
    assert client.outline == [
        "> Weather?",
        "[done] Thinking",
        "thinking Hm.",
        "Let me look.",
        "[done] Checking Oslo",
        "[failed] Trying",
        "card forecast",
        "It is 14 °C.\n\ndata: dry\r\n",
        "source Met",
    ]
    later = await reloaded(server)
    assert later.outline == client.outline
    assert "secret" not in client.wire + later.wire + str(client.messages)
    assert client.calls == []


@only("ai7", "socket", "ag-ui")
async def test_a_retry_leaves_no_retracted_text(make_agent, claude, front):
    agent, first, second = make_agent(show_thinking="summaries"), Gate(), Gate()
    agent.tool(lambda: "ok", name="look", description="Look.", status="Looking")
    agent.tool(lambda: "ok", name="peek", description="Peek.", status=False)
    claude.script(
        Reply("One.", ToolUse("look", {})),
        Reply(Thinking("Wrong idea"), "Wrong", ToolUse("look", {}), first, StreamError()),
        Reply("Two.", ToolUse("peek", {})),
        Reply("Also wrong", second, StreamError()),
        "Three.",
    )
    client = await (await front(agent)).client()
    client.begin("send", "Go")
    await client.shows("Wrong")
    first.open()
    await client.shows("Two.\n\nAlso wrong")
    second.open()
    await client.ends_with("Two.\n\nThree.")
    assert client.outline == ["> Go", "One.", "[done] Looking", "Two.\n\nThree."]
    assert "rong" not in str(client.messages)


async def test_approvals_run_the_stored_call_once(agent, claude, front, refunds):
    claude.script(
        Reply("Asking.", refund("A"), NOTE), Reply(refund("B"), refund("C")), "All settled."
    )
    server = await front(agent)
    client = await server.client()
    await client.do("send", "Refund")
    assert client.outline[2:] == ["[waiting] Refund A?", "[running] Writing a note"]
    assert refunds == []
    client.begin("decide", {client.approvals[0]: True})
    await client.rests(lambda: len(client.approvals) == 2)
    await client.close()

    client = await reloaded(server)
    await client.do("resume")
    client.begin("decide", dict(zip(client.approvals, [False, True], strict=True)))
    await client.ends_with("All settled.")
    assert client.outline == [
        "> Refund",
        "Asking.",
        "[done] Refunding A",
        "[done] Writing a note",
        "card note",
        "[denied] Refund B?",
        "[done] Refunding C",
        "All settled.",
    ]
    assert sorted(refunds) == ["A", "C", "note"]


@only("ai7", "ag-ui")
async def test_typing_past_an_approval_runs_nothing(agent, claude, front, refunds):
    claude.script(refund(), "Fine.")
    client = await (await front(agent)).client()
    await client.do("send", "Refund")
    await client.do("send", "Never mind")
    assert (client.outline[-2:], client.error, refunds) == (["> Never mind", "Fine."], None, [])


async def test_a_refresh_goes_on_and_stop_stops(agent, claude, front):
    first = Gate()
    claude.script(Reply("One,", first, " two,", Gate(), " three."), "Next.")
    server = await front(agent)
    client = await server.client()
    client.begin("send", "Count")
    await client.shows("One,")
    await client.close()

    client = await reloaded(server)
    client.begin("resume")
    first.open()
    await client.shows("One, two,")
    await client.do("stop")
    await claude.idle()
    await client.do("send", "Again")
    assert (client.outline, client.error) == (["> Count", "One, two,", "> Again", "Next."], None)
    assert claude.requests[1].messages[1]["content"][0]["text"] == "One, two,"


@only("ai7", "ai6", "ag-ui")
async def test_an_answer_that_ended_while_the_network_was_down_is_completed(agent, claude, front):
    gate = Gate()
    claude.script(Reply("One,", gate, " two."))
    server = await front(agent)
    client, tab = await server.client(), await server.tab()
    client.begin("send", "Count")
    await client.shows("One,")
    await client.do("cut")
    assert client.error
    gate.open()
    await tab.done()
    await client.do("resume")
    assert (client.outline, client.error) == (["> Count", "One, two."], None)
    assert len(claude.requests) == 1


@only("ai7", "ai6", "ag-ui")
async def test_after_an_error_regenerate_goes_on_and_repeats_nothing(agent, claude, front, refunds):
    claude.script(NOTE, HTTPError(403, "secret reason"), "Noted.")
    client = await (await front(agent)).client()
    await client.do("send", "Note it")
    assert client.error
    assert "secret" not in client.wire
    await client.do("regenerate")
    assert client.outline == ["> Note it", "[done] Writing a note", "card note", "Noted."]
    assert (client.error, refunds) == (None, ["note"])


@only("ai7", "ag-ui")
async def test_edit_and_regenerate(agent, claude, front, refunds):
    claude.script("A1", "B1", "B2", NOTE, refund(), NOTE, "C2")
    server = await front(agent)
    client = await server.client()
    await client.do("send", "A")
    await client.do("send", "B")
    await client.do("regenerate")
    assert client.outline == ["> A", "A1", "> B", "B2"]
    await client.do("edit", client.messages[0]["id"], "C")
    assert client.outline[-1] == "[waiting] Refund A?"

    await client.do("regenerate")  # It stops the waiting turn, and asks before a second note.
    assert "Do it again?" in client.outline[-1]
    client.begin("decide", {client.approvals[0]: False})
    await client.ends_with("C2")
    assert (client.outline[0], len(client.outline), refunds) == ("> C", 3, ["note"])
    assert (await reloaded(server)).outline == client.outline


@only("ai7", "ag-ui")
async def test_attachments_and_context(agent, claude, front):
    zones = []
    agent.before_turn(lambda ctx: zones.append(ctx.message.context))
    claude.script("Read.", "Read again.")
    server = await front(agent)
    client = await server.client()
    file = {"name": "a.csv", "data": base64.b64encode("café,1".encode("utf-16")).decode()}
    await client.do("send", "Look", [file], {"zone": "UTC"})
    await client.do("load")
    await client.do("regenerate")
    assert client.outline == ["file a.csv", "> Look", "Read again."]
    assert [it.blocks("document")[0]["source"]["data"] for it in claude.requests] == ["café,1"] * 2
    assert zones == [{"zone": "UTC"}] * 2
    path = next(word for word in client.wire.split('"') if "/files/" in word)
    assert (await server.http("GET", path)).data.decode() == "café,1"

    await client.do("send", "And this", [{"name": "b.xlsx", "data": "UEsDBA=="}])
    assert "b.xlsx is a spreadsheet" in client.error


@only("ai7", "ai6", "ag-ui")
async def test_browser_tools_and_questions(make_agent, claude, front):
    agent = make_agent(tools=[BrowserTool(name="paste", description="Paste.", result=str)])

    @agent.tool(status="Booking")
    async def book(ctx: Context) -> str:
        """Book."""
        return f"{await ctx.ask('How many?', int)} seats"

    claude.script(ToolUse("paste", {"at": 1}), ToolUse("book", {}), "Booked.")
    server = await front(agent)
    client, other = await server.client(), await server.client()
    await client.do("send", "Go")
    [call] = client.calls
    assert (call["name"], call["input"]) == ("paste", {"at": 1})
    other.begin("resume")
    await other.shows("[running] Working")

    client.begin("answer", call["id"], "42")
    await client.rests(lambda: len(client.calls) == 2)
    ask = client.calls[1]
    assert ask["input"] == {"question": "How many?", "schema": {"type": "integer"}}
    await other.rests()
    assert other.calls == [ask]  # The tool has effects, so only one tab was given it.
    client.begin("answer", ask["id"], "two")
    await client.rests(lambda: client.error)
    assert "does not fit" in client.error
    client.begin("answer", ask["id"], 2)
    await client.ends_with("Booked.")
    assert client.outline[1:-1] == ["[done] Working", "[done] Booking", "[done] How many?"]
    assert [it.tool_results[0].text for it in claude.requests[1:]] == ["42", "2 seats"]


@only("ai7", "ag-ui")
async def test_a_conversation_moves_between_protocols(agent, claude, front, refunds):
    gate = Gate()
    claude.script("Hello.", Reply("Wait.", gate, NOTE), "Both done.", "Shipped.", "Bye.")
    server = await front(agent)
    tab = await server.tab()
    await tab.ask("Hi")
    client = await reloaded(server)
    client.begin("send", "Note it")
    await client.shows("Wait.")
    await tab.send("Quickly", steer=True)
    await tab.until("queued")
    gate.open()
    await client.ends_with("Both done.")
    await tab.done()
    assert client.outline == [line for line in tab.outline if line != "<complete>"]

    await server.app.conversations.send("local", "c", "secret event", label="Order update")
    await eventually(lambda: len(claude.requests) == 4)
    await client.do("send", "Thanks")
    await client.do("load")
    assert client.outline[-4:] == ["> Order update", "Shipped.", "> Thanks", "Bye."]
    assert "secret" not in client.wire


@only("ai7", "socket", "ag-ui")
async def test_a_new_message_replays_nothing_unless_text_is_retracted(
    agent, claude, front, monkeypatch
):
    claude.script("A1", "B1", Reply("Wrong", gate := Gate(), StreamError()), "C1")
    server = await front(agent)
    await server.tab()  # It keeps even a short conversation loaded.
    client = await server.client()
    await client.do("send", "A")
    store, reads = (await server.app.backend.service()).node.store, []
    shown = store.shown
    monkeypatch.setattr(store, "shown", lambda *page: reads.append(page) or shown(*page))
    await client.do("send", "B")
    client.begin("send", "C")
    await client.shows("Wrong")
    assert reads == []
    gate.open()
    await client.ends_with("C1")
    assert client.outline == ["> A", "A1", "> B", "B1", "> C", "C1"]
