"""Each feature survives `kill -9`.

Starting a process is slow, so all share one crash. Each scenario brings a conversation of its own
to its worst moment, yields its tab, and gets back that tab, resumed on the restarted server.
"""

import asyncio
import contextlib
import copy
import io
import os
import sys
from collections import deque

from PIL import Image
from support import serving_process

from backstream.testing import Gate, Reply, Thinking, ToolUse

SCENARIOS = []


def scenario(function):
    SCENARIOS.append(function)
    return function


class Stage:
    """One scenario's share of Claude, which tells conversations apart by their first words."""

    def __init__(self, name, stages, folder):
        self.name = name
        self.requests = []
        self.replies = deque()
        self.delegate = ToolUse("billing", {"task": name})
        self._folder = folder
        stages[name] = self

    def script(self, *replies):
        self.replies += replies

    async def tab(self, **options):
        server = copy.copy(self.server)
        server.url += "/counter" * (self.name == "output")
        return await server.tab(self.name, **options)

    async def begin(self, *replies, **fields):
        self.script(*replies)
        tab = await self.tab()
        await tab.send(self.name, id="first", **fields)
        return tab

    def lines(self, file):
        return (self._folder / file).read_text().split()

    @property
    def payments(self):
        return self.lines("payments").count(self.name)

    @property
    def result(self):
        return self.requests[-1].tool_results[0].text


async def finish(tab):
    """Recovery does not wait for a tab, so the turn may be over."""
    if tab.transcript.items[-1].type != "done":
        await tab.done()
    return tab.outline[1:]


async def waiting(tab):
    return (await tab.until("activity", state="waiting")).ask


@scenario
async def mcp(stage):
    tab = await stage.begin(ToolUse("hang"), "Not sure.")
    await tab.until("activity", progress="50%")
    tab = yield tab
    assert await finish(tab) == ["[unknown] Working", "Not sure.", "<complete>"]
    assert stage.lines("mcp-log").count("hang") == 1


@scenario
async def search_and_thinking(stage):
    call = {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {"query": "q"}}
    found = {"type": "web_search_tool_result", "tool_use_id": "s1", "content": []}
    page = {"type": "web_search_result_location", "url": "https://example.com/", "title": "Page"}
    answer = (found, {"type": "text", "text": "Cited.", "citations": [page]})
    paused = Reply(Thinking("Hm"), call, stop_reason="pause_turn")
    tab = await stage.begin(paused, Reply(*answer, Gate()), Reply(*answer))
    await tab.until("source")
    tab = yield tab
    assert await finish(tab) == [
        *("[done] Thinking", "thinking", "[done] Searching the web"),
        *("Cited.", "source", "<complete>"),
    ]
    assert stage.requests[-1].raw == stage.requests[-2].raw


@scenario
async def attachment(stage):
    Image.new("RGB", (8, 8)).save(png := io.BytesIO(), "PNG")
    path = "/conversations/attachment/files?name=a.png"
    file = (await stage.server.http("POST", path, data=png.getvalue())).data
    tab = await stage.begin(Reply("Bl", Gate()), "Black.", attachments=[file["id"]])
    await tab.until("text")
    tab = yield tab
    assert await finish(tab) == ["Black.", "<complete>"]
    assert stage.requests[-1].blocks("image") == stage.requests[0].blocks("image") != []


@scenario
async def regenerate(stage):
    tab = await stage.begin(ToolUse("pay"), "Paid.", Reply("Lost", Gate()), ToolUse("pay"), "No.")
    await tab.done()
    await tab.command("regenerate", id="again", turn="first")
    await tab.until("text")
    tab = yield tab
    if "waiting" not in tab.outline[-1]:
        await waiting(tab)
    await tab.command("decide", id=tab.transcript.items[-1].id, approved=False)
    await tab.done()
    assert (tab.transcript.items[0].id, stage.payments) == ("again", 1)


@scenario
async def steer_and_withdraw(stage):
    tab = await stage.begin(Reply("Lost", Gate()), "Both.")
    await tab.until("text")
    await tab.send("Never mind", id="gone")
    await tab.command("withdraw", id="gone")
    await tab.send("In euros", steer=True)
    await tab.until("queued", text="In euros")
    tab = yield tab
    assert await finish(tab) == ["> In euros", "Both.", "<complete>"]
    assert not tab.transcript.queue


