"""`examples/support.py` and `examples/research.py`, used as a person would use them."""

import copy
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from support import serving

from backstream.testing import Reply, ToolUse

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
async def shop(make_agent, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with serving(runpy.run_path(str(EXAMPLES / "support.py"))["api"]) as server:
        yield server


async def post(shop, path, headers=None, **form):
    return await shop.http("POST", path, headers=headers or {}, data=form, allow_redirects=False)


async def sign_in(shop, path, email):
    response = await post(shop, path, email=email, password="correct horse")
    return {"cookie": f"session={response.cookies['session'].value}"}


async def open_chat(shop, headers, **options):
    chat = copy.copy(shop)
    chat.url += "/chat"
    return await chat.tab(headers=headers, **options)


async def test_support_lets_in_only_who_is_signed_in(shop):
    assert b"password" in (await shop.http("GET", "/")).data
    assert await (await open_chat(shop, {}, sync=False)).close_code() == 4401
    await sign_in(shop, "/signup", "ada@example.com")
    for path, email, status in [
        ("/signup", "ada@example.com", 409),
        ("/login", "ada@example.com", 401),
        ("/login", "nobody@example.com", 401),
    ]:
        refused = await post(shop, path, email=email, password="another one")
        assert (refused.status, refused.cookies) == (status, {})

    ada = await sign_in(shop, "/login", " Ada@Example.com")
    assert (await post(shop, "/logout", ada | {"sec-fetch-site": "cross-site"})).status == 403
    assert b"<backstream-chat" in (await shop.http("GET", "/", headers=ada)).data
    await open_chat(shop, ada)
    await post(shop, "/logout", ada)
    assert await (await open_chat(shop, ada, sync=False)).close_code() == 4401


async def test_support_refunds_only_what_the_customer_paid(shop, claude):
    async def refund(tab, euros):
        claude.script(ToolUse("refund", {"order_id": 1, "euros": euros}), "Fine.")
        await tab.send("Refund order 1")
        row = await tab.until("activity", state="waiting", label=f"Refund €{euros:.2f} on order 1?")
        await tab.command("decide", id=row.id, approved=True)
        await tab.done()
        return not claude.requests[-1].tool_results[0].is_error

    ada = await open_chat(shop, await sign_in(shop, "/signup", "ada@example.com"))
    eve = await open_chat(shop, await sign_in(shop, "/signup", "eve@example.com"))
    assert [await refund(eve, 5), await refund(ada, 40), await refund(ada, 20)] == [
        False,
        True,
        False,
    ]
    claude.script(ToolUse("list_orders"), "Fine.")
    await ada.ask("What is left?")
    assert json.loads(claude.requests[-1].tool_results[0].text) == [
        {"id": 1, "item": "Raincoat", "paid": 59.9, "refundable": 19.9}
    ]


def test_research_searches_through_its_sub_agent_and_keeps_a_note(claude, tmp_path):
    page = {"type": "web_search_result_location", "url": "https://example.com/", "title": "Lakes"}
    claude.script(
        ToolUse("searcher", {"task": "The depth of Baikal"}),
        Reply(
            {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {"query": "q"}},
            {"type": "web_search_tool_result", "tool_use_id": "s1", "content": []},
            {"type": "text", "text": "1,642 m.", "citations": [page]},
        ),
        ToolUse("notes_save", {"title": "Baikal", "text": "1,642 m deep"}),
        ToolUse("notes_search", {"word": "baikal"}),
        "It is 1,642 m deep.",
    )
    ended = subprocess.run(
        [sys.executable, EXAMPLES / "research.py", "How deep is Baikal?"],
        input="y\n",
        cwd=tmp_path,
        env=os.environ | claude.env,
        capture_output=True,
        text=True,
    )
    assert ended.returncode == 0, ended.stderr
    assert "(Searching the web)" in ended.stderr
    assert "Save this as “Baikal”?" in ended.stdout
    assert ended.stdout.strip().endswith("It is 1,642 m deep.")
    _, searcher, found, _, last = claude.requests
    assert searcher.tool_names == ["web_search", "web_fetch"]
    assert "Lakes https://example.com/" in found.tool_results[0].text
    assert last.tool_results[0].text == "# Baikal\n1,642 m deep"
