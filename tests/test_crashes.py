"""Crashes, shutdowns and failing disks lose no acknowledged message and repeat no effect."""

import asyncio
import json
import resource
import shutil
import signal
import sys
from collections import Counter

import pytest
from simulation import Life, database, failing_writes
from support import by_header, eventually, serving, serving_process

from backstream import BrowserTool, ConfigError, Context
from backstream.testing import Gate, Reply, StreamError, Thinking, ToolUse

SHOP = """
import asyncio, pathlib
from backstream import Agent, Limits

agent = Agent("claude-sonnet-5-6", limits=Limits(sweep_s=0.05))

async def work(name):
    with open("runs", "a") as runs:
        print(name, file=runs)
    while not pathlib.Path("finish").exists():
        await asyncio.sleep(0.01)
    return "Fine"

@agent.tool(status="Refunding")
async def refund():
    return await work("refund")

@agent.tool(status="Reading", read_only=True)
async def read():
    return await work("read")

app = agent.app(auth=lambda connection: "ada")
"""


@pytest.fixture
def shop(tmp_path, claude):
    (tmp_path / "shop.py").write_text(SHOP)
    (tmp_path / "runs").touch()
    return lambda: serving_process(tmp_path, "shop:app", claude.env)


def runs(folder):
    return sorted((folder / "runs").read_text().split())


def cut_after(path, number):
    """The journal up to a record, left by a process that died holding it. Gives its records."""
    with database(path) as db:
        db.execute("DELETE FROM records WHERE number > ?", [number])
        db.execute(
            "UPDATE conversations SET length = ?, held = 1, due = 0,"
            " shown = (SELECT coalesce(max(number), 0) FROM records WHERE shown IS NOT NULL)",
            [number],
        )
        return [
            json.loads(it) for (it,) in db.execute("SELECT record FROM records ORDER BY number")
        ]


