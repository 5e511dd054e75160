"""What an operator does: inspect, copy, retention, workers, and opening an older store."""

import asyncio
import json
import os
import re
import shutil
import sys
from datetime import timedelta

import old_stores
import psutil
import pytest
from support import PATIENCE_S, by_header, eventually, serving, serving_process

from backstream.store.base import FORMAT_VERSION
from backstream.testing import Gate, HTTPError, Reply, ToolUse

HOSTILE = "\x1b[2J\x9b\u202e\r\n   +0.000s  ended\0 é"


@pytest.fixture(params=["store", "database"])
def url(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def node_env(claude):
    return claude.env | {"PYTHONPATH": os.pathsep.join(sys.path)}


async def backstream(*arguments, fails=False, cwd=None, **env):
    """What the command prints."""
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "backstream", *arguments),
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
        cwd=cwd,
        env=os.environ | env,
    )
    output = (await process.communicate())[0].decode()
    assert bool(process.returncode) == fails and "Traceback" not in output, output
    return output


async def test_inspect_shows_a_running_conversation_safely(agent, claude, url):
    @agent.tool
    def look_up(order: str) -> str:
        """Find an order."""
        return HOSTILE + "x" * 500

    usage = {"input_tokens": 120, "output_tokens": 34, "cache_read_input_tokens": 5}
    usage["cache_creation_input_tokens"] = 7
    call = Reply(ToolUse("look_up", {"order": "1042"}, id="toolu_1"), usage=usage)
    claude.script("Hello", HTTPError(529, "Overloaded"), call, Reply("So", gate := Gate()))
    async with serving(agent.app(auth=by_header, store=url)) as server:
        await (await server.tab(user="bob")).ask("Hi")
        tab = await server.tab()
        await tab.send(HOSTILE)
        await tab.until("text")
        ada = ("inspect", "c", "--user", "ada", "--store", url)
        short, full, raw, listing, several, none = await asyncio.gather(
            backstream(*ada),
            backstream(*ada, "--full", PYTHONIOENCODING="ascii"),
            backstream(*ada, "--json"),
            backstream("inspect", "--store", url),
            backstream("inspect", "c", "--store", url, fails=True),
            backstream("inspect", "d", "--store", url, fails=True),
        )
        gate.open()
        assert (await tab.done()).reason == "complete"

    assert re.search(r"attempted +failed in \d\.\d+s .*\n.*Overloaded", short)
    assert 'call look_up [toolu_1] {"order":"1042"}' in short
    assert re.search(r"finished +look_up \[toolu_1\] done in \d\.\d+s", short)
    totals = "requests 2, failed 1, calls 1. Tokens: 120 in, 5 cache read, 7 cache write, 34 out."
    assert totals in short
    assert "x" * 500 in full and "x" * 500 not in short and "é" in short
    assert json.loads(raw.splitlines()[0])["text"] == HOSTILE
    assert re.findall(r"user '(\w+)'", listing) == ["ada", "bob"]
    assert "--user" in several and "no such conversation" in none
    for output in (short, full, raw, listing, several):
        assert output.replace("\n", "").isprintable()
        assert "\n   +0.000s  ended" not in output


async def test_inspect_creates_nothing(tmp_path, cluster, database):
    (tmp_path / "notes.txt").write_text("Not a database. " * 99)
    missing, foreign, empty = await asyncio.gather(
        backstream("inspect", cwd=tmp_path, fails=True),
        backstream("inspect", "--store", "notes.txt", cwd=tmp_path, fails=True),
        backstream("inspect", "--store", database, fails=True),
    )
    assert "no store at" in missing and "Cannot read" in foreign and "no Backstream" in empty
    assert os.listdir(tmp_path) == ["notes.txt"]
    assert cluster.sql(database, "SELECT to_regnamespace('backstream')") == ""


async def test_a_copied_store_carries_on_in_postgres(agent, claude, store, database):
    @agent.tool(status="Refunding", approve="Refund?")
    def refund() -> str:
        """Refund."""
        return "Refunded"

    claude.script("Hello", ToolUse("refund", {}), "Done")
    async with serving(agent.app(auth=by_header, store=store)) as server:
        tab = await server.tab()
        file = (await server.http("POST", "/conversations/c/files?name=é.txt", data=b"Notes")).data
        await tab.ask(HOSTILE, attachments=[file["id"]])
        await tab.send("Refund")
        question = await tab.until("activity", state="waiting")
        await tab.until("checkpoint")
        assert "Stop it first" in await backstream("copy", store, database, fails=True)
        listed = (await server.http("GET", "/conversations")).data

    output = await backstream("copy", store, database)
    assert re.search(r"Copying records: (\d+) of \1\n.*Checking records", output)
    assert re.search(r"Copied and checked: conversations 1, records \d+, files 1", output)
    assert "nothing was copied" in await backstream("copy", store, database, fails=True)

    async with serving(agent.app(auth=by_header, store=database)) as server:
        assert (await server.http("GET", "/conversations")).data["conversations"][0].items() >= {
            key: listed["conversations"][0][key] for key in ("id", "title")
        }.items()
        assert (await server.http("GET", f"/conversations/c/files/{file['id']}")).data == b"Notes"
        tab = await server.tab(transcript=tab.transcript)
        assert tab.events[0].resumed
        await tab.command("decide", id=question.id, approved=True)
        await tab.done()
        assert tab.outline[3:] == ["> Refund", "[done] Refunding", "Done", "<complete>"]


