"""Connections come and go, and a turn belongs to none of them."""

import asyncio

import pytest
from simulation import Life
from support import by_header, eventually, serving

from backstream import Context, Transcript
from backstream.testing import Gate, Reply, StreamError, Thinking, ToolUse


@pytest.fixture
async def server(agent, store):
    async with serving(agent.app(auth=by_header, store=store)) as server:
        yield server


def after(events):
    transcript = Transcript()
    for event in events:
        transcript.apply(event)
    return transcript


async def test_a_tab_that_drops_after_any_frame_ends_with_the_same(agent, claude, server):
    @agent.tool(status="Looking")
    async def look(ctx: Context) -> None:
        ctx.progress("Nearly")
        ctx.show("map", {})

    gate = Gate()
    claude.script(
        Reply(Thinking("Hm"), "Let me check.", ToolUse("look")),
        Reply("It is 14 and", StreamError()),
        Reply("It is 14", gate, " and dry."),
    )
    tab = await server.tab()
    await tab.send("Weather?")
    await tab.until("text", text="It is 14")

    async def resume_from_each_frame():
        cuts = range(len(tab.events) + 1)
        return [await server.tab(transcript=after(tab.events[:cut])) for cut in cuts]

    during = await resume_from_each_frame()
    assert {each.transcript.text for each in during} == {"Let me check.It is 14"}
    gate.open()
    for each in (tab, *during):
        await each.done()
    for each in (*during, *await resume_from_each_frame()):
        assert each.transcript.items == tab.transcript.items
    assert tab.outline[2:] == [
        *("Let me check.", "[done] Looking", "card map", "It is 14 and dry.", "<complete>")
    ]


async def test_tabs_that_open_together_each_get_the_replay_before_synced(agent, claude, tmp_path):
    claude.script("Hello.")
    life = await Life(agent, tmp_path / "chat.db").start()
    first = life.tab()
    await first.ask("Hi")
    await life.crash()
    life = await Life(agent, life.path).start()
    for tab in [life.tab() for _ in range(3)]:
        await tab.until("synced")
        assert tab.outline == first.outline
    await life.crash()


@pytest.mark.parametrize("cursor", ["junk", "0a.1", "{}.99", "{}.-1", "{}." + "9" * 50])
async def test_a_cursor_that_is_not_ours_starts_afresh(claude, server, cursor):
    claude.script("Hello.")
    tab = await server.tab()
    await tab.ask("Hi")
    stale = after(tab.events)
    stale.cursor = cursor.format(stale.cursor.partition(".")[0])
    other = await server.tab(transcript=stale)
    assert (other.events[0].resumed, other.outline) == (False, tab.outline)


async def test_a_turn_finishes_with_nobody_watching(agent, claude, server):
    ended, gate = [], Gate()
    agent.on_turn_end(lambda ctx, end: ended.append(end.reason))
    agent.tool(lambda: "Dry", name="look")
    claude.script(Reply("Let me", gate, " check.", ToolUse("look")), "Dry.")
    tab = await server.tab()
    await tab.send("Weather?")
    await tab.until("text")
    tab.socket.transport.abort()
    await server.http("GET", "/healthz")
    gate.open()
    assert await eventually(lambda: ended) == ["complete"]
    back = await server.tab(transcript=tab.transcript)
    assert back.outline == ["> Weather?", "Let me check.", "[done] Working", "Dry.", "<complete>"]


async def test_messages_queue_in_order_and_a_repeated_one_counts_once(claude, server):
    claude.script(Reply("One", gate := Gate()), "Two", "Three")
    tab, woken = await server.tab(), await server.tab()
    await tab.send("1", id="1")
    await tab.until("text")
    for id in "1223":
        await tab.send(id, id=id)
        await woken.send(id, id=id)
    await tab.until("queued", id="3")
    assert list((await server.tab()).transcript.queue) == ["2", "3"]
    gate.open()
    await tab.until("user", id="3")
    await tab.done()
    await tab.send("Other words", id="1")
    await tab.send(" \n", id="blank")
    await tab.until("error", id="blank", code="bad_request")
    assert [line for line in tab.outline if line != "<complete>"] == [
        *("> 1", "One", "> 2", "Two", "> 3", "Three")
    ]
    assert (tab.transcript.queue, len(claude.requests)) == ({}, 3)
    assert (await server.tab()).outline == tab.outline


async def test_heartbeats_and_progress_go_on_while_a_tool_is_quiet(make_agent, claude, store):
    agent, finish = make_agent(limits={"heartbeat_s": 0.01}), asyncio.Event()

    @agent.tool
    async def slow(ctx: Context) -> None:
        ctx.progress("Halfway")
        await finish.wait()

    claude.script(ToolUse("slow"), "Done.")
    async with serving(agent.app(auth=by_header, store=store)) as server:
        tab = await server.tab()
        await tab.send("Go")
        await tab.until("activity", progress="Halfway")
        await tab.until("ping")
        await tab.until("ping")
        assert (await server.tab()).transcript.items[-1].progress == "Halfway"
        finish.set()
        await tab.done()


async def test_frames_carry_only_new_text(claude, server):
    claude.script(Reply(text := "word " * 3000, chunk=5))
    tab = await server.tab()
    await tab.ask("Go")
    assert "".join(event.text for event in tab.events if event.type == "text") == text


async def test_a_stuck_reader_holds_up_nobody_and_is_not_buffered_for(make_agent, claude, tmp_path):
    agent = make_agent(limits={"max_viewer_backlog": 20})

    @agent.tool
    async def chatter(ctx: Context) -> None:
        for step in range(1000):
            ctx.progress(f"Step {step}")
            await asyncio.sleep(0)

    claude.script(Reply("Starting.", ToolUse("chatter")), "Done.")
    life = await Life(agent, tmp_path / "chat.db").start()
    stuck, tab = life.tab(), life.tab()
    await stuck.until("synced")
    stuck.socket.reading.clear()
    await tab.ask("Go")
    stuck.socket.reading.set()
    await stuck.done()
    await life.crash()
    assert stuck.transcript.items == tab.transcript.items
    assert len(stuck.events) < 30 < 1000 < len(tab.events)


async def test_a_reader_that_stays_stuck_is_dropped(make_agent, claude, tmp_path):
    claude.script("Hello.")
    life = await Life(make_agent(limits={"send_timeout_s": 0.01}), tmp_path / "chat.db").start()
    stuck = life.tab()
    await stuck.until("synced")
    stuck.socket.reading.clear()
    await stuck.send("Hi")
    await asyncio.wait_for(stuck.socket.task, 30)
    back = life.tab(transcript=stuck.transcript)
    await back.done()
    await life.crash()
    assert back.outline == ["> Hi", "Hello.", "<complete>"]
