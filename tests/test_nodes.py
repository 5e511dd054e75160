"""Several nodes on one PostgreSQL: first side by side, then as processes that die and freeze."""

import asyncio
import contextlib
import json
import os
import signal
import sys

import pytest
from support import PATIENCE_S, by_header, eventually, serving, serving_process

from backstream.store.postgres import PostgresStore
from backstream.testing import Gate, Reply, ToolUse

QUICK = {"sweep_s": 0.05, "retry_base_s": 0.001}


@pytest.fixture
async def pair(agent, database):
    """Two spellings of the URL make two nodes, though they share this event loop."""
    apps = [agent.app(auth=by_header, store=f"{database}?lease_s={lease}") for lease in (10, 11)]
    async with serving(apps[0]) as first, serving(apps[1]) as second:
        yield first, second


@pytest.fixture
async def start(claude, database, tmp_path):
    async def one(lease_s):
        env = claude.env | {
            "NODE_STORE": f"{database}?lease_s={lease_s}",
            "NODE_LIMITS": json.dumps(QUICK),
            "PYTHONPATH": os.pathsep.join(sys.path),
        }
        server = await stack.enter_async_context(serving_process(tmp_path, "node_app:app", env))
        assert (await server.http("GET", "/healthz")).status == 200
        return server

    async with contextlib.AsyncExitStack() as stack:
        yield lambda count, lease_s: asyncio.gather(*(one(lease_s) for _ in range(count)))


@pytest.fixture
def effects(tmp_path):
    (tmp_path / "effects").touch()
    return lambda: (tmp_path / "effects").read_text().split()


async def health_becomes(server, status):
    async with asyncio.timeout(PATIENCE_S):
        while (await server.http("GET", "/healthz")).status != status:
            await asyncio.sleep(0.02)


async def test_text_is_live_on_another_node(pair, claude):
    first, second = pair
    long = "é🙂\0" * 20_000
    claude.script(Reply("One", gate := Gate(), " two", long, chunk=5000), "Again")
    here, early = await first.tab(), await second.tab()
    await here.send("Hi")
    await early.until("text")
    late = await second.tab()
    assert early.outline == late.outline == ["> Hi", "One"]
    gate.open()
    for tab in (here, early, late):
        await tab.done()
        assert tab.outline == ["> Hi", f"One two{long}", "<complete>"]

    await late.ask("More")  # The next turn runs on the other node, with the whole history.
    await here.done()
    assert here.outline == late.outline
    assert len(claude.requests[-1].messages) == 3


async def test_nodes_that_stop_together_finish_their_turns(agent, database, claude):
    apps = [agent.app(auth=by_header, store=f"{database}?lease_s={lease}") for lease in (10, 11)]
    claude.script(Reply("One", gate := Gate(), " two."))
    async with serving(apps[0]) as first, serving(apps[1]):
        tab = await first.tab()
        await tab.send("Hi")
        await gate.reached()
        await asyncio.sleep(0.2)  # Until each has swept, and so offered to take over.
        draining = asyncio.gather(*(app.backend.drain() for app in apps))
        await asyncio.wait([draining], timeout=1)
        gate.open()
        await tab.done()
        await draining
    assert (tab.transcript.text, len(claude.requests)) == ("One two.", 1)


async def test_a_cursor_from_one_node_resumes_on_another(pair, claude):
    first, second = pair
    claude.script("Hello", Reply("One", gate := Gate(), " two"))
    tab = await first.tab()
    await tab.ask("Hi")
    await tab.send("Count")
    await tab.until("text")
    moved = await second.tab(transcript=tab.transcript)
    assert moved.events[0].resumed
    gate.open()
    await moved.done()
    assert moved.outline == ["> Hi", "Hello", "<complete>", "> Count", "One two", "<complete>"]


async def test_send_withdraw_and_stop_work_from_another_node(pair, claude):
    first, second = pair
    claude.script(Reply("One", Gate(), " two"), "Next")
    here, there = await first.tab(), await second.tab()
    await here.send("Hi")
    await there.until("text")
    long = "x" * 200_000
    for id, text in [("kept", long), ("kept", long), ("dropped", "No")]:
        await there.send(text, id)
    await there.command("withdraw", id="dropped")
    await there.command("regenerate", id="again", turn="kept")
    assert (await there.until("error")).id == "again"  # The holder's refusal comes back.
    await there.command("stop")
    for tab in (here, there):
        await tab.until("done", reason="complete")
        assert tab.outline == ["> Hi", "One", "<stopped>", f"> {long}", "Next", "<complete>"]


