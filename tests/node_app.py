"""The app of a node in a process of its own. Its effects are lines in the file `effects`."""

import asyncio
import json
import os
from pathlib import Path

from support import MODEL, by_header

from backstream import Agent, Limits

agent = Agent(MODEL, limits=Limits(**json.loads(os.environ.get("NODE_LIMITS", "{}"))))


@agent.tool(status="Paying")
async def pay(order: str, seconds: float = 0) -> str:
    """Pay for an order. It takes for as long as the file `slow` exists."""
    with open("effects", "a") as effects:
        effects.write(f"{order}\n")
    await asyncio.sleep(seconds)
    while Path("slow").exists():
        await asyncio.sleep(0.01)
    return "Paid"


@agent.tool(status="Refunding", approve="Refund {order}?")
async def refund(order: str, seconds: float = 0) -> str:
    """Refund an order."""
    return await pay(order, seconds)


@agent.tool(status="Looking", read_only=True)
async def look_up(order: str, seconds: float = 0) -> int:
    """Say which process this is."""
    await asyncio.sleep(seconds)
    return os.getpid()


app = agent.app(auth=by_header, store=os.environ["NODE_STORE"])
