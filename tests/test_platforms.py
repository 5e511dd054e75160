"""Other ways to reach Claude, and other servers that speak its API."""

import asyncio
import json

import anthropic
import pytest
from support import turn

from backstream import Agent, Limits
from backstream.testing import (
    EarlyEnd,
    FakeClaude,
    HTTPError,
    Raw,
    Reply,
    StreamError,
    Thinking,
    ToolUse,
)

# Each has a dummy credential, so that none looks for a real one.
AWS = {"aws_region": "us-east-1", "aws_access_key": "dummy", "aws_secret_key": "dummy"}
PLATFORMS = {
    "bedrock": (
        lambda url: anthropic.AsyncAnthropicBedrock(base_url=url, **AWS),
        "us.anthropic.claude-sonnet-5-6",
        "/model/us.anthropic.claude-sonnet-5-6/invoke-with-response-stream",
    ),
    "mantle": (
        lambda url: anthropic.AsyncAnthropicBedrockMantle(base_url=f"{url}/anthropic", **AWS),
        "anthropic.claude-sonnet-5-6",
        "/anthropic/v1/messages",
    ),
    "vertex": (
        lambda url: anthropic.AsyncAnthropicVertex(
            base_url=f"{url}/v1", region="global", project_id="shop", access_token="dummy"
        ),
        "claude-sonnet-5-6",
        "/v1/projects/shop/locations/global/publishers/anthropic/models/"
        "claude-sonnet-5-6:streamRawPredict",
    ),
    "foundry": (
        lambda url: anthropic.AsyncAnthropicFoundry(base_url=f"{url}/anthropic/", api_key="dummy"),
        "my-deployment",
        "/anthropic/v1/messages",
    ),
}
platforms = pytest.mark.parametrize("platform", PLATFORMS)


def weather_agent(model, client, **limits):
    agent = Agent(model, client=client, limits=Limits(retry_base_s=0.001, **limits))
    calls = []

    @agent.tool
    def weather(city: str = "here") -> str:
        """Get the weather."""
        calls.append(city)
        return "14 °C"

    return agent, calls


async def turn_on(platform, *replies):
    make_client, model, _ = PLATFORMS[platform]
    async with FakeClaude(*replies) as claude:
        agent, calls = weather_agent(model, make_client(claude.url))
        transcript = await turn(agent)
    assert [request.why for request in claude.rejected] == []
    return transcript, calls, claude.requests


@platforms
async def test_a_tool_turn_in_the_platforms_own_framing(platform):
    transcript, calls, requests = await turn_on(
        platform,
        Reply(Thinking("Hm"), "Checking. ", ToolUse("weather", {"city": "Zürich"}), seed=1),
        Reply("It is 14 °C.", seed=2),
    )
    assert transcript.text == "Checking. It is 14 °C."
    assert (calls, transcript.items[-1].reason) == (["Zürich"], "complete")
    assert [request.path for request in requests] == [PLATFORMS[platform][2]] * 2
    assert requests[1].tool_results[0].text == "14 °C"
    assert b'"cache_control"' in requests[1].raw
    assert "dummy" in str(dict(requests[1].headers))


@platforms
@pytest.mark.parametrize(
    "failures",
    [
        [Reply("Lost", StreamError(type)) for type in ("overloaded_error", "rate_limit_error")],
        [Reply("Lost", StreamError(type)) for type in ("api_error", "timeout_error")],
        [Reply(ToolUse("weather"), EarlyEnd()), HTTPError(429), HTTPError(503)],
    ],
)
async def test_passing_failures_are_retried_and_leave_no_trace(platform, failures):
    transcript, calls, _ = await turn_on(platform, *failures, "Whole")
    assert [item.type for item in transcript.items] == ["user", "text", "done"]
    assert (transcript.text, calls, transcript.items[-1].reason) == ("Whole", [], "complete")


@platforms
async def test_a_refused_credential_ends_the_turn_at_once(platform):
    transcript, _, requests = await turn_on(platform, HTTPError(403, "role/secret may not"))
    assert (transcript.items[-1].reason, len(requests)) == ("error", 1)
    assert "secret" not in str(transcript.items)


async def test_bedrock_trims_a_history_that_is_too_long(tmp_path):
    make_client, model, _ = PLATFORMS["bedrock"]
    too_long = HTTPError(400, "Input is too long for requested model.")
    where = {"conversation": "c", "store": f"sqlite:///{tmp_path}/chat.db"}

    def respond(request):
        return too_long if len(request.raw) > 5000 else "Fine."

    async with FakeClaude(respond=respond) as claude:
        agent, _ = weather_agent(model, make_client(claude.url))
        for letter in "abc":
            events = [event async for event in agent.stream(letter * 2000, **where)]
            assert [event.reason for event in events if event.type == "done"] == ["complete"]


def sse(*events):
    start = {"type": "message_start", "message": {"content": [], "usage": {"input_tokens": 5}}}
    events = [start, *events, {"type": "message_stop"}]
    return "".join(f"event: {e['type']}\ndata: {json.dumps(e)}\n\n" for e in events).encode()


def start(index, **block):
    return {"type": "content_block_start", "index": index, "content_block": block}


def delta(index, **fields):
    return {"type": "content_block_delta", "index": index, "delta": fields}


def ending(blocks, stop_reason):
    stops = [{"type": "content_block_stop", "index": index} for index in range(blocks)]
    return [*stops, {"type": "message_delta", "delta": {"stop_reason": stop_reason}}]


async def test_overlapping_blocks_no_input_and_an_empty_signature():
    """llama.cpp's server closes no block until the end."""
    first = sse(
        start(0, type="thinking", thinking=""),
        delta(0, type="thinking_delta", thinking="Hm"),
        start(1, type="text", text=""),
        delta(1, type="text_delta", text="Checking. "),
        start(2, type="tool_use", id="a", name="weather"),
        delta(2, type="input_json_delta", partial_json='{"city":'),
        start(3, type="tool_use", id="b", name="weather"),
        delta(2, type="input_json_delta", partial_json='"Oslo"}'),
        delta(0, type="signature_delta", signature=""),
        *ending(4, "tool_use"),
    )
    async with FakeClaude(Raw(first, seed=1), "Cold.") as claude:
        agent, calls = weather_agent("local-model", claude.client())
        transcript = await turn(agent)
    assert (transcript.text, sorted(calls)) == ("Checking. Cold.", ["Oslo", "here"])
    assert [result.input for result in claude.requests[-1].tool_results] == [{"city": "Oslo"}, {}]
    assert not claude.rejected


async def test_a_server_that_closes_kept_alive_connections(monkeypatch):
    """It promises keep-alive, then hangs up on the second request, as llama.cpp's server can."""
    bodies = [
        sse(start(0, type="tool_use", id="a", name="weather"), *ending(1, "tool_use")),
        sse(start(0, type="text", text="Cold."), *ending(1, "end_turn")),
    ]

    async def answer_once(reader, writer):
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
        await reader.readexactly(int(head.split(b"content-length:")[1].split()[0]))
        body = bodies.pop(0)
        writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%s" % (len(body), body))
        if bodies:
            await reader.read(1)
        writer.close()

    async with await asyncio.start_server(answer_once, "127.0.0.1", 0) as server:
        port = server.sockets[0].getsockname()[1]
        monkeypatch.setenv("ANTHROPIC_BASE_URL", f"http://127.0.0.1:{port}")
        monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy")
        agent, calls = weather_agent("local-model", None)
        transcript = await turn(agent)
    assert [item.type for item in transcript.items] == ["user", "activity", "text", "done"]
    assert (transcript.text, calls) == ("Cold.", ["here"])
