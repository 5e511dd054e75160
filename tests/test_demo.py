"""The demo, over its sockets. tests/browser/test_demo_page.py looks at its page."""

import json

import pytest
from support import serving
from websockets.asyncio.client import connect
from websockets.exceptions import InvalidStatus

from backstream.demo import demo_app
from backstream.demo.script import SCRIPTED_SUGGESTIONS, SUGGESTIONS
from backstream.testing import ToolUse


@pytest.fixture
async def demo(claude, monkeypatch):
    for name, value in claude.env.items():
        monkeypatch.setenv(name, value)
    with demo_app(pace=0) as app:
        async with serving(app) as server:
            yield server
    assert claude.requests == [], "With no model, the demo must not use the key that is set."


async def ask(server, text, approved=None):
    """The turn's outline, in a conversation of its own."""
    tab = await server.tab("")
    await tab.send(text)
    if approved is not None:
        question = await tab.until("activity", state="waiting")
        await tab.command("decide", id=question.id, approved=approved)
    assert (await tab.done()).reason == "complete"
    return tab.outline[1:-1]


async def test_every_suggestion_does_what_it_says(demo):
    london, cities, order, refund = SUGGESTIONS
    overload, code, slow = SCRIPTED_SUGGESTIONS
    _, status, answer = await ask(demo, london)
    assert status == "[done] Checking the weather in London"
    assert "London it is **14 °C**" in answer
    assert "sample data" in answer
    _, *statuses, answer = await ask(demo, cities)
    assert [status.split()[-1] for status in statuses] == ["Paris", "Tokyo", "Sydney"]
    assert "| Tokyo | 22 °C |" in answer
    assert (await ask(demo, order))[1:3] == ["[done] Looking up order 1042", "card order"]
    assert (await ask(demo, refund, approved=False))[-1] == "Nothing was refunded."
    assert "**$12.00** has now been refunded" in (await ask(demo, refund, approved=True))[-1]
    assert "**$24.00** has now been refunded" in (await ask(demo, refund, approved=True))[-1]
    assert "only $8.00 left" in (await ask(demo, refund, approved=True))[-1]
    assert "529 Overloaded" in (await ask(demo, overload))[-1]
    assert "```python" in (await ask(demo, code))[-1]
    assert "Refresh the page" in (await ask(demo, slow))[-1]


async def test_the_script_takes_questions_as_people_type_them(demo):
    for text, expected in {
        "whats the WEATHER like in new york today": "In New York it is **19 °C**",
        "Weather in Paris, France?": "In Paris it is **17 °C**",
        "Weather in Atlantis?": "There is no sample weather for Atlantis",
        "where's my order": "| 1043 | Rain boots | Packed | $79.00 |",
        "track #9999": "There is no order 9999",
        "Refund -5 on order 1041": "Give the amount in dollars and cents",
        "What is 2+2?": "I'm a script",
    }.items():
        assert expected in (await ask(demo, text))[-1]


async def test_the_raw_stream_has_a_guarded_route_of_its_own(demo):
    address = demo.url.replace("http", "ws") + "/demo/raw"
    with pytest.raises(InvalidStatus, match="403"):
        await connect(address, proxy=None, origin="https://example.com")
    async with connect(address, proxy=None, max_queue=None) as panel:
        tab = await demo.tab()
        await tab.ask(SUGGESTIONS[0])
        raw = [json.loads(await panel.recv())]
        while not raw[-1].get("results"):
            raw.append(json.loads(await panel.recv()))
    for private in ("get_weather", "input_json_delta", "wind_kmh"):
        assert private in str(raw)
        assert private not in str(tab.frames)


async def test_with_a_model_the_same_agent_talks_to_the_api(claude, monkeypatch):
    for name, value in claude.env.items():
        monkeypatch.setenv(name, value)
    claude.script(ToolUse("get_weather", {"city": "Tokyo"}), "Warm.")
    with demo_app("claude-opus-5-6", pace=0) as app:
        async with serving(app) as server:
            assert await ask(server, "Tokyo?") == ["[done] Checking the weather in Tokyo", "Warm."]
            assert b"scripted" not in (await server.http("GET", "/")).data
    assert claude.requests[-1].model == "claude-opus-5-6"
    assert json.loads(claude.requests[-1].tool_results[0].text)["celsius"] == 22
