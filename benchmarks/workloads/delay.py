"""The time that a server adds, as a person would feel it."""

import asyncio
import statistics
import time

from bench import Bench, Load, p99_delay_ms, p99_ms
from processes import BASELINE, OURS
from script import PACED, QUICK


async def _own_lag_ms(seconds: float) -> float:
    """How late this process wakes. That much of a delay may not be the server's doing."""
    lags, end = [], time.monotonic() + seconds
    while (began := time.monotonic()) < end:
        await asyncio.sleep(0.005)
        lags.append(time.monotonic() - began - 0.005)
    return p99_ms(lags)


async def delay(bench: Bench) -> None:
    """200 conversations of one paced turn begin within two seconds. The delay runs from Claude's
    write to the client's read. The servers take turns, so that neither delays the other."""
    servers = await bench.start(OURS, BASELINE)
    load, case = Load(PACED, 200, ramp_s=2), "Added delay, p99"
    for _ in bench.rounds():
        replies, lag = await asyncio.gather(bench.drive(servers[0], load), _own_lag_ms(5))
        ours, baseline = p99_delay_ms(replies), p99_delay_ms(await bench.drive(servers[1], load))
        bench.record(case, OURS.name, ours, "ms", ("<", 25))
        bench.record(case, BASELINE.name, baseline, "ms")
        bench.record(case, "Ours over the baseline's", ours / baseline, "x", ("≤", 1))
        bench.record(case, "The harness's own lag, beside ours", lag, "ms")


async def gaps(bench: Bench) -> None:
    """The median wait in a conversation of 30 quick turns, until Claude has the whole request.
    Ours includes its commits. The servers take turns."""
    servers = await bench.start(OURS, BASELINE)
    for _ in bench.rounds():
        for server in servers:
            turns = [reply.turn for reply in await bench.drive(server, Load(QUICK, turns=30))]
            waits = {
                "Message in to request out": [t.requested_at[0] - t.asked_at for t in turns],
                "Tool finished to request out": [
                    t.requested_at[1] - t.tool_ended_at for t in turns
                ],
            }
            must = ("<", 10) if server.kind is OURS else None
            for case, seconds in waits.items():
                bench.record(case, server.kind.name, statistics.median(seconds) * 1000, "ms", must)
