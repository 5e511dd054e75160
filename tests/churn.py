"""Turns with faults, Stops and closing tabs, over real sockets, and what they leave behind."""

import asyncio
import contextlib
import gc
import itertools
import random
from collections import Counter

import psutil
from support import PATIENCE_S, Server, by_header, serving

from backstream import Context
from backstream.testing import EarlyEnd, Gate, HTTPError, Reply, Reset, StreamError, ToolUse

_AT_ONCE = 10
_BUSY = ("Conversation", "Viewer", "Journal", "Run", "Response", "Execution", "Visit")


def _respond(request):
    if request.last_user_text == "stop":
        return Reply("It is", Gate())
    if random.random() < 0.25:
        faults = [Reply("It", fault) for fault in (StreamError(), EarlyEnd(), Reset())]
        return random.choice([*faults, HTTPError(529), HTTPError(401)])
    if request.tool_results:
        return "It is done. " * 20
    return Reply("One moment.", ToolUse("refund" if request.last_user_text == "ask" else "look"))


async def _turn(server, number):
    plan = random.choice(["watch", "leave", "resume", "stop", "ask"])
    tab = await server.tab(f"c{number}", user=f"user{number % 7}")
    await tab.send(plan)
    await tab.until("text" if plan == "stop" else "user")
    if plan in ("leave", "resume", "stop"):
        tab.socket.transport.abort()
        if plan == "leave":
            return
        cursor = tab.transcript
        tab = await server.tab(f"c{number}", user=f"user{number % 7}", transcript=cursor)
    if plan == "stop":
        await tab.command("stop")
    while not any(line.startswith(("<", "[waiting")) for line in tab.outline):
        await tab.until("checkpoint")
    await tab.close()


@contextlib.asynccontextmanager
async def churning(agent, claude, store):
    """Gives a function that runs some turns, waits for rest, and says what is in use."""

    @agent.tool(read_only=True)
    def look(ctx: Context) -> None:
        ctx.progress("Looking")
        ctx.show("found", {})

    agent.tool(lambda: None, name="refund", approve="Refund?")
    agent.on_call(lambda ctx, call: None)
    claude.respond, numbers = _respond, itertools.count()

    async def churn(turns):
        left = itertools.islice(numbers, turns)

        async def person():
            for number in left:
                async with contextlib.AsyncExitStack() as tabs:
                    await _turn(Server(server.url, tabs), number)
                claude.requests.clear()

        await asyncio.gather(*(person() for _ in range(_AT_ONCE)))
        for _ in range(PATIENCE_S):
            await asyncio.sleep(0.1)
            gc.collect()
            kinds = Counter(map(type, gc.get_objects()))
            ours = (it for it in kinds if str(it.__module__).startswith("backstream."))
            if not (busy := sum(kinds[it] for it in ours if it.__name__ in _BUSY)):
                break
        process = psutil.Process()
        return {
            "turn objects": busy,
            "tasks": len(asyncio.all_tasks()),
            "descriptors": process.num_fds(),
            "objects": kinds.total(),
            "resident MB": process.memory_info().rss // 10**6,
        }

    async with serving(agent.app(auth=by_header, store=store)) as server:
        yield churn