async def test_an_approval_given_on_both_nodes_runs_once(pair, claude, agent):
    refunds = []

    @agent.tool(status="Refunding", approve="Refund?")
    def refund() -> str:
        """Refund."""
        refunds.append(1)
        return "Refunded"

    claude.script(ToolUse("refund", {}), "Done")
    tabs = [await server.tab() for server in pair]
    await tabs[0].send("Hi")
    questions = [await tab.until("activity", state="waiting") for tab in tabs]
    for tab in reversed(tabs):
        await tab.command("decide", id=questions[0].id, approved=True)
    for tab in tabs:
        await tab.done()
        assert tab.outline == ["> Hi", "[done] Refunding", "Done", "<complete>"]
    assert refunds == [1]


async def test_messages_that_race_on_two_nodes_each_get_one_turn(pair, claude):
    claude.script(*["Yes"] * 40)
    tabs = [await server.tab() for server in pair]
    for number in range(20):
        for side, tab in enumerate(tabs):
            await tab.send(f"{side}-{number}")
    for tab in tabs:
        while tab.outline.count("<complete>") < 40:
            await tab.until("checkpoint")
    assert tabs[0].outline == tabs[1].outline
    for side in range(2):
        said = [line for line in tabs[0].outline if line.startswith(f"> {side}")]
        assert said == [f"> {side}-{number}" for number in range(20)]


async def test_deleting_on_one_node_ends_the_turn_on_another(pair, claude, cluster, database):
    first, second = pair
    claude.script(Reply("One", Gate(), " two"))
    tabs = [await first.tab(), await second.tab()]
    await tabs[0].send("Hi")
    await tabs[1].until("text")
    assert (await second.http("DELETE", "/conversations/c")).status == 204
    assert [await tab.close_code() for tab in tabs] == [4410, 4410]
    await claude.idle()
    assert cluster.sql(database, "SELECT count(*) FROM backstream.records") == "0"


async def test_text_and_stop_outlast_dropped_connections(pair, claude, cluster, database):
    first, second = pair
    claude.script(Reply("One", gate := Gate(), " two", Gate(), " three"))
    here, there = await first.tab(), await second.tab()
    await here.send("Hi")
    await there.until("text")
    # With the loop blocked, no node can reconnect before the text is on its way.
    drop = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name ~ '^back'"
    cluster.sql(database, drop)
    gate.open()
    while there.outline != ["> Hi", "One two"]:
        await there.until("text")
    await there.command("stop")
    for tab in (here, there):
        await tab.done()
        assert tab.outline == ["> Hi", "One two", "<stopped>"]


async def test_lost_messages_between_nodes_are_made_up_for(pair, claude, monkeypatch):
    to_lose, tell = [b'"_Watch"', b" two", b'"_Forward"', b'"_Reply"'], PostgresStore.tell

    def lossy(store, node, payload):
        if to_lose and to_lose[0] in payload:
            to_lose.pop(0)
        else:
            tell(store, node, payload)

    monkeypatch.setattr(PostgresStore, "tell", lossy)
    gates = Gate(), Gate(), Gate()
    claude.script(Reply("One", gates[0], " two", gates[1], " three", Gate()))
    claude.script(Reply("Next", gates[2]))
    here, there = [await server.tab() for server in pair]
    await here.send("Hi")
    await there.until("text")
    gates[0].open()
    await eventually(lambda: len(to_lose) == 2)
    gates[1].open()
    while not there.outline[-1].endswith("three"):
        await there.until("text")
    assert there.outline == ["> Hi", "One two three"]

    await here.send("More")
    await there.until("queued")
    await there.command("stop")  # It is sent three times, and must stop one turn.
    await there.command("regenerate", id="after", turn="none")
    await there.until("error", id="after")
    gates[2].open()
    await there.until("done", reason="complete")
    assert there.outline == ["> Hi", "One two three", "<stopped>", "> More", "Next", "<complete>"]
    assert not to_lose


