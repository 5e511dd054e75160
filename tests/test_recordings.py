"""Recorded API traffic, split at random bytes, from Claude's socket to the client's.

What is expected comes from the message that the official SDK builds from the same bytes.
"""

import json
import re
from pathlib import Path

import pytest
from starlette.routing import Mount, Router
from support import by_header, serving

from backstream import Tool
from backstream.testing import recording

FOLDER = Path(__file__).parents[2] / "shared" / "recordings"
CASES = sorted(path.parent.name for path in FOLDER.glob("*/source.json"))
ERRORS = [case for case in CASES if (FOLDER / case / "1.error.json").exists()]
pytestmark = pytest.mark.skipif(not CASES, reason="../shared/recordings is absent")

ENDINGS = {
    "end_turn": "complete",
    "stop_sequence": "complete",
    "max_tokens": "length",
    "refusal": "refused",
}
LABELS = {
    "web_search": "Searching the web",
    "web_fetch": "Reading a web page",
    "code_execution": "Running code",
    "bash_code_execution": "Running code",
    "text_editor_code_execution": "Running code",
    "tool_search_tool_bm25": "Finding the right tool",
}


def messages_of(case):
    paths = sorted((FOLDER / case).glob("*.message.json"), key=lambda p: int(p.name.split(".")[0]))
    return [json.loads(path.read_bytes()) for path in paths]


def blocks(messages, kinds=".*"):
    return [
        block
        for message in messages
        for block in message["content"]
        if re.fullmatch(kinds, block["type"])
    ]


def strings(value):
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings(item)
    elif isinstance(value, str):
        yield value


def without_nulls(value):
    """The SDK adds some that the stream did not have."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def of_type(tab, type):
    return [item for item in tab.transcript.items if item.type == type]


@pytest.mark.parametrize("case", [case for case in CASES if case not in ERRORS])
async def test_a_recording(make_agent, claude, store, case):
    messages, calls = messages_of(case), []
    kept = [message for message in messages if message["stop_reason"] != "refusal"]
    endings = [ENDINGS[it["stop_reason"]] for it in messages if it["stop_reason"] in ENDINGS]

    def tool(name):
        def run(arguments, ctx):
            calls.append((ctx.call_id, name, arguments))
            return f"secret result of {ctx.call_id}"

        return Tool(name=name, description="secret", input_schema={"type": "object"}, run=run)

    names = sorted({block["name"] for block in blocks(messages, "tool_use")})
    agent = make_agent(system="secret prompt", tools=map(tool, names))
    claude.script(*recording(FOLDER / case, seed=CASES.index(case)), "Next.")
    app = agent.app(auth=by_header, store=store)
    async with serving(Router([Mount("", app)])) as server:
        async with app.lifespan():
            tab = await server.tab()
            assert [(await tab.ask("Go")).reason for _ in endings] == endings
            await tab.close()
        assert len(claude.requests) == len(messages)
        async with app.lifespan():  # The replay and the next request now come from the store.
            later = await server.tab()
            assert later.transcript.items == tab.transcript.items
            assert (await later.ask("And then?")).reason == "complete"
            await later.close()

    # The same text.
    assert tab.transcript.text == "".join(block["text"] for block in blocks(kept, "text"))

    # The right calls, once each, and each result under its call's id.
    asking = [message for message in messages if message["stop_reason"] == "tool_use"]
    wanted = [(it["id"], it["name"], it["input"]) for it in blocks(asking, "tool_use")]
    assert sorted(calls) == sorted(wanted)
    results = [result for request in claude.requests for result in request.tool_results]
    assert [(result.id, result.text) for result in results if not result.is_error] == [
        (id, f"secret result of {id}") for id, *_ in wanted
    ]

    # A settled status line for each step, and each cited web page as a source.
    steps = blocks(kept, ".*(tool_use|thinking)")
    assert [row.label for row in of_type(tab, "activity")] == [
        LABELS.get(step["name"], "Working") if "name" in step else "Thinking" for step in steps
    ]
    assert {row.state for row in of_type(tab, "activity")} <= {"done", "failed"}
    cited = [it for block in blocks(kept, "text") for it in block.get("citations") or ()]
    pages = {(it["title"], it["url"]) for it in cited if "url" in it}
    assert {(it.title, it.url) for it in of_type(tab, "source") if it.url} == pages

    # Nothing private: the text is Claude's own, and no other frame has a string of a hidden block.
    frames = [json.loads(frame) for frame in tab.frames + later.frames]
    said = "".join(block["text"] for block in blocks(messages, "text")) + "Next."
    assert all(frame["text"] in said for frame in frames if frame["type"] == "text")
    others = "\n".join(strings([it for it in frames if it["type"] not in ("text", "source")]))
    hidden = {text for text in strings(blocks(messages, "(?!text$).*")) if len(text) > 5}
    assert [text for text in hidden | {"secret"} if text in others] == []

    # A valid next request, which the stand-in checks, with Claude's blocks intact.
    history = blocks(kept)
    for block in history:
        if block["type"] == "tool_use" and block not in blocks(asking):
            block["input"] = {}  # It was cut off, and the SDK made up the rest.
    history = [block for block in history if block["type"] != "text" or block["text"].strip()]
    sent = [it for it in claude.requests[-1].messages if it["role"] == "assistant"]
    assert without_nulls(blocks(sent)) == without_nulls(history)


@pytest.mark.parametrize("case", ERRORS)
async def test_a_recorded_error(agent, claude, store, case):
    [error] = recording(FOLDER / case)
    claude.respond = lambda request: error
    async with serving(agent.app(auth=by_header, store=store)) as server:
        tab = await server.tab()
        await tab.ask("Go")
        assert len(claude.requests) == (agent.limits.max_attempts if error.status == 429 else 1)
        claude.respond = lambda request: "Next."
        await tab.ask("And then?")
        later = await server.tab()

    assert tab.outline == ["> Go", "<error>", "> And then?", "Next.", "<complete>"]
    assert later.transcript.items == tab.transcript.items
    wire = "".join(tab.frames + later.frames)
    assert [text for text in strings(error.body["error"]) if text[:30] in wire] == []
