"""The stand-in, as the official SDK sees it."""

import asyncio
import base64
import copy
import io
import json
import threading
from pathlib import Path

import aiohttp
import anthropic
import pytest
from PIL import Image

from backstream.testing import (
    EarlyEnd,
    FakeClaude,
    Gate,
    HTTPError,
    Ping,
    Raw,
    Reply,
    Reset,
    Stall,
    StreamError,
    Thinking,
    ToolUse,
    recording,
)

RECORDINGS = Path(__file__).parents[2] / "shared" / "recordings"
MODEL = "claude-sonnet-5-6"
CACHE = {"cache_control": {"type": "ephemeral"}}
TOOL = {"name": "look", "input_schema": {"type": "object"}}
SEARCH = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "q"}}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "s", "content": []}


def text(value):
    return {"type": "text", "text": value}


def user(*blocks):
    return {"role": "user", "content": [text(b) if isinstance(b, str) else b for b in blocks]}


def assistant(*blocks):
    return user(*blocks) | {"role": "assistant"}


def call(id="a", **fields):
    return {"type": "tool_use", "id": id, "name": "look", "input": {}} | fields


def result(id="a", **fields):
    return {"type": "tool_result", "tool_use_id": id, "content": "ok"} | fields


def image(width=1, media_type="image/png", padding=0):
    Image.new("1", (width, 1)).save(file := io.BytesIO(), "PNG")
    data = base64.b64encode(file.getvalue() + bytes(padding)).decode()
    return {"type": "image", "source": {"type": "base64", "media_type": media_type, "data": data}}


HI = user("Hi")


async def ask(claude, *messages, **params):
    async with claude.client(max_retries=0).beta.messages.stream(
        model=MODEL, max_tokens=100, messages=messages or [HI], **params
    ) as stream:
        return await stream.get_final_message()


async def answer(claude, *messages, **params):
    message = await ask(claude, *messages, **params)
    return assistant(*(block.to_dict() for block in message.content))


async def post(claude, *messages, version="2026-10-21", **params):
    """With no SDK, which would mend or refuse some of these bodies. Returns the body's chunks."""
    body = {"model": MODEL, "max_tokens": 100, "stream": True, "messages": messages or [HI]}
    data = io.BytesIO(json.dumps(body | params).encode())
    url, headers = f"{claude.url}/v1/messages", {"anthropic-version": version}
    async with aiohttp.request("POST", url, data=data, headers=headers) as response:
        return response.status, [chunk async for chunk, _ in response.content.iter_chunks()]


@pytest.fixture
def claude():
    with FakeClaude(respond=lambda request: "Fine.") as claude:
        yield claude


async def test_the_sdk_reads_every_kind_of_part(claude):
    citation = {"type": "web_search_result_location", "url": "u", "cited_text": "c"}
    cited = text("Cited.") | {"citations": [citation]}
    parts = [Thinking("Hm"), "Caf", Ping(2), "é 🙂", SEARCH, FOUND, cited]
    claude.script(Reply(*parts, ToolUse("look", {"é": [1]}, id="a"), chunk=3, seed=1))
    message = await ask(claude)
    thinking, *blocks = [block.to_dict() for block in message.content]
    assert thinking["thinking"] == "Hm"
    assert blocks == [text("Café 🙂"), SEARCH, FOUND, cited, call(input={"é": [1]})]
    assert message.stop_reason == "tool_use"
    assert message.usage.input_tokens > 0 and message.usage.output_tokens > 0


async def test_the_script_comes_first_then_respond():
    async def echo(request):
        return request.last_user_text.upper()

    async with FakeClaude("One", respond=echo) as claude:
        claude.script("Two")
        answers = [await answer(claude) for _ in range(3)]
    assert answers == [assistant("One"), assistant("Two"), assistant("HI")]


async def test_running_out_of_replies_is_not_retried():
    async with FakeClaude() as claude:
        with pytest.raises(anthropic.APIStatusError, match="no reply left for request 1"):
            await claude.client().messages.create(
                model=MODEL, max_tokens=1, messages=[HI], stream=True
            )
    assert len(claude.requests) == 1


async def test_an_assertion_in_respond_fails_the_test():
    def respond(request):
        assert request.last_user_text == "Bye", "the wrong words"

    with pytest.raises(AssertionError, match="the wrong words"), FakeClaude(respond=respond) as c:
        await post(c)


def test_a_wrong_reply_is_refused_when_it_is_scripted():
    with pytest.raises(TypeError, match="takes text, blocks and faults"):
        FakeClaude(["a", "b"])


async def test_a_request_shows_its_parts(claude):
    history = [user("Old"), user("New"), assistant(call(input={"x": 1}))]
    await ask(claude, *history, user(result(is_error=True)), system="Be brief.", tools=[TOOL])
    [request] = claude.requests
    assert (request.last_user_text, request.system) == ("New", "Be brief.")
    assert (request.tool_names, len(request.messages)) == (["look"], 3)
    [got] = request.tool_results
    assert (got.name, got.input, got.text, got.is_error) == ("look", {"x": 1}, "ok", True)


