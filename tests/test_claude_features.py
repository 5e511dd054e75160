"""Server tools, citations, thinking, files, MCP, long conversations and the fallback model."""

import io
import sys
from pathlib import Path

import pytest
from PIL import Image
from support import by_header, eventually, outline, serving, turn

from backstream import File, MCPServer, Refused, SearchResult, Transcript, files
from backstream.testing import HTTPError, Reply, Thinking, ToolUse

SEARCH = {"type": "web_search_20250305", "name": "web_search"}


@pytest.fixture(params=["stream", "socket"])
async def ask(request, store):
    """One turn through either interface. Gives its items, and checks that it kept its secrets."""

    async def by_stream(agent, text="Hi", files=None):
        events = [event async for event in agent.stream(text, files=files)]
        assert "secret" not in repr(events)
        transcript = Transcript()
        for event in events:
            transcript.apply(event)
        return transcript.items

    async def by_socket(agent, text="Hi", files=None):
        async with serving(agent.app(auth=by_header, store=store)) as server:
            uploads = [
                await server.http("POST", f"/conversations/c/files?name={name}", data=data)
                for name, data in (files or {}).items()
            ]
            tab = await server.tab()
            await tab.ask(text, attachments=[each.data["id"] for each in uploads])
            later = await server.tab()
        assert later.transcript.items == tab.transcript.items
        assert "secret" not in "".join(tab.frames + later.frames)
        return tab.transcript.items

    return by_stream if request.param == "stream" else by_socket


def server_call(name, content):
    call = {"type": "server_tool_use", "id": name, "name": name, "input": {"query": "secret"}}
    return call, {"type": f"{name}_tool_result", "tool_use_id": name, "content": content}


def cited(type, **citation):
    citation |= {"type": type, "cited_text": "secret passage"}
    return {"type": "text", "text": "A claim.", "citations": [citation, citation]}


def sources(items):
    return [(item.title, item.url) for item in items if item.type == "source"]


def picture(size=(8, 8), shade=0):
    Image.new("L", size, shade).save(png := io.BytesIO(), "PNG")
    return png.getvalue()


async def test_server_tools_are_activities_and_web_pages_are_sources(make_agent, claude, ask):
    document = {"type": "document", "title": "Terms", "source": {"data": "secret page"}}
    claude.script(
        Reply(
            *server_call("web_search", []),
            *server_call("code_execution", {"type": "code_execution_tool_result_error"}),
            *server_call("web_fetch", {"url": "https://example.com/terms", "content": document}),
            cited("web_search_result_location", title="News", url="https://example.com/news"),
            cited("web_search_result_location", title="Odd", url="javascript:alert(1)"),
            cited("char_location", document_title="Terms"),
        )
    )
    items = await ask(make_agent(tools=[SEARCH]))
    assert claude.requests[0].body["tools"] == [SEARCH]
    assert outline(items)[1:6] == [
        *("[done] Searching the web", "[failed] Running code", "[done] Reading a web page"),
        *("A claim.", "source"),
    ]
    assert sources(items) == [
        ("News", "https://example.com/news"),
        ("Odd", None),
        ("Terms", "https://example.com/terms"),
    ]


async def test_a_tools_sources_are_private_unless_it_says_so(agent, claude, ask):
    agent.tool(lambda: SearchResult("https://secret.example/", "secret", "Text"), name="wiki")
    agent.tool(lambda: File(b"Text", "secret.txt"), name="drive")
    page = SearchResult("https://example.com/help", "Help", "secret passage")
    agent.tool(lambda: page, name="help", show_sources=True)
    claude.script(
        Reply(ToolUse("wiki"), ToolUse("drive"), ToolUse("help")),
        Reply(
            cited("search_result_location", source="https://secret.example/", title="secret"),
            cited("char_location", document_title="secret.txt"),
            cited("search_result_location", source=page.source, title="Help"),
        ),
    )
    assert sources(await ask(agent)) == [("Help", "https://example.com/help")]


async def test_thinking_is_only_a_status_line_by_default(agent, claude, ask):
    claude.script(Reply(Thinking("secret"), "Yes."))
    assert outline(await ask(agent)) == ["> Hi", "[done] Thinking", "Yes.", "<complete>"]
    assert "thinking" not in claude.requests[0].body


@pytest.mark.parametrize(("show", "display"), [("summaries", "summarized"), ("updates", "updates")])
async def test_thinking_is_published_on_request(make_agent, claude, ask, show, display):
    claude.script(Reply(Thinking("Weighing both offers"), "Yes."))
    items = await ask(make_agent(show_thinking=show))
    assert [item.text for item in items if item.type == "thinking"] == ["Weighing both offers"]
    [request] = claude.requests
    assert request.body["thinking"] == {"type": "adaptive", "display": display}
    assert ("updates" in request.headers.get("anthropic-beta", "")) == (show == "updates")


async def test_attachments_reach_claude_and_can_be_cited(agent, claude, ask):
    attached = {"wide.jpg": picture((9000, 10)), "sales.csv": "café;12\r\n".encode("utf-16")}
    claude.script(cited("char_location", document_title="sales.csv"))
    items = await ask(agent, "", attached)
    image, document = claude.requests[0].messages[0]["content"]
    assert (image["type"], document["source"]["data"].strip()) == ("image", "café;12")
    assert [file.name for file in items[0].attachments] == list(attached)
    assert sources(items) == [("sales.csv", None)]


