"""Turns, as a person drives them from the page."""

import asyncio
import datetime
import json
import re
from typing import Literal

import pytest
from playwright.async_api import expect
from pydantic import BaseModel, Field
from support import serving_process

from backstream import BrowserTool, Context, Page
from backstream.testing import Gate, HTTPError, Reply, StreamError, Thinking, ToolUse

pytestmark = pytest.mark.asyncio(loop_scope="module")


async def test_a_tool_turn_shows_its_status_and_nothing_private(site):
    agent, release = site.agent(), asyncio.Event()

    @agent.tool(status="Checking {city}")
    async def secret_tool(city: str, key: str, ctx: Context) -> str:
        """Look up the weather."""
        ctx.progress("Asking the station")
        await release.wait()
        ctx.show("forecast", {"high_c": 14, "dry": True})
        return "secret result"

    call = ToolUse("secret_tool", {"city": "Leeds", "key": "secret key"})
    site.claude.script(Reply("One moment.", call), "It is **14**.")
    tab = await site.chat(agent, page=Page(suggestions=["Weather?"]))
    await tab.button("Weather?").click()
    await expect(tab.activities).to_have_text(
        [re.compile(r"Checking Leeds\s+Running\s+0:\d\d\s+Asking the station")]
    )
    await expect(tab.button("Send")).to_have_count(0)
    announced = tab.page.locator(".announcer")
    release.set()
    await expect(announced).to_contain_text("Assistant: One moment. It is 14.")
    await tab.shows("One moment.", "It is 14.")
    await expect(tab.activities).to_have_text(["Checking Leeds Done"])
    await expect(tab.page.locator(".card :is(dt, dd)")).to_have_text(["High c", "14", "Dry", "Yes"])
    assert "secret" not in await tab.page.locator(".frame").inner_html()


async def test_a_refresh_and_a_second_tab_carry_on_mid_answer(site):
    gate = Gate()
    site.claude.script(Reply("First half,", gate, " second half."))
    tab = await site.chat()
    await tab.say("Hello")
    await tab.shows("First half,")
    await tab.box.fill("A draft")
    await tab.page.reload()
    other = await site.tab(tab.page.url)
    for each in (tab, other):
        await each.shows("First half,")
    gate.open()
    for each in (tab, other):
        await each.shows("First half, second half.")
        await expect(each.messages).to_have_text(["Hello"])
    await expect(tab.box).to_have_value("A draft")
    assert len(site.claude.requests) == 1


async def test_a_crash_loses_neither_the_answer_nor_what_was_typed_meanwhile(site, tmp_path):
    site.claude.script(Reply("A lost start", Gate()), "The answer.", "The second answer.")
    (tmp_path / "plain.py").write_text(
        "from backstream import Agent\napp = Agent('claude-sonnet-5-6').app(auth='local')"
    )
    async with serving_process(tmp_path, "plain:app", {}) as server:
        tab = await site.tab(server.url)
        await tab.say("One")
        await tab.shows("A lost start")
    await expect(tab.page.get_by_role("status")).to_have_text("Reconnecting…")
    await tab.say("Two")
    async with serving_process(tmp_path, "plain:app", {}, "--port", server.url.split(":")[-1]):
        await tab.shows("The answer.", "The second answer.")
        await expect(tab.messages).to_have_text(["One", "Two"])
        await expect(tab.page.get_by_role("status")).to_have_text("")


async def test_stop_keeps_the_text_so_far(site):
    site.claude.script(Reply("So far", Gate()), Reply("Again", Gate()))
    tab = await site.chat()
    await tab.say("Go")
    await tab.shows("So far")
    await tab.button("Stop").click()
    await tab.ended()
    await tab.say("More")
    await tab.shows("So far", "Again")
    await tab.box.press("Escape")
    await expect(tab.page.locator(".end")).to_have_text(["Stopped", "Stopped"])
    await tab.shows("So far", "Again")


async def test_an_approval_counts_once_and_stays_visible(site):
    agent, refunds = site.agent(), []

    @agent.tool(status="Refunding", approve="Refund {amount}?")
    def refund(amount: int) -> None:
        """Refund."""
        refunds.append(amount)

    site.claude.script(
        ToolUse("refund", {"amount": 5}), "Refunded.", ToolUse("refund", {"amount": 9}), "Fine."
    )
    tab = await site.chat(agent)
    await tab.say("Refund")
    await expect(tab.page.get_by_role("group", name="Refund 5?")).to_be_visible()
    await tab.box.fill("Typing would end the turn, so this neither queues nor steers")
    await expect(tab.button("Send")).to_be_enabled()
    await expect(tab.button("Add to this answer")).to_have_count(0)
    other = await site.tab(tab.page.url)
    await other.button("Approve").dblclick()
    await tab.ended()
    await tab.say("Again")
    await tab.button("Approve").dispatch_event("click", {"detail": 2})  # Meant for another button.
    await tab.button("Deny").click()
    await other.shows("Refunded.", "Fine.")
    await expect(other.activities).to_have_text(
        ["Refunding Done Approved Refund 5?", "Refund 9? Denied"]
    )
    assert refunds == [5]


