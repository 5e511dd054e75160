"""An agent with one of each feature, for `test_feature_crash.py` to serve and kill."""

import asyncio
import sys
from pathlib import Path

from fastapi import FastAPI

from backstream import Agent, BrowserTool, Context, Limits, MCPServer

MODEL, LIMITS = "claude-sonnet-5-6", Limits(sweep_s=0.05, retry_base_s=0.001)


async def pay(ctx: Context, hang: bool = False) -> str:
    """Pay."""
    with open("payments", "a") as payments:
        print(ctx.conversation, file=payments)
    ctx.progress("Paying")
    await asyncio.sleep(3600 * hang)
    return "Paid."


async def colour(ctx: Context) -> str:
    """Ask for two colours."""
    return f"{await ctx.ask('Outside?')} and {await ctx.ask('Inside?')}"


billing = Agent(MODEL, name="billing", tools=[pay], limits=LIMITS)
billing.tool(pay, name="pay_more", approve="Pay more?")
notes = MCPServer(
    command=sys.executable,
    args=[Path(__file__).with_name("mcp_server.py"), "mcp-log"],
    include=["hang"],
)
cart = BrowserTool(name="cart", description="Add to the cart.")
agent = Agent(MODEL, tools=[pay, billing, cart, notes], show_thinking="summaries", limits=LIMITS)
agent.tool(colour, read_only=True)
agent.tool(colour, name="paint")
counter = Agent(MODEL, name="counter", output=int, show_output=True, limits=LIMITS)

chat = agent.app(auth="local")
api = FastAPI()


@api.post("/jobs/{id}")
async def job_finished(id: str) -> None:
    await chat.conversations.send("local", "server_turn", "server_turn", label="Job", id=id)


api.mount("/counter", counter.app(auth="local"))
api.mount("", chat)