async def test_recovery_from_a_cut_after_every_record_of_a_busy_turn(agent, claude, tmp_path):
    ran, ended = Counter(), []
    agent.on_turn_end(lambda ctx, end: ended.append(end.turn))

    def tool(name, **declared):
        async def run(ctx: Context) -> str:
            ran[ctx.call_id] += 1
            ctx.show(name, {})
            return "Fine"

        agent.tool(run, name=name, status=name, **declared)
        return ToolUse(name, id=name)

    first = [tool("read", read_only=True), tool("save", idempotent=True), tool("email")]
    second = [tool("refund", approve="Refund?"), tool("log")]
    script = [Reply(Thinking("Hm"), "One.", *first), Reply("Two.", *second), "Three."]

    def respond(request):
        if request.last_user_text == "And?" or request.body["tool_choice"]["type"] == "none":
            return "So."
        return script[len(request.messages) // 2]

    async def approve(tab):
        question = await tab.until("activity", state="waiting")
        await tab.command("decide", id=question.id, approved=True)

    claude.respond = respond
    claude.script(Reply("On", gate := Gate(), StreamError()))
    keeper = await Life(agent, tmp_path / "keeper.db").start()  # Keeps the client open.
    life = await Life(agent, tmp_path / "whole.db").start()
    await (whole := life.tab()).send("Go", id="1")
    await whole.until("text")
    await whole.send("And?", id="2")
    await whole.until("queued")
    gate.open()
    await approve(whole)
    await whole.until("user", id="2")
    await whole.done()
    await life.crash()
    length = len(cut_after(shutil.copy(life.path, tmp_path / "all.db"), 999))
    assert length > 25

    for number in range(1, length + 1):
        records = cut_after(path := shutil.copy(life.path, tmp_path / f"{number}.db"), number)
        started, finished = (
            {it["call"] for it in records if it["type"] == type} for type in ("started", "finished")
        )
        accepted = [it["id"] for it in records if it["type"] == "accepted"]
        ran.clear()
        again = await Life(agent, path).start()
        approving = asyncio.create_task(approve(again.tab()))
        tab = again.tab()
        while sum(item.type == "done" for item in tab.transcript.items) < len(accepted):
            await tab.until("checkpoint")
        approving.cancel()
        await (fresh := again.tab()).until("synced")
        await again.crash()

        lost = (started - finished) - {"read", "save"}
        assert fresh.transcript.items == tab.transcript.items
        assert [it.id for it in tab.transcript.items if it.type == "user"] == accepted
        assert max(ran.values(), default=1) == 1
        assert not ran.keys() & (finished | lost)
        assert {line[10:] for line in tab.outline if line.startswith("[unknown]")} == lost
        if lost:
            assert tab.outline[-2:] == ["So.", "<complete>"]
        else:
            assert tab.outline == whole.outline[: len(tab.outline)]
    await keeper.crash()


async def test_kill_9_and_the_next_server_finishes_with_nobody_connected(shop, claude, tmp_path):
    claude.script(Reply("One moment.", ToolUse("refund"), ToolUse("read")), Reply("It is", Gate()))
    claude.respond = lambda request: f"About {request.last_user_text}."
    async with shop() as server:
        acting, writing = await server.tab("a"), await server.tab("b")
        await acting.send("refunds")
        await eventually(lambda: len(runs(tmp_path)) == 2)
        await acting.send("more", id="more")
        await acting.until("queued")
        await writing.send("weather")
        await writing.until("text")

        server.process.kill()
    (tmp_path / "finish").touch()
    async with shop() as server:
        await eventually(lambda: len(claude.requests) == 5)
        for id, tab, turns in (("a", acting, 2), ("b", writing, 1)):
            back = await server.tab(id, transcript=tab.transcript)
            while back.outline.count("<complete>") < turns:
                await back.done()
    assert runs(tmp_path) == ["read", "read", "refund"]
    assert writing.outline == ["> weather", "About weather.", "<complete>"]
    assert acting.outline == [
        *("> refunds", "One moment.", "[unknown] Refunding", "[done] Reading"),
        *("About refunds.", "<complete>", "> more", "About more.", "<complete>"),
    ]


async def healthy(server, wanted):
    while ((await server.http("GET", "/healthz")).status == 200) != wanted:
        await asyncio.sleep(0.01)


@pytest.mark.skipif(sys.platform != "linux", reason="prlimit is Linux's")
async def test_a_real_server_refuses_work_on_a_full_disk_and_drains_on_sigterm(
    shop, agent, claude, store, tmp_path
):
    claude.script(ToolUse("refund"), "Refunded.")
    async with shop() as server:
        with pytest.raises(ConfigError, match="PostgreSQL"):  # A second writer.
            await agent.run("Hi", store=f"sqlite:///{tmp_path}/backstream.db")

        tab, unlimited = await server.tab(), resource.RLIM_INFINITY
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (1, unlimited))
        await tab.send("Refund", id="m")
        await tab.until("error", id="m", code="unavailable")
        await healthy(server, False)
        assert (tab.outline, claude.requests) == ([], [])
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (unlimited, unlimited))
        await healthy(server, True)
        await tab.send("Refund", id="m")

        await eventually(lambda: runs(tmp_path))
        server.process.terminate()
        await healthy(server, False)
        (tmp_path / "finish").touch()
        await tab.done()
        assert await server.process.wait() in (0, -signal.SIGTERM)
    assert tab.outline == ["> Refund", "[done] Refunding", "Refunded.", "<complete>"]


async def test_a_drain_that_runs_out_hands_the_turn_to_the_next_start(make_agent, claude, store):
    agent, ran, finish = make_agent(limits={"drain_s": 0.01}), [], asyncio.Event()

    @agent.tool(status="Refunding")
    async def refund() -> None:
        ran.append("refund")
        await finish.wait()

    @agent.tool(status="Reading", read_only=True)
    async def read() -> None:
        ran.append("read")
        try:
            await finish.wait()
        finally:
            finish.set()  # So the refund ends only once the server has given up on the read.

    claude.script(Reply(ToolUse("refund"), ToolUse("read")), "Done.")
    async with serving(agent.app(auth=by_header, store=store)) as server:
        await (await server.tab()).send("Go")
        await eventually(lambda: len(ran) == 2)
    assert len(claude.requests) == 1
    async with serving(agent.app(auth=by_header, store=store)) as server:
        await (tab := await server.tab(sync=False)).done()
    assert tab.outline == ["> Go", "[done] Refunding", "[done] Reading", "Done.", "<complete>"]
    assert ran == ["refund", "read", "read"]