async def test_a_copy_that_differs_is_not_kept(agent, claude, store, cluster, database):
    claude.script("Hello", "Hello")
    for url, user in [(store, "ada"), (database, "bob")]:
        async with serving(agent.app(auth=by_header, store=url)) as server:
            await (await server.tab(user=user)).ask("Hi")
    spoil = """
        CREATE FUNCTION backstream.spoil() RETURNS trigger LANGUAGE plpgsql
        AS $$ BEGIN NEW.shown = NULL; RETURN NEW; END $$;
        CREATE TRIGGER spoil BEFORE INSERT ON backstream.records
        FOR EACH ROW EXECUTE FUNCTION backstream.spoil()
    """
    users = 'SELECT "user" FROM backstream.conversations ORDER BY 1'
    cluster.sql(database, spoil)
    assert "records differ" in await backstream("copy", store, database, fails=True)
    assert cluster.sql(database, users).split() == ["bob"]
    cluster.sql(database, "DROP FUNCTION backstream.spoil CASCADE")
    await backstream("copy", store.removeprefix("sqlite:///"), database)
    assert cluster.sql(database, users).split() == ["ada", "bob"]


async def test_retention_removes_only_idle_conversations(agent, claude, url):
    claude.script(Reply("So", gate := Gate()), "Hello")
    app = agent.app(auth=by_header, store=url, retention=timedelta(seconds=0.3))
    async with serving(app) as server:
        busy, idle = await server.tab("busy"), await server.tab("idle")
        await busy.send("Hi")
        await busy.until("text")
        await idle.ask("Hi")
        assert await idle.close_code() == 4410
        assert [each.id for each in await app.conversations.list("ada")] == ["busy"]
        gate.open()
        assert (await busy.done()).reason == "complete"
        assert await busy.close_code() == 4410


async def test_workers_serve_together_and_are_replaced(
    tmp_path, node_env, claude, cluster, database
):
    def joined():
        script = "SELECT count(*) FROM pg_stat_activity WHERE query LIKE 'SELECT beat%'"
        return int(cluster.sql(database, script))

    def workers():
        children = psutil.Process(server.process.pid).children()
        return [child for child in children if child.net_connections("tcp")]

    env = node_env | {"NODE_STORE": f"{database}?lease_s=2"}
    async with serving_process(tmp_path, "node_app:app", env, "--workers", "2") as server:
        assert joined() == 2
        claude.script(ToolUse("look_up", {"order": "1"}), "Found", "Again")
        await (await server.tab()).ask("Where?")
        pid = int(claude.requests[-1].tool_results[0].text)
        assert len(workers()) == 2 and pid in [worker.pid for worker in workers()]

        psutil.Process(pid).kill()
        await eventually(lambda: joined() == 1)
        assert (await (await server.tab()).ask("Still there?")).reason == "complete"
        await eventually(lambda: joined() == 2)

        last = workers()
        server.process.terminate()
        assert await asyncio.wait_for(server.process.wait(), PATIENCE_S) == 0
        assert not any(worker.is_running() for worker in last)


async def test_workers_that_cannot_work_are_refused(tmp_path, node_env, store, cluster):
    async def serve(url):
        command = ("serve", "node_app:app", "--port", "0", "--workers", "2")
        return await backstream(*command, fails=True, cwd=tmp_path, NODE_STORE=url, **node_env)

    on_sqlite, no_database = await asyncio.gather(serve(store), serve(cluster.url("nowhere")))
    assert "postgresql://" in on_sqlite and "Serving" not in on_sqlite
    assert '"nowhere" does not exist' in no_database and "Serving" not in no_database


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
async def test_a_store_of_each_format_opens_whole_and_carries_on(version, url, cluster, claude):
    stem = old_stores.FOLDER / f"format-{version}"
    if url.startswith("sqlite"):
        shutil.copy(f"{stem}.db", url.removeprefix("sqlite:///"))
    else:
        cluster.sql(url, stem.with_suffix(".sql").read_text())
    before = json.loads(stem.with_suffix(".json").read_text())
    claude.script(*["Carried on"] * 3)
    agent = old_stores.shop(claude, effects := [])
    app = agent.app(auth=by_header, store=url)
    async with serving(app) as server:
        crashed = await server.tab("crashed")
        while "<complete>" not in crashed.outline:
            await crashed.until("checkpoint")
        assert crashed.outline == ["> Go on", "[unknown] Paying", "Carried on", "<complete>"]
        for name in ("rich", "waiting"):
            assert (await app.conversations.export("ada", name))["transcript"] == before[name]

        waiting = await server.tab("waiting")
        await waiting.command("decide", id=before["waiting"][-1]["id"], approved=True)
        await waiting.done()
        assert waiting.outline == ["> Go on", "[done] Refunding", "Carried on", "<complete>"]

        assert (await (await server.tab("rich")).ask("And now?", id="new")).reason == "complete"
        history = json.dumps(claude.requests[-1].body["messages"])
        assert all(text in history for text in ("Notes", "Shipped", "In stock", "Good day."))
        assert not any(text in history for text in ("Never mind", "Hello."))
    assert effects == ["refund"]
    assert "Tokens:" in await backstream("inspect", "rich", "--store", url)
