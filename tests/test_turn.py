"""The main job: text streams, tools run out of sight, and a new request streams the answer."""

import asyncio
import threading

import pytest
from fastapi import FastAPI
from support import by_header, outline, serving, turn

from backstream import ConfigError, Context, Tool, ToolError
from backstream.testing import Gate, Reply, Thinking, ToolUse


@pytest.fixture
def cities(agent):
    asked = []

    @agent.tool(status="Checking the weather in {city}", read_only=True)
    def secret_weather(city: str, ctx: Context, key: str = "") -> dict:
        """Get the weather."""
        asked.append(city)
        ctx.progress("Asking the station")
        return {"celsius": 14, "station": "secret-station"}

    return asked


def weather(city="London", **options):
    return ToolUse("secret_weather", {"city": city, "key": "secret-key"}, **options)


async def test_the_five_steps_over_a_socket(agent, claude, store, cities):
    claude.script(
        Reply(Thinking("secret thought"), "Let me check.", weather()), "It is 14 °C and dry."
    )
    async with serving(agent.app(auth=by_header, store=store)) as server:
        tab = await server.tab()
        await tab.ask("Weather in London?")
        later = await server.tab()

    assert tab.outline == [
        "> Weather in London?",
        "[done] Thinking",
        "Let me check.",
        "[done] Checking the weather in London",
        "It is 14 °C and dry.",
        "<complete>",
    ]
    assert later.transcript.items == tab.transcript.items
    assert [event.type for event in tab.events[:4]] == ["hello", "synced", "user", "checkpoint"]
    assert "Asking the station" in [getattr(event, "progress", None) for event in tab.events]
    assert cities == ["London"]
    assert "secret" not in "".join(tab.frames + later.frames)
    first, second = claude.requests
    assert first.body["tool_choice"] == {"type": "auto"}
    assert "secret-station" in second.tool_results[0].text
    assert second.blocks("thinking")[0]["thinking"] == "secret thought"


async def test_text_and_the_status_line_do_not_wait_for_the_response(agent, claude, store, cities):
    in_text, in_call = Gate(), Gate()
    claude.script(Reply("Let me", in_text, " check.", weather(midway=in_call), chunk=50), "Dry.")
    async with serving(agent.app(auth=by_header, store=store)) as server:
        tab = await server.tab()
        await tab.send("Weather?")
        await tab.until("text", text="Let me")
        in_text.open()
        await tab.until("activity", state="running", label="Working")
        assert cities == []
        in_call.open()
        assert (await tab.done()).reason == "complete"


async def test_it_works_mounted_in_fastapi_with_no_lifespan(agent, claude, store, cities):
    claude.script(weather(), "Dry.")
    api = FastAPI()
    api.mount("/chat", agent.app(auth=by_header, store=store))
    async with serving(api, "/chat") as server:
        tab = await server.tab()
        await tab.ask("Weather?")
        assert (await server.http("GET", "/")).content_type == "text/html"
        assert (await server.http("GET", "/healthz")).status == 200
    assert tab.outline[-2:] == ["Dry.", "<complete>"]


async def test_stream_gives_the_same_events_and_keeps_the_conversation(agent, claude, cities):
    claude.script(Reply("Let me check.", weather()), "Dry.", "Yes.")
    events = [event async for event in agent.stream("Weather?", conversation="c")]
    second = await turn(agent, "Sure?", conversation="c")

    assert outline([events[0], events[-1]]) == ["> Weather?", "<complete>"]
    assert outline(second.items) == ["> Sure?", "Yes.", "<complete>"]
    assert len(claude.requests[-1].messages) == 5


async def test_calls_run_concurrently_and_answer_in_call_order(agent, claude):
    meeting, second_done = threading.Barrier(2, timeout=10), asyncio.Event()

    @agent.tool
    def meet(name: str) -> str:
        meeting.wait()
        return name

    @agent.tool
    async def slow() -> str:
        await second_done.wait()
        return "slow"

    @agent.tool
    async def quick() -> str:
        second_done.set()
        return "quick"

    calls = [ToolUse("meet", {"name": name}) for name in "ab"]
    claude.script(Reply(ToolUse("slow", ""), ToolUse("quick", {}), *calls), "Done.")
    await turn(agent)
    assert [it.text for it in claude.requests[1].tool_results] == ["slow", "quick", "a", "b"]


@pytest.mark.parametrize(
    ("call", "told"),
    [
        (ToolUse("missing", {}), "no tool named"),
        (ToolUse("divide", '{"by": 1'), "invalid JSON"),
        (ToolUse("divide", "[1]"), "not an object"),
        (ToolUse("divide", {"by": "many"}), "by"),
        (ToolUse("divide", {"by": 0}), "The tool failed."),
        (ToolUse("divide", {"by": -1}), "Must be positive"),
        (ToolUse("divide", {"by": -2}), "The tool failed."),
        (ToolUse("admin_only", {}), "no tool named"),
    ],
)
async def test_a_bad_call_becomes_an_error_result(agent, claude, call, told):
    @agent.tool
    def divide(by: int) -> float:
        if by == -2:
            raise SystemExit("postgres://secret")
        if by < 0:
            raise ToolError("Must be positive")
        return 1 / by

    @agent.tool(enabled=lambda ctx: ctx.user == "root")
    def admin_only() -> None:
        pytest.fail("it ran")

    claude.script(call, "Sorry.")
    transcript = await turn(agent)
    [result] = claude.requests[1].tool_results
    assert result.is_error
    assert told in result.text
    assert "secret" not in result.text
    assert outline(transcript.items)[1:] == ["[failed] Working", "Sorry.", "<complete>"]
    assert claude.requests[0].tool_names == ["divide"]