async def test_the_client_ignores_the_machines_settings(claude, monkeypatch):
    with FakeClaude() as elsewhere:
        for name in ("ANTHROPIC_BASE_URL", "HTTP_PROXY", "ALL_PROXY"):
            monkeypatch.setenv(name, elsewhere.url)
        monkeypatch.setenv("NO_PROXY", "")
        monkeypatch.setenv("no_proxy", "")
        monkeypatch.setenv("ANTHROPIC_API_KEY", "secret")
        monkeypatch.setenv("ANTHROPIC_CUSTOM_HEADERS", "X-Token: secret\nAuthorization: secret")
        await ask(claude)
    assert "secret" not in str(dict(claude.requests[0].headers))


async def test_a_gate_holds_the_stream_until_any_thread_opens_it(claude):
    claude.script(Reply("Before ", gate := Gate(), "after"))
    asking = asyncio.create_task(answer(claude))
    await gate.reached()
    assert claude.open_streams == 1 and not asking.done()
    threading.Thread(target=gate.open).start()
    assert await asking == assistant("Before after")


async def test_a_hang_up_closes_the_stream(claude):
    claude.script(Reply(ToolUse("look", {"x": 1}, midway=(gate := Gate()))))
    asking = asyncio.create_task(post(claude))
    await gate.reached()
    asking.cancel()
    await claude.idle()
    assert claude.open_streams == 0


async def test_leaving_the_block_ends_a_stall():
    gate = Gate()
    gate.open()
    async with FakeClaude(Reply("a", gate, Stall())) as claude:
        asking = asyncio.create_task(post(claude))
        await gate.reached()
    with pytest.raises(aiohttp.ClientError):
        await asking


async def test_faults(claude):
    limited = HTTPError(429, headers={"retry-after": "7"})
    cut = Reply(ToolUse("look", "12345678", midway=EarlyEnd()))
    claude.script(limited, Reply("a", StreamError()), Reply("a", Reset()), Reset(), cut)
    with pytest.raises(anthropic.RateLimitError) as failure:
        await ask(claude)
    assert failure.value.response.headers["retry-after"] == "7"
    with pytest.raises(anthropic.APIStatusError, match="overloaded_error"):
        await ask(claude)
    for _ in range(2):
        with pytest.raises(aiohttp.ClientError):
            await post(claude)
    status, chunks = await post(claude)
    assert status == 200 and b"".join(chunks).endswith(b'"partial_json":"1234"}}\n\n')


async def test_a_seed_splits_raw_bytes(claude):
    data = "data: é\n\n".encode() * 500
    claude.script(Raw(data, seed=1))
    _, chunks = await post(claude)
    assert b"".join(chunks) == data and len(chunks) > 5


async def test_a_request_that_extends_a_cached_one_reads_the_cache(claude):
    first = await ask(claude, HI, **CACHE)
    second = await ask(claude, HI, assistant("Fine."), HI, **CACHE)
    changed = await ask(claude, HI, assistant("Fine."), HI, system="New", **CACHE)
    assert second.usage.cache_read_input_tokens == first.usage.cache_creation_input_tokens > 0
    assert changed.usage.cache_read_input_tokens == 0


FROM_CODE = call(caller={"type": "code_execution_20250825", "tool_id": "s"})
SIGNED = {"type": "thinking", "thinking": "Hm", "signature": "recorded"}
BROKEN = [
    ("without `tool_result`", [HI, assistant(call()), HI], {}),
    ("without `tool_result`", [HI, assistant(call())], {}),
    ("without `tool_result`", [HI, assistant(call()), HI, user(result())], {}),
    ("immediately after: b", [HI, assistant(call(), call("b")), user(result())], {}),
    ("unexpected `tool_use_id`", [HI, user(result())], {}),
    ("unexpected `tool_use_id`", [HI, assistant(FOUND), HI], {}),
    ("single result", [HI, assistant(call()), user(result(), result())], {}),
    ("must be unique", [HI, *[assistant(call()), user(result())] * 2], {}),
    ("should match pattern", [HI, assistant(call("a:1")), user(result("a:1"))], {}),
    ("valid dictionary", [HI, assistant(call(input="{")), user(result())], {}),
    ("without a corresponding", [HI, assistant(SEARCH), HI], {}),
    ("without a corresponding", [HI, assistant(SEARCH, call()), user(result(), "Hi")], {}),
    ("container_id", [HI, assistant(SEARCH, FROM_CODE), user(result())], {}),
    ("non-empty content", [HI, assistant(), HI], {}),
    ("must be non-empty", [user("")], {}),
    ("non-whitespace", [HI, assistant(" ", call()), user(result())], {}),
    ("non-whitespace", [HI, assistant(call()), user(result(content=[text("\n")]))], {}),
    ("cannot be empty", [HI, assistant(call()), user(result(content="", is_error=True))], {}),
    ("type `text`", [HI, assistant(call()), user(result(content=[image()], is_error=True))], {}),
    ("Invalid `signature`", [HI, assistant(SIGNED | {"signature": ""}, "a"), HI], {}),
    ("final block", [HI, assistant("a", SIGNED), HI], {}),
    ("prefill", [HI, assistant("a")], {}),
    ("system message", [HI | {"role": "system"}, HI], {}),
    ("Extra inputs", [user(text("a") | {"parsed_output": None})], {}),
    ("Extra inputs", [HI], {"temperature": 1}),
    ("not valid JSON", [user("\ud83d")], {}),
    ("wrong type", [user({"text": "a"})], {}),
    ("maximum of 4", [user(*[text("a") | CACHE] * 4)], CACHE),
    ("8000 pixels", [user(image(8001))], {}),
    ("2000 pixels", [user(*[image(2001)] * 21)], {}),
    ("10 MB", [user(image(padding=8 << 20))], {}),
    ("does not match", [user(image(media_type="image/jpeg"))], {}),
    ("names must be unique", [HI], {"tools": [TOOL, TOOL]}),
    ("should match pattern", [HI], {"tools": [TOOL | {"name": "a.b"}]}),
    ("top level", [HI], {"tools": [TOOL | {"input_schema": {"anyOf": []}}]}),
    ("additionalProperties", [HI], {"tools": [TOOL | {"strict": True}]}),
]


