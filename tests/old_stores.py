"""The stores in `fixtures/`, one for each format, which every later release must open.

When `FORMAT_VERSION` goes up, run `python tests/old_stores.py` to add the new one.
"""

import asyncio
import contextlib
import json
import re
import sqlite3
import sys
import tempfile
import typing
from pathlib import Path

from postgres import Cluster
from support import MODEL, by_header, serving

from backstream import Agent, Context, Limits, records
from backstream.store.base import FORMAT_VERSION
from backstream.store.copy import copy_store
from backstream.testing import FakeClaude, Gate, HTTPError, Reply, Thinking, ToolUse

FOLDER = Path(__file__).parent / "fixtures"
FOREVER_S = 1e10
CONVERSATIONS = ["rich", "waiting", "crashed"]


def shop(claude, effects, hold=None):
    """With `hold`, a payment does not end until that event is set."""
    limits = Limits(
        approval_expiry_s=FOREVER_S, max_recovery_age_s=FOREVER_S, retry_base_s=0.001, sweep_s=0.05
    )
    clerk = Agent(MODEL, name="clerk", client=claude.client(), limits=limits, output=int)
    agent = Agent(MODEL, client=claude.client(), limits=limits, system="Be kind.", tools=[clerk])

    @agent.tool(status="Looking", read_only=True)
    async def look_up(ctx: Context) -> str:
        """Find an order."""
        ctx.show("order", {"id": await ctx.ask("Which order?")})
        return "Shipped"

    @agent.tool(status="Refunding", approve="Refund?")
    async def refund() -> str:
        """Refund an order."""
        effects.append("refund")
        return "Refunded"

    @agent.tool(status="Paying")
    async def pay() -> str:
        """Pay for an order."""
        effects.append("pay")
        await hold.wait()
        return "Paid"

    return agent


async def _rich(server, claude):
    tab = await server.tab("rich")
    file = (await server.http("POST", "/conversations/rich/files?name=a.txt", data=b"Notes")).data
    calls = Reply(Thinking("Hm."), "One moment.", ToolUse("look_up", {}))
    claude.script(HTTPError(529, "Overloaded"), calls, ToolUse("refund", {}), "Refunded.")
    await tab.send("Où est\0 my order? 🙂", attachments=[file["id"]], context={"page": "/"})
    question = await tab.until("activity", state="waiting")
    await tab.command("answer", id=question.ask.id, value="1042")
    question = await tab.until("activity", state="waiting", label="Refund?")
    await tab.command("decide", id=question.id, approved=True)
    await tab.done()

    result = ToolUse("final_result", {"value": 3})
    claude.script(Reply("Asking.", gate := Gate(), ToolUse("clerk", {"task": "Count"})))
    claude.script("Three.", result, Reply("There are", Gate()))
    await tab.send("How many?")
    await tab.until("text")
    await tab.send("In stock, I mean", steer=True)
    await tab.command("withdraw", id=await tab.send("Never mind"))
    await tab.until("withdrawn")
    gate.open()
    while tab.outline[-1] != "There are":
        await tab.until("text")
    await tab.command("stop")
    await tab.done()

    claude.script(HTTPError(401, "Bad key"), HTTPError(400, "Odd history"), "Hello.", "Good day.")
    await tab.ask("Hi", id="hi")
    await tab.command("retry", turn="hi")
    await tab.done()
    await tab.command("edit", id="edited", turn="hi", text="Good day")
    await tab.done()


async def _make(stem, live):
    with FakeClaude() as claude:
        agent = shop(claude, [], hold := asyncio.Event())
        app = agent.app(auth=by_header, store=f"sqlite:///{live}")
        async with serving(app) as server:
            await _rich(server, claude)
            claude.script(ToolUse("refund", {}), ToolUse("pay", {}), "Paid.")
            for name, label in [("waiting", "Refund?"), ("crashed", "Paying")]:
                tab = await server.tab(name)
                await tab.send("Go on")
                await tab.until("activity", label=label)
                await tab.until("checkpoint")
            exports = {name: await app.conversations.export("ada", name) for name in CONVERSATIONS}
            with contextlib.closing(sqlite3.connect(live)) as db:  # As a crash would leave it.
                db.execute("VACUUM INTO ?", [f"{stem}.db"])
                rows = db.execute("SELECT record FROM records").fetchall()
            hold.set()
            await tab.done()
    kinds = {type(records.decode(record)) for (record,) in rows}
    assert kinds == set(typing.get_args(records.Record)), (
        set(typing.get_args(records.Record)) - kinds
    )
    transcripts = {name: export["transcript"] for name, export in exports.items()}
    Path(f"{stem}.json").write_text(json.dumps(transcripts, indent=1) + "\n")

    with Cluster() as cluster:
        await copy_store(f"sqlite:///{stem}.db", cluster.url(), lambda *_: None)
        dump = cluster.dump(cluster.url())
    Path(f"{stem}.db.lock").unlink(missing_ok=True)
    # Without what only some versions of psql and PostgreSQL understand.
    noise = r"(?m)^(--.*|\\(un)?restrict .*|SET transaction_timeout.*|)\n"
    Path(f"{stem}.sql").write_text(re.sub(noise, "", dump))


if __name__ == "__main__":
    stem = FOLDER / f"format-{FORMAT_VERSION}"
    if stem.with_suffix(".db").exists():
        sys.exit(f"{stem.name} exists. A released format's store must never be made again.")
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(_make(stem, f"{folder}/live.db"))
