"""Claude fails: take back what was shown, wait, and ask again, with no tool run twice."""

import email.utils
import time

import pytest
from support import by_header, outline, serving, turn

from backstream.testing import (
    EarlyEnd,
    HTTPError,
    Ping,
    Raw,
    Reply,
    Reset,
    Stall,
    StreamError,
    Thinking,
    ToolUse,
)


def with_refund(agent):
    refunds = []
    agent.tool(lambda: refunds.append(1), name="refund", status="Refunding")
    return refunds


PASSING = {
    "error event": Reply("It is re", StreamError()),
    "early end": Reply("It is re", EarlyEnd()),
    "reset": Reply("It is re", Reset()),
    "stall": Reply("It is re", Stall()),
    "in thinking": Thinking("Let me see", midway=EarlyEnd()),
    "in a call": ToolUse("refund", {"a": 1}, midway=StreamError("api_error")),
    "after a whole call": Reply(ToolUse("refund"), EarlyEnd()),
    "reset before headers": Reset(),
    "stall before headers": Stall(),
    "garbage": Raw(b"data: {oops\n\n"),
    "login page": Raw(b"<html>Sign in</html>"),
    "proxy's page": HTTPError(502, body=b"<html>Bad gateway</html>"),
    "lone surrogate": HTTPError(500, "\ud83d"),
    **{str(status): HTTPError(status) for status in (408, 429, 500, 529)},
}


@pytest.mark.parametrize("name", PASSING)
async def test_a_passing_failure_leaves_no_trace(make_agent, claude, name):
    agent = make_agent(limits={"stream_idle_s": 0.5} if "stall" in name else {})
    refunds = with_refund(agent)
    claude.script(Reply("One moment.", ToolUse("refund")), PASSING[name], "It is refunded.")
    assert outline((await turn(agent)).items) == [
        *("> Hi", "One moment.", "[done] Refunding", "It is refunded.", "<complete>")
    ]
    assert refunds == [1]
    assert claude.requests[1].body == claude.requests[2].body


async def test_pings_count_as_life(make_agent, claude):
    claude.script(Reply("Slow", Ping(16, every_s=0.05), " but sure."))
    assert (await turn(make_agent(limits={"stream_idle_s": 0.5}))).text == "Slow but sure."


async def test_it_waits_as_the_api_asks_and_says_so(agent, claude):
    asked_at = []

    def respond(request):
        asked_at.append(time.monotonic())
        return "Now." if asked_at[1:] else HTTPError(429, headers={"retry-after": "1"})

    claude.respond = respond
    events = [event async for event in agent.stream("Hi") if event.type != "checkpoint"]
    assert outline(events)[1:] == [
        *("[running] Claude is busy. Trying again shortly", "rewind", "Now.", "<complete>")
    ]
    assert asked_at[1] - asked_at[0] > 0.99


@pytest.mark.parametrize(
    "error",
    [
        *(HTTPError(status, "secret cause") for status in (401, 402, 403, 404)),
        HTTPError(400, "max_tokens: secret cause"),
        HTTPError(400, "Your credit balance is too low: secret cause"),
        HTTPError(429, "secret cause", details={"error_code": "enforced_spend_limit_reached"}),
        HTTPError(500, "secret cause", headers={"x-should-retry": "false"}),
        HTTPError(429, "secret cause", headers={"retry-after": "3600"}),
        HTTPError(429, "secret cause", headers={"retry-after-ms": "3600000"}),
        HTTPError(503, "secret cause", headers={"retry-after": email.utils.formatdate(4e9)}),
        Reply("It is", StreamError("permission_error", "secret cause")),
    ],
)
async def test_a_lasting_failure_ends_the_turn_at_once(agent, claude, caplog, error):
    claude.script("Hello.", error, "Back.")
    await turn(agent, conversation="c")
    events = [event async for event in agent.stream("Hi", conversation="c")]
    assert (events[-1].reason, len(claude.requests)) == ("error", 2)
    assert events[-1].message
    assert "secret" not in repr(events)
    assert "secret cause" in caplog.text
    assert "req_" in caplog.text
    assert (await turn(agent, conversation="c")).text == "Back."


async def test_retry_continues_a_turn_whose_attempts_ran_out(agent, claude, store):
    refunds = with_refund(agent)
    claude.script(ToolUse("refund"), *[Reply("It is re", StreamError())] * 5, "It is refunded.")
    async with serving(agent.app(auth=by_header, store=store)) as server:
        tab = await server.tab()
        done = await tab.ask("Refund", id="m")
        assert tab.outline == ["> Refund", "[done] Refunding", "<error>"]
        assert "not available" in done.message

        await tab.command("retry", turn="m")
        await tab.command("retry", turn="m")  # A double click.
        await tab.done()
        await tab.command("retry", turn="m")
        await tab.until("error", code="conflict")
        later = await server.tab()
    assert tab.outline == ["> Refund", "[done] Refunding", "It is refunded.", "<complete>"]
    assert later.transcript.items == tab.transcript.items
    assert refunds == [1]
    assert claude.requests[-1].body == claude.requests[1].body


async def test_retry_after_an_unexpected_end_is_no_prefill(agent, claude, store):
    claude.script(Reply("It is", stop_reason="server_timeout"), " dry.")
    async with serving(agent.app(auth=by_header, store=store)) as server:
        tab = await server.tab()
        await tab.ask("Weather?", id="m")
        await tab.command("retry", turn="m")
        await tab.done()
    assert tab.outline == ["> Weather?", "It is dry.", "<complete>"]