async def test_an_overload_rewinds_and_a_failure_can_be_retried(site):
    gate = Gate()
    site.claude.script(
        Reply("False start", gate, StreamError("overloaded_error")), HTTPError(529), "The answer."
    )
    tab = await site.chat(site.agent(max_attempts=2))
    await tab.say("Go")
    await tab.shows("False start")
    gate.open()
    await tab.button("Try again").click()
    await tab.shows("The answer.")
    await tab.ended()
    await expect(tab.page.locator(".banner")).to_have_count(0)


async def test_messages_queue_steer_and_come_back(site):
    agent, release = site.agent(), asyncio.Event()

    @agent.tool
    async def wait() -> None:
        """Wait."""
        await release.wait()

    site.claude.script(ToolUse("wait", {}), "First.", "Second.")
    tab = await site.chat(agent)
    await tab.say("Begin")
    await expect(tab.activities).to_have_count(1)
    await tab.say("Oops")
    await tab.button("Take back").click()
    await expect(tab.box).to_have_value("Oops")
    await tab.box.fill("In French")
    await tab.button("Add to this answer").click()
    await tab.say("Later")
    await expect(tab.button("Take back")).to_have_count(2)
    release.set()
    await tab.shows("First.", "Second.")
    await expect(tab.page.locator(".turn").first.locator(".bubble")).to_have_text(
        ["Begin", "In French"]
    )
    await expect(tab.messages).to_have_text(["Begin", "In French", "Later"])


async def test_edit_and_regenerate(site):
    site.claude.script("One.", "Two.", "Edited.", "Regenerated.")
    tab = await site.chat()
    for count, text in enumerate(["First", "Second"], 1):
        await tab.say(text)
        await tab.ended(count)
    await tab.button("Edit message").first.click()
    editor = tab.page.get_by_role("textbox", name="Edit message")
    await expect(editor).to_be_focused()
    await editor.fill("")
    await editor.press("Enter")
    await expect(tab.alert).to_have_text("The message is empty.")
    await editor.fill("Changed")
    await editor.press("Enter")
    await tab.shows("Edited.")
    await expect(tab.alert).to_have_count(0)
    await tab.button("Regenerate").click()
    await tab.shows("Regenerated.")
    await expect(tab.messages).to_have_text(["Changed"])


async def test_thinking_sources_and_a_turn_from_the_server_look_the_same_on_replay(site):
    def cited(text, url):
        citation = {"type": "web_search_result_location", "url": url, "title": "Atlas"}
        return {"type": "text", "text": text, "citations": [citation]}

    thought = Thinking("**Plan**\n\nLook it up.")
    fact, unsafe = cited("- Leeds is wet", "https://www.example.com/a"), "javascript:alert(1)"
    site.claude.script(Reply(thought, fact, ", and ", cited("cold", unsafe)), "It is ready.")
    tab = await site.chat(site.agent(show_thinking="summaries"))
    await tab.say("Leeds?")
    await tab.ended()
    id = tab.page.url.split("=")[-1]
    await site.app.conversations.send("local", id, "A private prompt", label="Export finished")
    for _ in ("live", "replayed"):
        await tab.shows("Leeds is wet example.com, and cold Atlas", "It is ready.")
        await expect(tab.log.get_by_role("link")).to_have_attribute("href", re.compile("com/a$"))
        await expect(tab.activities).to_have_text([re.compile(r"Thinking\s*Look it up.")])
        await tab.activities.click()
        await expect(tab.log.locator("strong")).to_be_visible()
        await expect(tab.button("Jump to latest")).to_have_count(0)
        await expect(tab.page.locator(".divider")).to_have_text("Export finished")
        await expect(tab.messages).to_have_text(["Leeds?"])
        await tab.page.reload()


async def test_a_conversation_deleted_elsewhere_empties_and_can_be_used_again(site):
    site.claude.script(Reply("Old", Gate()), "New.")
    tab = await site.chat()
    await tab.say("One")
    await tab.shows("Old")
    await site.app.conversations.delete_user("local")
    await expect(tab.page.get_by_text("Your chats will appear here.")).to_be_visible()
    await expect(tab.messages).to_have_count(0)
    await tab.say("Two")
    await tab.shows("New.")


