"""Listing, renaming, exporting and deleting conversations, and sharing a store."""

import asyncio
import contextlib
import json
import sqlite3

import pytest
from support import by_header, eventually, serving, turn

from backstream import ConfigError, Refused
from backstream.testing import Gate, Reply, ToolUse


async def titles(server, query=""):
    listed = (await server.http("GET", f"/conversations{query}")).data["conversations"]
    return [each["title"] for each in listed], listed


async def test_the_list_has_titles_newest_first_in_pages(server, claude):
    claude.script(*["OK"] * 4)
    await server.tab("never-used")
    for id, text in [
        ("a", " First\n question"),
        ("b", "word " * 50),
        ("c", "Third"),
        ("a", "More"),
    ]:
        await (await server.tab(id)).ask(text)
    first, listed = await titles(server, "?limit=2")
    assert first == ["First question", "Third"]
    rest, _ = await titles(server, f"?before={listed[-1]['updated']}")
    assert rest == ["word " * 15 + "word…"]


@pytest.mark.parametrize("query", ["limit=0", "limit=1001", "limit=x", "before=nan"])
async def test_a_bad_query_names_the_field(server, query):
    response = await server.http("GET", f"/conversations?{query}")
    assert response.status == 400
    assert query.partition("=")[0] in response.data["message"]


async def test_a_new_title_lasts(server, claude):
    claude.script("OK", "OK")
    tab = await server.tab()
    await tab.ask("Hi")
    title = "<b>'; DROP TABLE 💥"
    assert (await server.http("PATCH", "/conversations/c", json={"title": title})).status == 204
    for body in (b"", b"{}", b'{"title":" "}', b'{"title":1}'):
        assert (await server.http("PATCH", "/conversations/c", data=body)).status == 400
    await tab.ask("Again")
    assert (await titles(server))[0] == [title]


async def test_an_export_is_public_unless_asked_otherwise(agent, app, server, claude):
    agent.tool(lambda: "secret result", name="secret_tool")
    claude.script(ToolUse("secret_tool", {}), "Done.")
    await (await server.tab()).ask("Hi", id="m")
    export = await app.conversations.export("ada", "c")
    assert export["transcript"][0] == {"type": "user", "id": "m", "text": "Hi"}
    assert [item["type"] for item in export["transcript"]] == ["user", "activity", "text", "done"]
    assert "secret" not in json.dumps(export)
    assert "secret result" in json.dumps(await app.conversations.export("ada", "c", private=True))
    with pytest.raises(Refused, match="no such"):
        await app.conversations.export("bob", "c")


def on_disk(folder):
    return b"".join(path.read_bytes() for path in folder.glob("chat.db*"))


async def test_deleting_during_a_response_removes_the_data(server, claude, tmp_path):
    claude.script(Reply("Forget this", Gate(), chunk=50), "Hello.")
    file = (await server.http("POST", "/conversations/c/files", data=b"Forget the file")).data
    tab = await server.tab()
    await tab.send("Forget me", attachments=[file["id"]])
    await tab.until("text")
    assert b"Forget me" in on_disk(tmp_path)

    assert (await server.http("DELETE", "/conversations/c")).status == 204
    assert await tab.close_code() == 4410
    await claude.idle()
    assert b"Forget" not in on_disk(tmp_path)
    tab = await server.tab(transcript=tab.transcript)
    assert not tab.events[0].resumed
    await tab.ask("Hi")
    assert tab.outline == ["> Hi", "Hello.", "<complete>"]
    assert b"Forget" not in claude.requests[-1].raw


async def test_a_tool_that_outlives_its_conversation_writes_nothing(
    agent, app, server, claude, tmp_path
):
    began, may_end, ended = asyncio.Event(), asyncio.Event(), asyncio.Event()

    @agent.tool
    async def slow(ctx) -> str:
        began.set()
        await may_end.wait()
        ctx.show("note", "Forget the card")
        ended.set()
        return "Forget the result"

    claude.script("Kept.", ToolUse("slow", {}))
    await (await server.tab(user="bob")).ask("Hi")
    await (await server.tab()).send("Forget me")
    await began.wait()
    await app.conversations.delete_user("ada")
    may_end.set()
    await ended.wait()
    assert (await server.tab()).outline == []
    assert b"Forget" not in on_disk(tmp_path)
    assert [each.title for each in await app.conversations.list("bob")] == ["Hi"]


async def test_stream_and_an_app_share_a_conversation(agent, server, claude, store):
    claude.script("From a script.")
    tab = await server.tab()
    await turn(agent, "Hi", user="ada", conversation="c", store=store)
    await tab.done()
    assert tab.outline == ["> Hi", "From a script.", "<complete>"]


async def test_agents_share_a_store_only_under_their_own_names(make_agent, server, claude, store):
    claude.script("First.", "Second.")
    await (await server.tab()).ask("Hi")
    where = {"user": "ada", "conversation": "c", "store": store}
    with pytest.raises(ConfigError, match="Two agents are named 'default'"):
        await turn(make_agent(), **where)
    await turn(make_agent(name="other"), **where)
    assert len(claude.requests[-1].messages) == 1


async def test_shutdown_ends_a_response_whose_turn_is_handed_over(make_agent, claude, store):
    app = make_agent(limits={"drain_s": 0.01}).app(auth=by_header, store=store)
    claude.script(Reply("So far", gate := Gate()))
    message = {"id": "m", "role": "user", "parts": [{"type": "text", "text": "Hi"}]}
    async with serving(app) as server:
        posting = asyncio.create_task(
            server.http("POST", "/ai-sdk", json={"id": "c", "messages": [message]})
        )
        await gate.reached()
        await app.backend.drain()
        assert b"The server is restarting." in (await posting).data
        assert (await server.http("GET", "/healthz")).status == 503


async def test_a_delete_does_not_wait_for_a_backup_and_is_finished_later(server, claude, tmp_path):
    claude.script("OK")
    await (await server.tab()).ask("Forget me")
    with contextlib.closing(sqlite3.connect(tmp_path / "chat.db")) as backup:
        backup.execute("BEGIN")
        backup.execute("SELECT * FROM records").fetchall()
        assert (await server.http("DELETE", "/conversations/c")).status == 204
        assert b"Forget" in on_disk(tmp_path)
    await eventually(lambda: b"Forget" not in on_disk(tmp_path))