@scenario
async def ask(stage):
    tab = await stage.begin(ToolUse("colour"), "Fine.")
    await tab.command("answer", id=(await waiting(tab)).id, value="red")
    second = await waiting(tab)
    tab = yield tab
    await tab.command("answer", id=second.id, value="blue")
    assert (await finish(tab))[:3] == ["[done] Working", "[done] Outside?", "[done] Inside?"]
    assert stage.result == "red and blue"


@scenario
async def ask_with_effects(stage):
    tab = await stage.begin(ToolUse("paint"), "Not sure.")
    await waiting(tab)
    tab = yield tab
    assert (await finish(tab))[:2] == ["[unknown] Working", "[stopped] Outside?"]


@scenario
async def browser(stage):
    tab = await stage.begin(ToolUse("cart"), "Added.")
    await tab.command("answer", id=(await waiting(tab)).id, value="this tab")
    run = await waiting(tab)
    tab = yield tab
    assert tab.transcript.items[-1].ask == run
    await tab.command("answer", id=run.id, value="1 item")
    assert await finish(tab) == ["[done] Working", "Added.", "<complete>"]
    assert stage.result == "1 item"


@scenario
async def sub_agent_after_an_effect(stage):
    lost = Reply(gate := Gate())
    tab = await stage.begin(stage.delegate, ToolUse("pay"), lost, "Report", "Done.")
    await gate.reached()
    tab = yield tab
    assert await finish(tab) == ["[done] Working", "Done.", "<complete>"]
    assert (stage.result, stage.payments) == ("Report", 1)


@scenario
async def sub_agent_during_an_effect(stage):
    tab = await stage.begin(stage.delegate, ToolUse("pay", {"hang": True}), "Report", "Not sure.")
    await tab.until("activity", progress="Working: Paying")
    tab = yield tab
    assert await finish(tab) == ["[unknown] Working", "Not sure.", "<complete>"]
    assert stage.payments == 1


@scenario
async def sub_agent_approval(stage):
    tab = await stage.begin(stage.delegate, ToolUse("pay_more"), "Report", "Done.")
    row = await tab.until("activity", state="waiting")
    tab = yield tab
    await tab.command("decide", id=row.id, approved=True)
    assert await finish(tab) == ["[done] Working", "[done] Pay more?", "Done.", "<complete>"]
    assert stage.payments == 1


@scenario
async def server_turn(stage):
    stage.script(Reply("Lost", Gate()), "Ready.")
    tab = await stage.tab()
    await stage.server.http("POST", "/jobs/7")
    await tab.until("text")
    tab = yield tab
    assert (await stage.server.http("POST", "/jobs/7")).status == 200
    await finish(tab)
    assert (tab.outline, tab.transcript.queue) == (["> Job", "Ready.", "<complete>"], {})


@scenario
async def output(stage):
    lost = ToolUse("final_result", {"value": 6}, midway=(gate := Gate()))
    tab = await stage.begin(lost, ToolUse("final_result", {"value": 7}))
    await gate.reached()
    await tab.until("checkpoint")
    tab = yield tab
    assert await finish(tab) == ["card output", "<complete>"]
    assert tab.transcript.items[1].data == 7


async def test_every_feature_survives_a_crash(claude, tmp_path):
    stages = {}
    plays = {each.__name__: each(Stage(each.__name__, stages, tmp_path)) for each in SCENARIOS}

    def respond(request):
        [stage] = [stages[it["text"]] for it in request.blocks("text") if it["text"] in stages]
        stage.requests.append(request)
        return stage.replies.popleft()

    async def before(name):
        stages[name].server = server
        return name, await anext(plays[name])

    async def after(name, old):
        stage = stages[name]
        stage.server = server
        tab = await stage.tab(transcript=old.transcript)
        with contextlib.suppress(StopAsyncIteration):
            await plays[name].asend(tab)
        assert (await stage.tab()).transcript.items == tab.transcript.items, name
        assert not stage.replies, name

    claude.respond = respond
    env = claude.env | {"PYTHONPATH": os.pathsep.join(sys.path)}
    async with serving_process(tmp_path, "features_app:api", env) as server:
        tabs = await asyncio.gather(*map(before, plays))
    async with serving_process(tmp_path, "features_app:api", env) as server:
        await asyncio.gather(*(after(*each) for each in tabs))
