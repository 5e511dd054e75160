"""What a workload is given: servers, clients, rounds, and a place for its figures."""

import asyncio
import gc
import statistics
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypeVar

import aiohttp
from claude import Claude
from clients import Reply, WebSocket
from processes import OURS, Kind, Server
from profiler import Profiler
from results import Bound, Figure, Result
from script import QUICK, Script

T = TypeVar("T")
Targets = Mapping[str, tuple[Bound, Bound | None]]  # A Must and a Goal, by the server's name.


@dataclass(frozen=True)
class Load:
    script: Script
    conversations: int = 1
    turns: int = 1
    ramp_s: float = 0  # The conversations begin evenly over this time.
    gate: asyncio.Event | None = None  # Claude ends no turn until it is set.


async def together(jobs: Iterable[Awaitable[T]]) -> list[T]:
    return await asyncio.gather(*jobs)


async def until(condition: Callable[[], bool]) -> None:
    while not condition():
        await asyncio.sleep(0.05)


def p99_ms(seconds: Iterable[float]) -> float:
    return statistics.quantiles(seconds, n=100)[-1] * 1000


def p99_delay_ms(replies: Iterable[Reply]) -> float:
    return p99_ms(delay for reply in replies for delay in reply.delays())


class Bench(AsyncExitStack):
    def __init__(
        self,
        result: Result,
        folder: Path,
        show_round: Callable[[str], None],
        profiler: Profiler | None,
    ) -> None:
        super().__init__()
        self.result, self.folder = result, folder
        self.show_round, self.profiler = show_round, profiler
        self.claude = Claude()
        self.servers: list[Server] = []

    async def __aenter__(self) -> Self:
        connector = aiohttp.TCPConnector(limit=0)
        session = aiohttp.ClientSession(connector=connector, raise_for_status=True)
        self.http = await self.enter_async_context(session)
        self.claude_url = await self.claude.listen()
        return self

    def rounds(self) -> Iterator[int]:
        for number in range(self.result.rounds):
            self.show_round(f"round {number + 1} of {self.result.rounds}")
            gc.collect()
            yield number

    async def start(self, *kinds: Kind) -> list[Server]:
        """Start each on an empty store of its own, and warm it up."""
        servers = await together(map(self._start, kinds))
        if self.profiler:
            for server in servers:
                if server.kind.name == self.profiler.server:
                    self.profiler.record(server.process.pid)
                    self.callback(self.profiler.stop)
        return servers

    async def _start(self, kind: Kind) -> Server:
        path = self.folder / str(len(self.servers))
        env = {"ANTHROPIC_BASE_URL": self.claude_url, "BENCH_STORE": f"sqlite:///{path}.db"}
        server = Server(kind, env, path.with_suffix(".log"))
        self.servers.append(server)
        self.callback(server.kill)
        await server.start()
        await self.drive(server, Load(QUICK, 4))
        if "node" in kind.command:  # It compiles what it runs often, so it needs far more.
            await self.drive(server, Load(Script(100), 10, turns=10))
            await self.drive(server, Load(Script(200, pace_s=0.003), 10, turns=4))
        return server

    def client(self, server: Server, like: WebSocket | None = None) -> WebSocket:
        return WebSocket(self.http, self.claude, server.url, like)

    async def drive(self, server: Server, load: Load) -> list[Reply]:
        async def converse(number: int) -> list[Reply]:
            await asyncio.sleep(load.ramp_s * number / load.conversations)
            async with server.kind.client(self.http, self.claude, server.url) as client:
                return [await client.ask(load.script, load.gate) for _ in range(load.turns)]

        conversations = await together(map(converse, range(load.conversations)))
        return [reply for replies in conversations for reply in replies]

    async def get(self, url: str, headers: dict[str, str] | None = None) -> bytes:
        async with self.http.get(url, headers=headers) as response:
            return await response.read()

    async def cpu_ms(self, server: Server, work: Awaitable[T]) -> tuple[float, T]:
        before = server.cpu_s()
        outcome = await work
        await asyncio.sleep(0.05)  # What a server does just after its last frame counts too.
        return (server.cpu_s() - before) * 1000, outcome

    async def race(
        self, case: str, servers: list[Server], load: Load, targets: Targets | None = None
    ) -> dict[str, float]:
        """Load all at once, and record each one's CPU over the first's. Returns ms per turn."""
        runs = await together(self.cpu_ms(server, self.drive(server, load)) for server in servers)
        costs = {
            server.kind.name: total / len(replies)
            for server, (total, replies) in zip(servers, runs, strict=True)
        }
        for name, cost in costs.items():
            ratio = cost / costs[servers[0].kind.name]
            self.record(case, name, ratio, "x", *(targets or {}).get(name, ())).cpu_ms.append(cost)
        if load.script.pace_s and servers[0].kind.name == OURS.name:
            # On a machine that is too busy, deltas merge, which would flatter us.
            frames = statistics.mean(len(reply.pieces) for reply in runs[0][1])
            self.record(case, "Deltas in each of our frames", load.script.deltas / frames, "")
        return costs

    def record(
        self,
        case: str,
        name: str,
        value: float,
        unit: str,
        must: Bound | None = None,
        goal: Bound | None = None,
    ) -> Figure:
        figures = self.result.figures
        figure = next((f for f in figures if (f.case, f.name) == (case, name)), None)
        if figure is None:
            figures.append(figure := Figure(case, name, unit, must, goal))
        figure.values.append(value)
        return figure

    def record_growth(self, case: str, unit: str, cpu_ms: dict[int, float]) -> None:
        """Given our CPU at sizes that end in a step of ten times."""
        for size, cost in cpu_ms.items():
            self.record(case, f"CPU, {unit}: {size:,}", cost, "ms")
        *_, small, large = cpu_ms
        name = f"{large:,} {unit} over {small:,}"
        self.record(case, name, cpu_ms[large] / cpu_ms[small], "x", ("≤", 10))