@pytest.mark.parametrize(
    ("stop_reason", "reason"),
    [
        ("max_tokens", "length"),
        ("model_context_window_exceeded", "length"),
        ("refusal", "refused"),
        ("from_the_future", "error"),
        ("end_turn", "complete"),
    ],
)
async def test_a_call_runs_only_after_tool_use(agent, claude, cities, stop_reason, reason):
    claude.script(Reply("Checking.", weather(), stop_reason=stop_reason), "Hello again.")
    done = (await turn(agent, conversation="c")).items[-1]
    assert (done.reason, bool(done.message)) == (reason, reason != "complete")
    assert cities == []
    assert (await turn(agent, conversation="c")).text == "Hello again."


@pytest.mark.parametrize("result", [None, "", " ", "x" * 10**6, object(), "\ud83d", b"\xff", [[]]])
async def test_no_result_breaks_the_turn(make_agent, claude, result):
    tool = Tool(name="odd", description="", input_schema={"type": "object"}, run=lambda *_: result)
    claude.script(ToolUse("odd", {}), "Fine.")
    assert (await turn(make_agent(tools=[tool]))).text == "Fine."
    assert 0 < len(claude.requests[1].tool_results[0].text) < 101_000


async def test_the_step_limit_ends_a_turn_that_can_be_continued(make_agent, claude):
    agent = make_agent(limits={"max_steps": 2})
    agent.tool(lambda: "again", name="loop")
    claude.script(ToolUse("loop", {}), ToolUse("loop", {}), "Finished.")
    assert (await turn(agent, conversation="c")).items[-1].reason == "limit"
    assert (await turn(agent, "Continue", conversation="c")).text == "Finished."


async def test_a_hidden_tool_leaves_no_event_but_a_paragraph_break(agent, claude):
    @agent.tool(status=False)
    def remember(ctx: Context) -> None:
        ctx.progress("Writing it down")

    claude.script(Reply("One.", ToolUse("remember", {})), "Two.")
    events = [event async for event in agent.stream("Hi")]
    assert "activity" not in [event.type for event in events]
    assert "".join(event.text for event in events if event.type == "text") == "One.\n\nTwo."


async def test_context_and_deps_reach_the_prompt_and_the_tools(make_agent, claude):
    agent = make_agent(system=lambda ctx: f"Serve {ctx.deps} in {ctx.message.context['zone']}.")

    @agent.tool
    async def who(ctx: Context) -> list:
        ctx.show("badge", {"name": ctx.user})
        return [ctx.user, ctx.conversation, ctx.deps, ctx.call_id]

    claude.script(ToolUse("who", {}, id="toolu_1"), "You.")
    transcript = await turn(
        agent,
        user="ada",
        conversation="c",
        deps=lambda user, conversation: f"{user}@{conversation}",
        context={"zone": "Europe/Oslo"},
    )
    assert claude.requests[0].system == "Serve ada@c in Europe/Oslo."
    assert claude.requests[1].tool_results[0].text == '["ada","c","ada@c","toolu_1"]'
    assert [item.data for item in transcript.items if item.type == "card"] == [{"name": "ada"}]


async def test_other_settings_pass_through(make_agent, claude):
    claude.script("Hi.")
    agent = make_agent(
        max_tokens=99, metadata={"user_id": "x"}, betas=["b-1"], extra_headers={"X-Team": "t"}
    )
    await turn(agent)
    [request] = claude.requests
    assert (request.body["max_tokens"], request.body["metadata"]) == (99, {"user_id": "x"})
    assert (request.headers["anthropic-beta"], request.headers["x-team"]) == ("b-1", "t")


@pytest.mark.parametrize(
    "settings",
    [
        {"model": ""},
        {"extra_body": {"messages": []}},
        {"system_prompt": "Be brief."},
        {"system": lambda: "Be brief."},
        {"temperature": object()},
        {"show_thinking": "all"},
        {"tools": [{"name": "x", "input_schema": {}}]},
        {"tools": [by_header, by_header]},
    ],
)
async def test_a_setting_that_cannot_work_is_refused_in_one_line(make_agent, settings):
    with pytest.raises(ConfigError) as caught:
        make_agent(**settings)
    assert "\n" not in str(caught.value)


async def test_a_missing_key_says_what_to_do(agent, monkeypatch, tmp_path):
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(ConfigError, match="set ANTHROPIC_API_KEY"):
        await turn(agent)
