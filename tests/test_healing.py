"""Whatever happened in one turn, the next message works."""

import io

import pytest
from PIL import Image
from support import by_header, outline, serving, turn

from backstream import File, ToolError
from backstream.testing import HTTPError, Reply, Thinking, ToolUse


@pytest.fixture
def say(agent, claude):
    """One more turn of one conversation. Rejected requests are what these tests are about."""
    claude.respond = lambda request: "Fine."

    async def say(text="Hi", **options):
        return outline((await turn(agent, text, conversation="c", **options)).items)[1:]

    yield say
    claude.requests.clear()


FINE = ["Fine.", "<complete>"]


def png(size):
    Image.new("RGB", size).save(data := io.BytesIO(), "PNG")
    return data.getvalue()


@pytest.mark.parametrize(
    "reply",
    [
        Reply(),
        Reply("\n"),
        Reply(Thinking("Only thought")),
        Reply("\ud83d"),
        Reply(" ", ToolUse("fail")),
        Reply(ToolUse("tall")),
        Reply(ToolUse("fail", id="same"), ToolUse("fail", id="same"), ToolUse("fail", id="a.b")),
        Reply({"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {}}),
    ],
)
async def test_odd_output_needs_no_repair(agent, claude, say, reply):
    @agent.tool
    def fail() -> None:
        raise ToolError("")

    agent.tool(lambda: File(png((10, 9000)), "tall.png"), name="tall")
    claude.script(reply)
    assert (await say("Hi \ud83d"))[-1] == "<complete>"
    assert await say() == FINE
    assert claude.rejected == []


async def test_a_changed_prompt_and_tool_list_apply_from_the_next_turn(make_agent, claude, store):
    old, new = make_agent(system="Old"), make_agent(system="New")
    old.tool(lambda: "Dry", name="gone")
    claude.script(Reply(Thinking("A"), ToolUse("gone")), Reply(Thinking("B"), "Dry."))
    claude.script(Reply(Thinking("C"), "Yes."), "Still.")
    for agent in (old, new, new):
        await turn(agent, conversation="c", store=store)
        await agent.aclose()
    last = claude.requests[-1]
    assert (last.system, last.tool_names) == ("New", [])
    assert [block["thinking"] for block in last.blocks("thinking")] == ["C"]
    assert len(last.messages) == 7


async def test_a_full_window_is_trimmed_and_the_transcript_is_not(agent, claude, store):
    refunds = []
    agent.tool(lambda order: refunds.append(order), name="refund")
    agent.tool(lambda: "line\n" * 400, name="read", read_only=True)
    claude.window = 3000
    claude.script(ToolUse("refund", {"order": "1042"}), "Refunded.")
    claude.respond = lambda it: Reply(
        Thinking("Hm"), "Read." if it.tool_results else ToolUse("read")
    )
    async with serving(agent.app(auth=by_header, store=store)) as server:
        tab = await server.tab()
        for number in range(12):
            assert (await tab.ask(f"Message {number}")).reason == "complete"
    async with serving(agent.app(auth=by_header, store=store)) as server:
        before = claude.requests[-1].messages
        claude.window = None
        await (tab := await server.tab()).ask("After a restart")

    assert claude.requests[-2].messages[: len(before)] == before  # The trim was journalled.
    assert sum(line.startswith(">") for line in tab.outline) == 13
    assert b"Message 0" not in claude.requests[-1].raw
    assert b"1042" in claude.requests[-1].raw  # A note of the effect stays.
    assert 0 < len(claude.rejected) < 6
    assert all("too long" in request.why for request in claude.rejected)
    claude.requests.clear()


async def test_a_message_too_long_for_the_window_costs_no_context(claude, say):
    claude.window = 1000
    await say("Remember 1042")
    assert await say("x" * 8000) == ["<error>"]
    assert await say() == FINE
    assert b"Remember 1042" in claude.requests[-1].raw


async def test_a_result_too_long_for_the_window_is_left_out(agent, claude, say):
    agent.tool(lambda: "line\n" * 30_000, name="read")
    claude.window = 1000
    claude.script(ToolUse("read"))
    assert await say() == ["[done] Working", *FINE]
    assert "left out" in claude.requests[-1].tool_results[0].text


@pytest.mark.parametrize(
    "first",
    [
        Reply(Thinking("POISON"), "So."),
        Reply({"type": "future", "words": "POISON"}, "So."),
        Reply({"type": "text", "text": "So.", "citations": [{"title": "POISON"}]}),
        Reply("POISON"),
        ToolUse("echo", {"words": "poison"}),  # In its result.
        ToolUse("echo", {"words": "POISON"}),
    ],
)
async def test_a_rule_that_nobody_foresaw_costs_only_the_part_at_fault(agent, claude, say, first):
    ran = []
    agent.tool(lambda words: ran.append(1) or words.upper(), name="echo")
    claude.reject = lambda request: "messages.1: no" if b"POISON" in request.raw else None
    await say("Remember 1042")
    claude.script(first)
    assert (await say())[-1] == "<complete>"
    assert await say() == FINE
    rejections = len(claude.rejected)
    assert await say() == FINE
    assert len(claude.rejected) == rejections > 0
    assert b"Remember 1042" in claude.requests[-1].raw
    assert (b"echo" in str(claude.requests[-1].messages).encode()) == bool(ran)


async def test_a_rejected_message_fails_alone(claude, say):
    claude.reject = lambda request: "no: \ud83d" if b"POISON" in request.raw else None
    await say("Remember 1042")
    assert await say("POISON") == ["<error>"]
    assert await say() == FINE
    assert b"Remember 1042" in claude.requests[-1].raw


async def test_a_rule_that_changes_reaches_what_was_once_accepted(claude, say):
    for text in ("POISON", "Two", "Three", "Four", "Remember 1042"):
        await say(text)
    claude.reject = lambda request: "no" if b"POISON" in request.raw else None
    assert await say() == FINE
    assert b"Remember 1042" in claude.requests[-1].raw


async def test_a_file_that_the_api_cannot_read_is_left_out(claude, say):
    await say(files={"good.txt": b"Good"})
    claude.reject = lambda request: "Could not process image" if request.blocks("image") else None
    assert await say("Look", files={"bad.png": png((5, 5))}) == FINE
    assert len(claude.requests[-1].blocks("document")) == 1
    assert b"bad.png was left out" in claude.requests[-1].raw


@pytest.mark.parametrize("status", [400, 401, 413])
async def test_a_bad_deploy_costs_no_context(claude, say, status):
    claude.script(Reply(Thinking("Hm"), "Noted."))
    await say("Remember 1042")
    claude.respond = lambda request: HTTPError(status)
    assert await say() == ["<error>"]
    claude.respond = lambda request: "Fine."
    assert await say() == FINE
    assert [len(it["content"]) for it in claude.requests[-1].messages] == [1, 2, 2]


async def test_a_refused_turn_is_left_out_but_not_its_effects(agent, claude, say):
    agent.tool(lambda: "POISON", name="refund")
    claude.script("Noted.", ToolUse("refund"), Reply("Well", stop_reason="refusal"))
    await say("Remember 1042")
    assert await say("POISON") == ["[done] Working", "<refused>"]
    assert await say() == FINE
    history = str(claude.requests[-1].messages)
    assert ("1042" in history, "refund" in history, "POISON" in history) == (True, True, False)


@pytest.mark.parametrize("failure", [HTTPError(500), Reply(stop_reason="refusal")])
async def test_what_was_never_answered_cannot_fail_every_later_turn(claude, say, failure):
    await say("Remember 1042")
    claude.respond = lambda request: failure if b"POISON" in request.raw else "Fine."
    claude.script(HTTPError(401))
    await say("POISON")
    await say()
    assert await say() == FINE
    assert b"Remember 1042" in claude.requests[-1].raw


async def test_an_outage_costs_no_context(claude, say):
    claude.script(*[HTTPError(500)] * 11, *[HTTPError(529)] * 5)
    assert [await say(text) for text in ("One", "Two", "Three")] == [["<error>"]] * 3
    assert await say() == FINE
    assert len(claude.requests[-1].blocks("text")) == 4


async def test_each_request_extends_the_one_before(agent, claude, say):
    agent.tool(lambda: "Dry", name="look")
    claude.script(Reply(Thinking("Hm"), ToolUse("look")))
    await say()
    await say()
    for before, after in zip(claude.requests, claude.requests[1:], strict=False):
        assert after.raw.startswith(before.raw[:-2])
