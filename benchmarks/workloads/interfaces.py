"""The other ways to run Backstream, beside `backstream serve` on SQLite."""

import runpy
import subprocess
import sys
import time
from contextlib import AsyncExitStack

from bench import Bench, Load, p99_ms, together
from clients import Reply
from install import ROOT
from processes import (
    BACKSTREAM,
    MOUNTED,
    OURS,
    OURS_AG_UI,
    OURS_AI_SDK,
    PYDANTIC_AG_UI,
    PYDANTIC_AI_SDK,
    STREAM,
    cpu_s,
)
from script import PACED, QUICK, Script


async def hosts(bench: Bench) -> None:
    """`backstream serve`, the app mounted in FastAPI on plain uvicorn, `agent.stream` behind the
    same endpoint as the peers, and `backstream serve` with `client=AsyncAnthropic()`. Each gets 20
    conversations: of one paced turn, then of five quick ones."""
    with_client = OURS.but("Backstream with client=", BENCH_CLIENT="1")
    servers = await bench.start(OURS, MOUNTED, STREAM, with_client)
    for _ in bench.rounds():
        await bench.race("Paced", servers, Load(PACED, 20, ramp_s=0.5))
        await bench.race("Quick turns", servers, Load(QUICK, 20, turns=5))


async def protocols(bench: Bench) -> None:
    """20 conversations of one paced turn through `/ws`, `/ai-sdk`, `/ag-ui` and pydantic-ai's
    adapters for the last two."""
    pairs = {OURS_AI_SDK.name: PYDANTIC_AI_SDK.name, OURS_AG_UI.name: PYDANTIC_AG_UI.name}
    kinds = (OURS, OURS_AI_SDK, OURS_AG_UI, PYDANTIC_AI_SDK, PYDANTIC_AG_UI)
    servers = await bench.start(*kinds)
    targets = dict.fromkeys(pairs, (("≤", 1.5), None))
    for _ in bench.rounds():
        costs = await bench.race("Protocols", servers, Load(PACED, 20, ramp_s=1), targets)
        for ours, theirs in pairs.items():
            ratio = costs[theirs] / costs[ours]
            bench.record("CPU over ours for the same protocol", theirs, ratio, "x", (">", 3))


async def tools(bench: Bench) -> None:
    """10 conversations of five quick turns, on an agent with one async tool, one sync tool, or 200
    tools of which one is called."""
    kinds = (OURS, OURS.but("Backstream with a sync tool", BENCH_SYNC="1"))
    servers = await bench.start(*kinds, OURS.but("Backstream with 200 tools", BENCH_TOOLS="200"))
    for _ in bench.rounds():
        await bench.race("Tools", servers, Load(QUICK, 10, turns=5))


async def nodes(bench: Bench) -> None:
    """On each store, 50 conversations of one paced turn, then 20 of five quick turns. PostgreSQL
    is on loopback. Then 20 turns of 60 paced deltas, each with a second viewer on another node."""
    cluster = bench.enter_context(runpy.run_path(str(ROOT / "tests/postgres.py"))["Cluster"]())
    url, database = cluster.url(), cluster.pid
    node = OURS.but("Backstream on PostgreSQL", BENCH_STORE=url)
    on_sqlite, owner, other = await bench.start(OURS, node, node.but("Another node"))
    loads = {"Paced": Load(PACED, 50, ramp_s=0.5), "Quick turns": Load(QUICK, 20, turns=5)}
    short = Script(60, pace_s=PACED.pace_s)

    async def watch_elsewhere() -> tuple[Reply, Reply]:
        async with AsyncExitStack() as stack:
            asker = await stack.enter_async_context(bench.client(owner))
            viewer = await stack.enter_async_context(bench.client(other, asker))
            await viewer.replay()
            near = asker.begin(short)
            far = Reply(near.turn)
            await together([asker.exchange(near), viewer.read(far)])
        return near.check(), far.check()

    for _ in bench.rounds():
        for case, load in loads.items():
            before = cpu_s(database)
            await bench.race(case, [on_sqlite, owner], load, {node.name: (("≤", 1.3), None)})
            cost = (cpu_s(database) - before) * 1000 / load.conversations / load.turns
            bench.record(case, "PostgreSQL's own CPU per turn", cost, "ms")
        later = [
            far - near
            for replies in await together(watch_elsewhere() for _ in range(20))
            for near, far in zip(*map(Reply.delays, replies), strict=True)
        ]
        bench.record("A viewer on another node", "Later by, p99", p99_ms(later), "ms", ("≤", 50))


async def commands(bench: Bench) -> None:
    """Wall time, with the interpreter's start."""
    programs = {
        "`import backstream`": [sys.executable, "-c", "import backstream"],
        "`backstream --help`": [str(BACKSTREAM), "--help"],
    }
    for _ in bench.rounds():
        for name, command in programs.items():
            began = time.monotonic()
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            bench.record("Time", name, time.monotonic() - began, "s", ("<", 0.3))