async def test_a_killed_nodes_turns_are_finished_by_another(start, claude, effects, tmp_path):
    doomed, survivor = await start(2, lease_s=2)
    (tmp_path / "slow").touch()
    claude.script(Reply("Half", Gate()))
    await (await doomed.tab("talking")).send("Hi")
    talking = await survivor.tab("talking")
    while "Half" not in talking.outline:
        await talking.until("text")
    claude.script(ToolUse("pay", {"order": "1"}), "Whole", "Whole", "Whole")
    paying = await survivor.tab("paying")
    await (await doomed.tab("paying")).send("Pay")
    await eventually(effects)

    doomed.process.kill()
    await talking.send("Still there?")  # It waits for the takeover.
    await paying.done()
    while talking.outline.count("<complete>") < 2:
        await talking.done()
    turn = ["Whole", "<complete>"]
    assert talking.outline == ["> Hi", *turn, "> Still there?", *turn]
    assert paying.outline == ["> Pay", "[unknown] Paying", *turn]
    assert effects() == ["1"]


async def test_a_frozen_node_is_fenced_and_its_viewers_converge(start, claude, effects):
    frozen, survivor = await start(2, lease_s=2)
    stale = Reply("Stale", gate := Gate(), ToolUse("pay", {"order": "stale"}))
    claude.script(stale, ToolUse("pay", {"order": "fresh"}), "Paid", "Welcome back")
    here, there = await frozen.tab(), await survivor.tab()
    await here.send("Pay")
    await there.until("text")

    frozen.process.send_signal(signal.SIGSTOP)
    gate.open()  # The call waits in its socket.
    await there.done()
    frozen.process.send_signal(signal.SIGCONT)
    while here.outline[-1:] != ["<complete>"]:
        await here.until("checkpoint")
    assert here.outline == there.outline == ["> Pay", "[done] Paying", "Paid", "<complete>"]

    await here.ask("Hi")
    await there.done()
    assert here.outline == there.outline
    assert effects() == ["fresh"]


async def test_a_rolling_restart_hands_over_without_a_lease(start, claude, effects, tmp_path):
    old, new = await start(2, lease_s=600)
    (tmp_path / "slow").touch()
    talking, paying = await new.tab("talking"), await new.tab("paying")
    claude.script(Reply("Half", Gate()), ToolUse("pay", {"order": "1"}), "Whole", "Paid")
    await (await old.tab("talking")).send("Hi")
    await talking.until("text")
    await (await old.tab("paying")).send("Pay")
    await eventually(effects)

    old.process.terminate()
    await talking.done()
    assert talking.outline == ["> Hi", "Whole", "<complete>"]
    await health_becomes(old, 503)
    (tmp_path / "slow").unlink()  # The old node has waited for the tool's true result.
    await paying.done()
    assert paying.outline == ["> Pay", "[done] Paying", "Paid", "<complete>"]
    await old.process.wait()
    assert effects() == ["1"]


async def test_turns_outlast_a_crash_of_the_database(start, claude, cluster, effects, tmp_path):
    servers = await start(2, lease_s=2)
    (tmp_path / "slow").touch()
    claude.script(ToolUse("pay", {"order": "1"}), "Paid", "Next")
    tabs = [await server.tab() for server in servers]
    await tabs[0].send("Pay")
    await eventually(effects)
    await tabs[1].send("Acknowledged")
    await tabs[1].until("queued")

    await asyncio.to_thread(cluster.stop, "immediate")
    try:
        (tmp_path / "slow").unlink()
        for server in servers:
            await health_becomes(server, 503)
        await tabs[1].send("Refused", "refused")
        assert (await tabs[1].until("error", id="refused")).code == "unavailable"
        await tabs[0].until("error", code="busy")  # By now both leases have run out.
    finally:
        await asyncio.to_thread(cluster.start)
    for server, tab in zip(servers, tabs, strict=True):
        await health_becomes(server, 200)
        while tab.outline.count("<complete>") < 2:
            await tab.until("checkpoint")
        first = ["> Pay", "[done] Paying", "Paid", "<complete>"]
        assert tab.outline == [*first, "> Acknowledged", "Next", "<complete>"]
    assert effects() == ["1"]
