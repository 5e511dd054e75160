"""Random schedules of commands, faults and crashes, with the promises checked after each.

`BACKSTREAM_SCHEDULES` sets how many run, and `BACKSTREAM_SEED` the first seed. A seed fixes the
choices, and not the timing.
"""

import asyncio
import contextlib
import itertools
import logging
import os
import random
import re
import shutil
from collections import Counter

import msgspec
import pytest
from simulation import Life, failing_writes
from support import PATIENCE_S, outline

from backstream import BrowserTool, Context, Refused, ToolError
from backstream import events as e
from backstream.testing import (
    EarlyEnd,
    HTTPError,
    Reply,
    Reset,
    Stall,
    StreamError,
    Thinking,
    ToolUse,
)

SCHEDULES = int(os.environ.get("BACKSTREAM_SCHEDULES", 60))
FIRST_SEED = int(os.environ.get("BACKSTREAM_SEED", 0))
AT_ONCE = 4
LIMITS = {"max_viewer_backlog": 8, "sweep_s": 0.02, "max_attempts": 3, "store_outage_s": 0.1}
LIMITS |= {"max_commands_per_minute": 10**6, "drain_s": 0.01}

_decode = msgspec.json.Decoder(e.Event).decode
running = {}  # Schedules by their conversation's id, which tools and prompts carry.


def build(make_agent, **settings):
    async def act(n, ctx, counts=True):
        schedule = running.get(ctx.conversation)
        if not (schedule and ctx.deps.alive):
            return "secret"
        schedule.effects[n] += counts
        ctx.progress("Halfway")
        schedule.tool_began.set()
        await asyncio.sleep(schedule.random.choice([0, 0, 0.002, 0.02]))
        if n % 3 == 0:
            ctx.show("receipt", {"n": n})
        if n % 7 == 0:
            raise (ToolError if n % 2 else RuntimeError)("secret failure")
        return "secret result"

    def system(role):
        async def prompt(ctx):
            version = ctx.deps.path.stem[-1] if ctx.conversation[-1] in "13579" else ""
            return f"{ctx.conversation} {role} secret prompt {version}"  # A deploy changes it.

        return prompt

    helper = make_agent(name="helper", system=system("helper"), limits=LIMITS)
    tools = [
        {"type": "web_search_20250305", "name": "web_search"},
        BrowserTool(name="click", description="Click."),
        BrowserTool(name="peek", description="Peek.", read_only=True, status=False),
        helper.as_tool(name="secret_helper"),
    ]
    agent = make_agent(system=system("main"), tools=tools, limits=LIMITS, **settings)
    for each in (agent, helper):

        @each.tool(status="Reading", read_only=True)
        async def secret_read(n: int, key: str, ctx: Context):
            return await act(n, ctx, counts=False)

        @each.tool(status="Writing")
        async def secret_write(n: int, key: str, ctx: Context):
            return await act(n, ctx)

        @each.tool(status="Paying", approve="Pay {n}?")
        async def secret_pay(n: int, key: str, ctx: Context):
            if schedule := running.get(ctx.conversation):
                schedule.paid.add(n)
            return await act(n, ctx)

        @each.tool(status=False, idempotent=True)
        async def secret_hidden(n: int, key: str, ctx: Context):
            return await act(n, ctx, counts=False)

        @each.tool(status="Asking")
        async def secret_ask(n: int, key: str, ctx: Context):
            await act(n, ctx)
            return await ctx.ask("Which colour?")

    return agent


