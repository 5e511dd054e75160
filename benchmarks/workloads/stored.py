"""Work on what is already stored: long histories, many conversations, attachments and crashes."""

import asyncio
import time
from collections.abc import Awaitable

import seeds
from bench import Bench, Load, p99_delay_ms, until
from claude import Turn
from clients import Reply, WebSocket, WrongResult
from processes import OURS, Server
from script import PACED, QUICK, Script


async def _open_ms(bench: Bench, server: Server, owner: WebSocket) -> float:
    began = time.monotonic()
    async with bench.client(server, owner) as viewer:
        text = await viewer.replay()
        took = time.monotonic() - began
    if text != "".join(turn.answer for turn in owner.turns):
        raise WrongResult("the replay differs from what was said")
    return took * 1000


async def history(bench: Bench) -> None:
    """Conversations of 1, 100 and 1,000 quick turns, with nobody connected. A client opens each
    and reads to `synced`. Another opens it and asks one more question."""
    [server] = await bench.start(OURS)

    async def converse(turns: int, like: WebSocket | None = None) -> WebSocket:
        async with bench.client(server, like) as client:
            await client.replay()
            for _ in range(turns):
                await client.ask(QUICK)
        return client

    owners = {turns: await converse(turns) for turns in (100, 1000)}
    for _ in bench.rounds():
        cost = {}
        for turns, owner in ({1: await converse(1)} | owners).items():
            took, must = await _open_ms(bench, server, owner), ("<", 200) if turns == 1000 else None
            bench.record("Opening, to `synced`", f"Turns: {turns:,}", took, "ms", must)
            cost[turns], _ = await bench.cpu_ms(server, converse(1, owner))
        bench.record_growth("Opening, and one more turn", "turns", cost)


async def many_stored(bench: Bench) -> None:
    """One user has 10 or 100,000 stored conversations, copies of one quick turn. Start-up runs
    from the command to the first healthy `/healthz`."""
    servers = dict(zip((10, 100_000), await bench.start(OURS, OURS), strict=True))
    owners = {}
    for count, server in servers.items():
        async with bench.client(server) as owners[count]:
            await owners[count].ask(QUICK)
        server.kill()
        await seeds.copy_conversation(server.env["BENCH_STORE"], owners[count], count)
    for _ in bench.rounds():
        for count, server in servers.items():
            name, began = f"{count:,} stored", time.monotonic()
            await server.start()
            await bench.get(f"{server.url}/healthz")
            bench.record("Start-up", name, time.monotonic() - began, "s")
            await bench.drive(server, Load(QUICK))

            began = time.monotonic()
            page = await bench.get(f"{server.url}/conversations", owners[count].headers)
            bench.record("First page of the list", name, (time.monotonic() - began) * 1000, "ms")
            if page.count(b'"id"') < min(count, 100):
                raise WrongResult("the list is too short")
            took = await _open_ms(bench, server, owners[count])
            bench.record("Opening one", name, took, "ms")
            cost, _ = await bench.cpu_ms(server, bench.drive(server, Load(QUICK, turns=20)))
            bench.record("CPU for a quick turn", name, cost / 20, "ms")
            server.kill()


async def _requested(turns: list[Turn], times: int) -> None:
    await until(lambda: all(len(turn.requested_at) >= times for turn in turns))


async def recovery(bench: Bench) -> None:
    """The server is killed while 200 turns stream their last response, and is started again with
    nobody connected. Afterwards each transcript is checked, and that no tool ran twice."""
    [server] = await bench.start(OURS)
    for _ in bench.rounds():
        clients = [bench.client(server) for _ in range(200)]
        gate = asyncio.Event()
        turns = [client.begin(QUICK, gate).turn for client in clients]
        for client, turn in zip(clients, turns, strict=True):
            async with client:
                await client.send(turn)
                await client.read(Reply(turn), until="user")
        await _requested(turns, 2)
        server.kill()
        gate.set()
        began = time.monotonic()
        await server.start()
        await _requested(turns, 3)
        resumed = max(turn.requested_at[2] for turn in turns)
        bench.record(
            "Recovery at boot", "From the command to the last request", resumed - began, "s"
        )
        for client, turn in zip(clients, turns, strict=True):
            async with client:
                await client.read(reply := Reply(turn))
            reply.check(requests=3)


async def attachments(bench: Bench) -> None:
    """While 50 paced conversations stream, another takes ten messages, each with a file of 5 MB:
    five photos and five PDFs. Then it is opened again for three turns. The files are more than
    one request may hold, so the oldest are left out."""
    [server] = await bench.start(OURS)
    files = list(seeds.attachments())
    others = Load(Script(40, pace_s=PACED.pace_s), 50, ramp_s=0.1)

    async def beside_others(case: str, work: Awaitable[object]) -> None:
        task, replies = asyncio.ensure_future(work), []
        while not task.done():
            replies += await bench.drive(server, others)
        task.result()
        worst = max(delay for reply in replies for delay in reply.delays())
        bench.record(case, "Others' added delay, p99", p99_delay_ms(replies), "ms", ("<", 25))
        bench.record(case, "Others' added delay, worst", worst * 1000, "ms")

    async def attach(owner: WebSocket) -> None:
        async with owner:
            for name, data in files:
                await owner.ask(QUICK, attachments=[await owner.upload(name, data)])

    async def ask_again(owner: WebSocket) -> None:
        async with owner:
            await asyncio.sleep(0.2)  # Until the others stream.
            await owner.replay()
            for _ in range(3):
                await owner.ask(QUICK)

    for _ in bench.rounds():
        owner = bench.client(server)
        await beside_others("Uploading and sending them", attach(owner))
        await beside_others("Opening it again", ask_again(owner))
        async with owner:
            await owner.replay()
            for name in ("CPU for the first turn", "CPU for the next"):
                cost, reply = await bench.cpu_ms(server, owner.ask(QUICK))
                bench.record("Opened again, alone", name, cost, "ms")
        size = reply.turn.request_bytes
        if size < seeds.FILE_BYTES:
            raise WrongResult("the files did not reach Claude")
        bench.record("Opened again, alone", "A request's size", size / 1e6, "MB")