@pytest.mark.parametrize(("why", "messages", "params"), BROKEN, ids=[case[0] for case in BROKEN])
async def test_a_broken_rule_is_a_400_and_takes_no_reply(claude, why, messages, params):
    claude.script("Kept")
    status, body = await post(claude, *messages, **params)
    [rejected] = claude.rejected
    assert status == 400 and why in rejected.why
    assert json.loads(b"".join(body))["error"]["message"] == rejected.why
    assert b"Kept" in b"".join((await post(claude))[1])


async def test_limits_and_a_rule_of_ones_own(claude):
    claude.window = 100
    claude.reject = lambda request: "No swearing" if "darn" in request.last_user_text else None
    statuses = [(await post(claude, user(words)))[0] for words in ("a" * 800, "darn", "a" * 2**25)]
    assert statuses == [400, 400, 413]
    assert claude.rejected[0].why == "prompt is too long: 203 tokens > 100 maximum"
    assert claude.rejected[1].why == "No swearing"


async def test_a_pause_may_be_sent_back_with_the_same_tools(claude):
    claude.script(
        Reply("So far", stop_reason="pause_turn"), Reply(SEARCH, stop_reason="pause_turn")
    )
    history = [HI, await answer(claude)]
    history.append(await answer(claude, *history))
    assert (await post(claude, *history))[0] == 200
    assert (await post(claude, *history, tools=[TOOL]))[0] == 400


async def test_thinking_is_bound_to_its_prefix(claude):
    history = [HI]
    for number in range(3):
        claude.script(Reply(Thinking(f"Thought {number}"), "Said"))
        history += [await answer(claude, *history, system="S"), user("More")]

    async def why(edit=lambda messages: None, **params):
        edit(messages := copy.deepcopy(history))
        await post(claude, *messages, **{"system": "S"} | params)
        return claude.requests[-1].why

    assert await why() is None
    assert await why(lambda m: m[0]["content"][0].update(CACHE), system=[text("S")]) is None
    assert await why(lambda m: m[1]["content"].pop(0)) is None
    assert await why(lambda m: m[5]["content"].pop(0)) is None
    assert "different conversation" in await why(lambda m: m[3]["content"].pop(0))
    assert "different conversation" in await why(lambda m: m[0]["content"][0].update(text="Ho"))
    assert "different conversation" in await why(system="Changed")
    assert "different conversation" in await why(tools=[TOOL])
    assert "cannot be modified" in await why(lambda m: m[1]["content"][0].update(thinking="x"))
    drop = {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "drop_block"}}
    assert await why(system="Changed", thinking=drop) is None


async def test_what_precedes_a_compaction_is_ignored(claude):
    claude.script(Reply({"type": "compaction", "content": "Summary"}, Thinking("Hm"), "Said"))
    compacted = await answer(claude, long := user("a" * 800))
    claude.window = 100
    assert (await post(claude, long, compacted, HI))[0] == 200
    assert (await post(claude, compacted, HI))[0] == 200


@pytest.mark.skipif(not RECORDINGS.exists(), reason="The recordings are not beside the checkout.")
async def test_the_rules_agree_with_the_api_on_recorded_requests(claude):
    requests = list(RECORDINGS.glob("*/*.request.json"))
    for path in requests:
        await post(claude, version="2023-06-01", **json.loads(path.read_bytes()))
    [orphan] = recording(RECORDINGS / "error-400-orphan-tool-result")
    assert len(claude.requests) == len(requests)
    assert [request.why for request in claude.rejected] == [orphan.body["error"]["message"]]