class Model:
    """Plays Claude for one schedule. Every word and every call's `n` is new."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.calm = False
        self._numbers = itertools.count(1)

    def reply(self, request):
        choose, chance = self.random.choice, self.random.random
        parts = [*self._answers_to_searches(request)]
        if self.calm:
            result = [ToolUse("final_result", {"value": 1})] * (
                "final_result" in request.tool_names
            )
            return Reply(*parts, self._words(), *result)
        if chance() < 0.15:
            too_long = HTTPError(400, "prompt is too long: secret")
            return choose(
                [*(HTTPError(it, "secret") for it in (400, 401, 403, 429, 529)), too_long]
            )
        parts += [Thinking("secret thought")] * (chance() < 0.3)
        parts += [choose([self._words(), self._words(), "\n", ""])]
        stop_reason = choose(
            [None] * 20 + ["max_tokens", "refusal", "model_context_window_exceeded"]
        )
        if "web_search" in request.tool_names and chance() < 0.15:
            id = f"srvtoolu_{self.random.getrandbits(64)}"
            parts += [{"type": "server_tool_use", "id": id, "name": "web_search"}]
            parts[-1]["input"] = {"query": "secret"}
            if chance() < 0.4:
                return Reply(*parts, stop_reason="pause_turn")
            parts += [_search_result(id), self._words()]
        if request.body["tool_choice"]["type"] != "none":
            names = [name for name in request.tool_names if name != "web_search"]
            parts += [self._call(choose(names)) for _ in range(choose([0, 0, 0, 1, 1, 2, 3]))]
        if chance() < 0.4:
            faults = [StreamError(message="secret"), EarlyEnd(), Reset(), *[Stall(0.02)] * 3]
            parts.insert(self.random.randint(0, len(parts)), choose(faults))
        return Reply(*parts, stop_reason=stop_reason, chunk=choose([4, 30, 30]))

    def _words(self):
        return "".join(f"w{next(self._numbers)}. " for _ in range(2))

    def _call(self, name):
        n = next(self._numbers)
        special = {"secret_helper": {"task": "secret task"}, "final_result": {"value": n}}
        input = special.get(name, {"n": n, "key": "secret key"} if "secret" in name else {"n": n})
        return ToolUse(name, '{"secret' if self.random.random() < 0.05 else input)

    def _answers_to_searches(self, request):
        answered = {block["tool_use_id"] for block in request.blocks("web_search_tool_result")}
        calls = [block["id"] for block in request.blocks("server_tool_use")]
        return [_search_result(id) for id in calls if id not in answered]


def _search_result(id):
    page = {"type": "web_search_result", "url": "https://example.com", "title": "secret"}
    return {"type": "web_search_tool_result", "tool_use_id": id, "content": [page]}


class Schedule:
    def __init__(self, seed, agent, folder):
        self.id = f"c{seed}"
        self.random = random.Random(seed)
        self.model = Model(seed)
        self.effects = Counter()
        self.paid, self.approved, self.maybe_withdrawn = set(), set(), set()
        self.heard = []  # By every tab, in every life.
        self.log = []
        self.tool_began = asyncio.Event()
        self._agent = agent
        self._paths = (folder / f"{n}.db" for n in itertools.count())
        self._ids = (f"m{n}" for n in itertools.count())
        self._sent = []

    async def play(self):
        self.life = await Life(self._agent, next(self._paths)).start()
        try:
            self.tabs = [self.life.tab(self.id) for _ in range(2)]
            await self.send()
            actions = [self.send] * 3 + [self.reply] * 8 + [self.reconnect] * 2 + [self.crash] * 2
            actions += [self.stop, self.resend, self.withdraw, self.change, self.retry]
            actions += [self.prompt, self.attach, self.lag, self.redeploy, self.outage]
            for action in self.random.choices(actions, k=14):
                await self.pass_time()
                self.tab = self.random.choice(self.tabs)
                self.log.append(action.__name__)
                await action()
            async with asyncio.timeout(PATIENCE_S):
                await self.come_to_rest()
                await self.check()
        finally:
            await self.life.crash()

    def read(self):
        before = len(self.heard)
        for tab in self.tabs:
            while not tab.socket.frames.empty():
                frame = tab.socket.frames.get_nowait()
                assert "secret" not in frame
                tab.events.append(event := _decode(frame))
                tab.transcript.apply(event)
                self.heard.append(event)
        return len(self.heard) - before

    async def pass_time(self):
        """For a few events, or until a tool begins, since that is when most can go wrong."""
        self.tool_began.clear()
        for _ in range(self.random.randint(0, 6)):
            await asyncio.sleep(0)
        wanted = self.random.choice([0, 1, 4, 10, 25]) - self.read()
        for _ in range(4):
            if wanted > 0 and not self.tool_began.is_set():
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self.tool_began.wait(), 0.008)
                wanted -= self.read()

    def pick(self, type, **fields):
        items = [item for item in self.tab.transcript.items if item.type == type]
        items = [it for it in items if all(getattr(it, k) == v for k, v in fields.items())]
        return self.random.choice(items[-2:]) if items else None

    # What can happen

    async def send(self, **fields):
        id = next(self._ids)
        self._sent.append({"id": id, "text": id, "steer": self.random.random() < 0.3} | fields)
        await self.random.choice(self.tabs).command("send", **self._sent[-1])

    async def resend(self):
        await self.tab.command("send", **self.random.choice(self._sent))

    async def attach(self):
        await self.send(attachments=[await self.life.upload(self.id, "notes.txt", b"Notes")])

    async def prompt(self):
        with contextlib.suppress(Refused):
            await self.life.app.conversations.send("ada", self.id, "secret news", label="News")

    async def stop(self):
        await self.tab.command("stop")

    async def withdraw(self):
        self.maybe_withdrawn.add(id := self._sent[-1]["id"])
        await self.tab.command("withdraw", id=id)

    async def change(self):
        if message := self.pick("user"):
            type = self.random.choice(["edit", "regenerate"])
            await self.tab.command(type, id=next(self._ids), turn=message.id, text="Rather this")

    async def retry(self):
        if message := self.pick("user"):
            await self.tab.command("retry", turn=message.id)

    async def reply(self):
        """Both tabs may answer one question."""
        if not (row := self.pick("activity", state="waiting")):
            if not self.model.calm and self.pick("done", reason="error"):
                await self.retry()
            return
        for tab in self.tabs[: self.random.randint(1, 2)]:
            yes = self.random.random() < 0.8
            if row.ask:
                value = {"value": f"tab {self.tabs.index(tab)}"} if yes else {"error": "No"}
                await tab.command("answer", id=row.ask.id, **value)
            else:
                self.approved |= {int(n) for n in re.findall(r"\d+", row.label) if yes}
                await tab.command("decide", id=row.id, approved=yes)

    async def reconnect(self):
        await self.tab.close()  # What it has not read is lost.
        self.tabs[self.tabs.index(self.tab)] = self.life.tab(self.id, self.tab.transcript)

    async def lag(self):
        self.tab.socket.reading.clear()

    async def outage(self):
        with failing_writes(self.life.path):
            await self.send()
            await asyncio.sleep(self.random.choice([0.005, 0.005, 0.2]))

    async def crash(self):
        self.read()
        await self.life.crash(copy=(path := next(self._paths)))
        self.life = await Life(self._agent, path).start()
        self.tabs = [self.life.tab(self.id, tab.transcript) for tab in self.tabs]

    async def redeploy(self):
        drain = asyncio.create_task(self.life.app.backend.drain())
        await asyncio.wait([drain], timeout=0.1)
        drain.cancel()
        await self.crash()

    # What must hold

    async def come_to_rest(self):
        """Whatever happened, the next message is answered."""
        self.model.calm = True
        for tab in self.tabs:
            self.tab = tab
            await self.reconnect()
        self.tab = self.tabs[0]
        for attempt in itertools.count():
            await self.tab.command("send", id=(last := f"last{attempt}"), text="Still there?")
            while not self.has_ended(self.tab, last):
                if any(event.type == "error" and event.id == last for event in self.tab.events):
                    break  # The store had not quite recovered.
                await self.reply()
                await asyncio.sleep(0.003)
                self.read()
            else:
                self.last = last
                return

    def has_ended(self, tab, id):
        items = tab.transcript.items
        at = next((i for i, it in enumerate(items) if it.type == "user" and it.id == id), None)
        return at is not None and "done" in [item.type for item in items[at:]]

    async def check(self):
        self.tabs.append(fresh := self.life.tab(self.id))
        while not all(self.has_ended(tab, self.last) for tab in self.tabs):
            await asyncio.sleep(0.001)
            self.read()
        items = fresh.transcript.items
        assert items[-1].reason == "complete"

        for tab in self.tabs:  # All viewers agree, and nothing is shown twice or left open.
            assert (tab.transcript.items, tab.transcript.queue) == (items, {})
        words = re.findall(r"w\d+\.", fresh.transcript.text)
        assert len(words) == len(set(words))
        assert not [line for line in outline(items) if line.startswith(("[running", "[waiting"))]
        turns = [it.type for it in items if it.type in ("user", "done") and not _steered(it)]
        assert turns == ["user", "done"] * (len(turns) // 2)

        begun = [event.id for event in fresh.events if event.type == "user"]
        acknowledged = {event.id for event in self.heard if event.type in ("user", "queued")}
        assert len(begun) == len(set(begun))
        assert acknowledged - self.maybe_withdrawn <= set(begun)

        assert max(self.effects.values(), default=0) <= 1
        assert self.paid <= self.approved
        asks = [event.ask for event in self.heard if event.type == "activity" and event.ask]
        runners = {(ask.input["n"], ask.runner) for ask in asks if ask.runner}
        assert len(runners) == len(dict(runners))


def _steered(item):
    return getattr(item, "steered", False)


class Surprises(logging.Handler):
    """Tracebacks that no schedule asked for."""

    def __init__(self):
        super().__init__()
        self.found = []

    def emit(self, record):
        if record.exc_info and "secret failure" not in str(record.exc_info[1]):
            self.found.append(self.format(record))


@pytest.mark.timeout(120 + SCHEDULES)
async def test_the_promises_hold_in_any_schedule(make_agent, claude, tmp_path, monkeypatch):
    def respond(request):
        schedule = running.get(request.system.split()[0])
        return schedule.model.reply(request) if schedule else "Too late."

    claude.respond = respond
    agents = [build(make_agent, **settings) for settings in ({}, {}, {"output": int})]
    seeds = iter(range(FIRST_SEED, FIRST_SEED + SCHEDULES))
    seen, surprises = Counter(), Surprises()
    for name in ("backstream", "asyncio"):
        monkeypatch.setattr(logging.getLogger(name), "handlers", [surprises])
        monkeypatch.setattr(logging.getLogger(name), "propagate", False)

    async def play():
        for seed in seeds:
            (folder := tmp_path / str(seed)).mkdir()
            schedule = Schedule(seed, agents[seed % len(agents)], folder)
            running[schedule.id] = schedule
            try:
                await schedule.play()
                # The stand-in has held every request to the history rules.
                assert [(it.why, it.system, it.messages) for it in claude.rejected] == []
                assert surprises.found == []
            except Exception as error:
                error.add_note(f"Seed {seed}, stores in {folder}: {schedule.log}")
                error.add_note(str([outline(tab.transcript.items) for tab in schedule.tabs]))
                raise
            del claude.requests[:-50], running[schedule.id]
            seen.update(
                {getattr(it, "state", getattr(it, "reason", it.type)) for it in schedule.heard}
            )
            shutil.rmtree(folder)

    keeper = await Life(agents[0], tmp_path / "keeper.db").start()  # Keeps the clients open.
    async with asyncio.TaskGroup() as group:
        for _ in range(AT_ONCE):
            group.create_task(play())
    await keeper.crash()
    print(f"Schedules in which each was seen: {dict(seen)}")
    assert {"complete", "stopped", "waiting", "rewind", "queued", "card"} <= seen.keys()