class Delivery(BaseModel):
    street: str = Field(min_length=3)
    floor: int | None = None
    weight: float
    day: datetime.date
    speed: Literal["slow", "fast"] = "slow"
    size: Literal[1, 2, 3, 4, 5]
    extras: list[Literal["wrap", "card"]]
    signed: bool


async def test_questions_become_forms(site):
    agent, answers = site.agent(), []

    @agent.tool
    async def interview(ctx: Context) -> None:
        """Ask."""
        answers.append(await ctx.ask("Name?"))
        answers.append(await ctx.ask("Gift?", bool))
        answers.append(await ctx.ask("Where?", Delivery))
        answers.append(await ctx.ask("Colour?", Literal["red", "blue"]))

    site.claude.script(ToolUse("interview", {}), "Thanks.")
    tab = await site.chat(agent)
    field = tab.page.get_by_label
    await tab.say("Go")
    await tab.page.get_by_role("textbox", name="Name?").fill("007")
    await tab.page.keyboard.press("Enter")
    await tab.button("No").click()
    await field("Street").fill("x")
    await field("Weight").fill("1.5")
    await field("Day").fill("2027-02-03")
    await field("Size").select_option(label="4")
    await field("card").check()
    await field("Yes").check()
    await tab.button("Submit").click()
    await expect(tab.log.get_by_role("alert")).to_contain_text("does not fit")
    assert await tab.violations() == []
    await field("Street").fill("High Street")
    await tab.button("Submit").click()
    await expect(tab.button("blue")).to_be_visible()
    await tab.button("Skip").click()
    await tab.shows("Thanks.")
    day = datetime.date(2027, 2, 3)
    assert answers == [
        "007",
        False,
        Delivery(street="High Street", weight=1.5, day=day, size=4, extras=["card"], signed=True),
    ]
    assert site.claude.requests[-1].tool_results[0].is_error


ADD_TOOL = """() => {
  window.runs = [];
  document.querySelector("backstream-chat").tools = {
    add({n}) { runs.push(n); if (!n) throw new Error("Nothing to add"); return n + 1; },
  };
}"""


async def test_a_browser_tool_runs_in_one_tab(site):
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}}
    add = BrowserTool(name="add", description="Add one.", input_schema=schema, result=int)
    site.claude.script("Hello.", Reply(ToolUse("add", {"n": 4}), ToolUse("add", {"n": 0})), "Five.")
    tab = await site.chat(site.agent([add]))
    await tab.say("Hi")
    await tab.ended()
    tabs = [tab, await site.tab(tab.page.url)]
    for each in tabs:
        await each.shows("Hello.")
        await each.page.evaluate(ADD_TOOL)
    await tab.say("Add")
    await tab.shows("Hello.", "Five.")
    assert sorted([n for each in tabs for n in await each.page.evaluate("runs")]) == [0, 4]
    good, bad = site.claude.requests[-1].tool_results
    assert json.loads(good.text) == 5
    assert bad.is_error
    assert "Nothing to add" in bad.text


async def test_a_refused_or_unsent_message_returns_to_the_box(site):
    tab = await site.chat(site.agent(max_frame_bytes=1000))
    await tab.say("x" * 2000)
    await expect(tab.alert).to_contain_text("too long")
    await expect(tab.box).to_have_value("x" * 2000)

    deaf = True

    def relay(route):
        server = route.connect_to_server()
        route.on_message(lambda frame: None if deaf else server.send(frame))

    await tab.page.route_web_socket(re.compile("/ws"), relay)
    await tab.page.reload()
    await tab.say("Never arrived")
    await expect(tab.page.locator(".unsent")).to_contain_text("Never arrived")
    deaf = False
    await tab.page.reload()
    await expect(tab.box).to_have_value("Never arrived")
    assert site.claude.requests == []


async def test_the_servers_notice_of_a_delay_shows_until_the_turn_moves_on(site):
    gate, routes = Gate(), []
    site.claude.script(Reply("Held", gate))
    tab = await site.chat()
    await tab.page.route_web_socket(
        re.compile("/ws"), lambda route: routes.append((route, route.connect_to_server()))
    )
    await tab.page.reload()
    await tab.say("Go")
    await tab.shows("Held")
    routes[-1][0].send(json.dumps({"type": "error", "code": "busy", "message": "Saving is slow."}))
    await expect(tab.page.get_by_role("status")).to_have_text("Saving is slow.")
    gate.open()
    await expect(tab.page.get_by_role("status")).to_have_text("")