async def test_a_drain_lets_a_turn_use_its_sub_agent(make_agent, claude, tmp_path):
    agent = make_agent(tools=[make_agent(name="helper")])
    claude.script(Reply("So.", gate := Gate(), ToolUse("helper", {"task": "a"})), "A.", "Done.")
    life = await Life(agent, tmp_path / "chat.db").start()
    await (tab := life.tab()).send("Go")
    await tab.until("text")
    draining = asyncio.create_task(life.app.backend.drain())
    gate.open()
    await draining
    assert len(claude.requests) == 3
    await life.crash()


@pytest.mark.parametrize("limit", [{"max_recoveries": 2}, {"max_recovery_age_s": 1e-6}])
async def test_recovery_is_capped_by_count_and_age(make_agent, claude, tmp_path, limit):
    agent = make_agent(limits=limit)
    claude.respond = lambda request: Reply("It is", Gate())
    life = await Life(agent, tmp_path / "chat.db").start()
    await (tab := life.tab()).send("Go", id="m")
    for _ in range(1 + limit.get("max_recoveries", 0)):
        await tab.until("text")
        await life.crash()
        tab = (life := await Life(agent, life.path).start()).tab()
    assert "interrupted" in (await tab.done()).message
    claude.script("It is dry.")
    await tab.command("retry", turn="m")
    await tab.done()
    await life.crash()
    assert tab.outline == ["> Go", "It is dry.", "<complete>"]


@pytest.mark.parametrize(
    ("record", "outage_s", "state", "runs_during"),
    [
        ("started", 60, "done", 0),
        ("started", 0.01, "done", 0),
        ("finished", 60, "done", 1),
        ("finished", 0.01, "unknown", 1),
    ],
)
async def test_a_failing_store_starts_no_tool_and_repeats_none(
    make_agent, claude, store, tmp_path, caplog, record, outage_s, state, runs_during
):
    agent, ran = make_agent(limits={"store_outage_s": outage_s}), []
    agent.tool(lambda: ran.append(1), name="refund", status="Refunding")
    claude.respond = lambda request: "So." if request.tool_results else ToolUse("refund")
    async with serving(agent.app(auth=by_header, store=store)) as server:
        tab = await server.tab()
        condition = f"""instr(CAST(new.record AS TEXT), '"type":"{record}"')"""
        with failing_writes(tmp_path / "chat.db", condition):
            await tab.send("Refund")
            await eventually(lambda: "The store failed" in caplog.text)
            if outage_s < 1:
                await tab.until("error", code="unavailable")
            else:
                await tab.send("More", id="more")
                await tab.until("error", id="more", code="unavailable")
            assert len(ran) == runs_during
        await tab.done()
    assert (tab.outline, ran) == (["> Refund", f"[{state}] Refunding", "So.", "<complete>"], [1])
    assert "secret" not in "".join(tab.frames)


async def test_progress_after_a_crash_hides_no_question_for_the_browser(
    make_agent, claude, tmp_path
):
    helper, ran = make_agent(name="helper", tools=[BrowserTool(name="click", description="")]), []

    @helper.tool(read_only=True)
    async def read(ctx: Context) -> None:
        if ran:
            ctx.show("again", {})
        ran.append(1)
        await asyncio.sleep(3600)

    agent = make_agent(tools=[helper])
    claude.script(ToolUse("helper", {"task": "a"}), Reply(ToolUse("read"), ToolUse("click")))
    life = await Life(agent, tmp_path / "chat.db").start()
    await (tab := life.tab()).send("Go")
    question = await tab.until("activity", state="waiting")
    await life.crash(copy=tmp_path / "copy.db")
    life = await Life(agent, tmp_path / "copy.db").start()
    await (tab := life.tab()).until("card")
    await life.crash()
    assert tab.transcript.items[1] == question


async def test_one_unreadable_journal_stops_no_other_recovery(agent, claude, tmp_path):
    claude.script(Reply("One", Gate()), Reply("Two", Gate()), "Recovered.")
    life = await Life(agent, tmp_path / "chat.db").start()
    for id in "ab":
        await (tab := life.tab(id)).send(id)
        await tab.until("text")
    await life.crash()
    with database(life.path) as db:
        db.execute("""UPDATE records SET record = '{' WHERE instr(record, '"text":"a"')""")
    life = await Life(agent, life.path).start()
    await (tab := life.tab("b")).done()
    await life.tab("a").socket.task  # Its socket is closed.
    await life.app.conversations.delete("ada", "a")
    await life.crash()
    assert tab.outline == ["> b", "Recovered.", "<complete>"]
