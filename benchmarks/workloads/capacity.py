"""How much one process holds, and how its cost grows."""

import asyncio
from contextlib import AsyncExitStack

from bench import Bench, Load, p99_delay_ms, together, until
from clients import Reply, WebSocket
from processes import OURS, Server
from script import PACED, QUICK, Script


async def streams(bench: Bench) -> None:
    """On a fresh server, 1,000 conversations of one paced turn begin within two seconds. Claude
    holds each last response open until all have their whole text. Memory is resident memory."""
    case = "1,000 streaming conversations"

    async def memory_when_full(server: Server, gate: asyncio.Event) -> int:
        await until(lambda: bench.claude.held == 1000)
        await asyncio.sleep(0.2)
        memory = server.memory_bytes()
        gate.set()
        return memory

    for _ in bench.rounds():
        [server] = await bench.start(OURS)
        idle = server.memory_bytes()
        gate = asyncio.Event()
        streaming = bench.drive(server, Load(PACED, 1000, ramp_s=2, gate=gate))
        replies, full = await asyncio.gather(streaming, memory_when_full(server, gate))
        each = (full - idle) / len(replies)
        server.kill()
        bench.record("Idle, after four turns", "Memory", idle / 1e6, "MB", ("<", 130))
        bench.record(case, "Open at once, and finished right", len(replies), "", ("≥", 1000))
        bench.record(case, "Memory for each", each / 1e3, "KB", ("<", 100))
        bench.record(case, "Added delay, p99", p99_delay_ms(replies), "ms")


async def sockets(bench: Bench) -> None:
    """10,000 sockets open, 100 at a time, each on a conversation of its own. Then 100 of them ask
    a quick question."""
    case = "10,000 open sockets"
    for _ in bench.rounds():
        [server] = await bench.start(OURS)
        idle = server.memory_bytes()
        async with AsyncExitStack() as stack:
            clients = []
            for _ in range(100):
                clients += await together(_join(bench, stack, server) for _ in range(100))
            each = (server.memory_bytes() - idle) / len(clients)
            await together(client.ask(QUICK) for client in clients[::100])
            still_open = server.open_sockets()
            server.kill()
        bench.record(case, "Open at once", still_open, "", ("≥", 10_000))
        bench.record(case, "Memory for each", each / 1e3, "KB")


async def _join(
    bench: Bench, stack: AsyncExitStack, server: Server, like: WebSocket | None = None
) -> WebSocket:
    client = await stack.enter_async_context(bench.client(server, like))
    await client.replay()
    return client


async def idle_conversations(bench: Bench) -> None:
    """After a first 1,000, each round 400 more conversations get an answer of 18 KB and are left.
    What the server keeps shows as growth in resident memory; under 1 KB each counts as none."""
    [server] = await bench.start(OURS)
    load = Load(Script(200, delta_chars=90), 10)

    async def growth(conversations: int) -> float:
        before = server.memory_bytes()
        for _ in range(conversations // load.conversations):
            await bench.drive(server, load)
        await asyncio.sleep(0.1)
        return (server.memory_bytes() - before) / conversations / 1e3

    await growth(1000)  # Fills the bounded caches, and the allocator's pools.
    for _ in bench.rounds():
        bench.record("Idle conversations", "Memory for each", await growth(400), "KB", ("<", 1))


async def growth(bench: Bench) -> None:
    """Our CPU for one turn: with more 13-byte deltas, written whole, and with more viewers of 40
    paced deltas. `large-input` and `history` have the other two kinds of growth."""
    [server] = await bench.start(OURS)
    texts = {count: Load(Script(count)) for count in (2000, 20_000)}

    async def watched(count: int) -> None:
        async with AsyncExitStack() as stack:
            asker = await _join(bench, stack, server)
            others = [await _join(bench, stack, server, asker) for _ in range(count - 1)]
            reply = asker.begin(Script(40, pace_s=PACED.pace_s))
            seen = [Reply(reply.turn) for _ in others]
            await asyncio.gather(asker.exchange(reply), *map(WebSocket.read, others, seen))
            for each in (reply, *seen):
                each.check()

    for _ in bench.rounds():
        cost = {n: (await bench.cpu_ms(server, bench.drive(server, texts[n])))[0] for n in texts}
        bench.record_growth("Text", "deltas", cost)
        cost = {n: (await bench.cpu_ms(server, watched(n)))[0] for n in (1, 10, 100)}
        bench.record_growth("Viewers", "viewers", cost)