async def test_an_unreadable_file_never_enters_the_history(agent, claude):
    with pytest.raises(Refused, match=r"a\.png"):
        await turn(agent, conversation="c", files={"a.png": picture()[:40]})
    claude.script("Fine.")
    await turn(agent, conversation="c")
    assert len(claude.requests[0].messages[0]["content"]) == 1


async def test_attachments_are_not_encoded_for_each_request(agent, claude, store, monkeypatch):
    encoded, to_block = [], files.to_block
    monkeypatch.setattr(files, "to_block", lambda *it: encoded.append(it[0].id) or to_block(*it))
    agent.tool(lambda: "Looked.", name="look")
    claude.script(*[ToolUse("look"), "Grey."] * 3)
    async with serving(agent.app(auth=by_header, store=store)) as server:
        tab = await server.tab()
        for shade in range(3):
            path = "/conversations/c/files?name=a.png"
            file = (await server.http("POST", path, data=picture(shade=shade))).data
            await tab.ask("Look", attachments=[file["id"]])
    assert len(encoded) == len(claude.requests[-1].blocks("image")) == 3


async def test_an_mcp_tool_in_a_turn(make_agent, claude, store, tmp_path):
    notes = MCPServer(
        command=sys.executable,
        args=[Path(__file__).with_name("mcp_server.py"), tmp_path / "log"],
        status="Checking notes",
        options={"hang": {"read_only": True}, "echo": {"approve": "Echo?"}},
    )
    agent = make_agent(tools=[notes])
    claude.script(Reply(ToolUse("echo", {"text": "secret"}), ToolUse("picture")), "Fine.")
    claude.script(ToolUse("count"), ToolUse("hang"))
    async with serving(agent.app(auth=by_header, store=store)) as server:
        transcript = await turn(agent, approve=lambda question: question == "Echo?")
        tab = await server.tab()
        await tab.send("Count")
        await tab.until("activity", progress="25%")
        await tab.until("activity", progress="50%")
        await tab.command("stop")
        await tab.done()
        await eventually(lambda: "cancelled" in (tmp_path / "log").read_text())
    assert outline(transcript.items)[1:3] == ["[done] Checking notes"] * 2
    assert tab.outline[1:] == ["[done] Checking notes", "[stopped] Checking notes", "<stopped>"]
    echo, shown = claude.requests[1].tool_results
    assert "secret" in echo.text and "image" in [it["type"] for it in shown.block["content"]]
    assert "secret" not in str([transcript.items, tab.frames])


async def test_each_request_extends_the_last_so_that_the_cache_is_read(agent, claude, store):
    used = []
    agent.on_usage(lambda ctx, usage: used.append(usage))
    agent.tool(lambda: {"b": 1, "a": 2}, name="look")
    claude.script(*[Reply(Thinking("Hm"), ToolUse("look")), "Fine."] * 2)
    for _ in range(2):
        await turn(agent, conversation="c", store=store)
        await agent.aclose()
    cached = [it.cache_read_input_tokens + it.cache_creation_input_tokens for it in used]
    assert [it.cache_read_input_tokens for it in used] == [0, *cached[:-1]]
    assert cached[0] > 0


async def test_a_long_history_asks_for_compaction_and_keeps_it_private(agent, claude, ask):
    summary = {"type": "compaction", "content": "secret summary"}
    claude.script(Reply(summary, stop_reason="compaction"), "Fine.")
    assert outline(await ask(agent, "word " * 40_000))[1:] == ["Fine.", "<complete>"]
    for request in claude.requests:
        assert request.body["context_management"] == {"edits": [{"type": "compact_20260112"}]}
        assert "compact-2026-01-12" in request.headers["anthropic-beta"]
    assert claude.requests[1].blocks("compaction") == [summary]


async def test_without_compaction_old_turns_are_trimmed(make_agent, claude, store):
    agent = make_agent("claude-haiku-4-5")
    agent.tool(lambda: "Paid.", name="pay")
    claude.script(ToolUse("pay"))
    claude.respond, claude.window = lambda request: "Fine.", 1500
    async with serving(agent.app(auth=by_header, store=store)) as server:
        tab = await server.tab()
        assert {(await tab.ask(letter * 1600)).reason for letter in "abcde"} == {"complete"}
        assert (await server.tab()).outline.count("Fine.") == 5
    [refused], last = claude.rejected, claude.requests[-1]
    assert "too long" in refused.why and "context_management" not in last.body
    assert b"aaaa" not in last.raw and b"dddd" in last.raw and b"pay {}: done" in last.raw
    claude.requests.clear()


async def test_lasting_overload_moves_the_turn_to_the_fallback_model(make_agent, claude, ask):
    agent = make_agent("main", fallback_model="spare", limits={"max_attempts": 2})
    agent.tool(lambda: "Looked.", name="look")
    claude.script(HTTPError(529, "secret"), HTTPError(529), ToolUse("look"), "Fine.", "Back.")
    assert outline(await ask(agent)) == ["> Hi", "[done] Working", "Fine.", "<complete>"]
    await turn(agent)
    assert [it.model for it in claude.requests] == ["main", "main", "spare", "spare", "main"]


async def test_other_failures_do_not_use_the_fallback_model(make_agent, claude):
    agent = make_agent("main", fallback_model="spare", limits={"max_attempts": 2})
    claude.script(HTTPError(500), HTTPError(500))
    assert (await turn(agent)).items[-1].reason == "error"
    assert [it.model for it in claude.requests] == ["main", "main"]
