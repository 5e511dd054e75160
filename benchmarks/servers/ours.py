"""Backstream with default limits. The tool has effects, so each call is journalled first."""

import os

import job
from starlette.requests import HTTPConnection

from backstream import Agent

STORE = os.environ["BENCH_STORE"]
client = None
if "BENCH_CLIENT" in os.environ:
    from anthropic import AsyncAnthropic

    client = AsyncAnthropic()
agent = Agent(job.MODEL, name="bench", system=job.SYSTEM, max_tokens=job.MAX_TOKENS, client=client)


def save_note(text: str) -> str:
    """Save a note."""
    return job.receipt(text)


def add_unused_tool(number: int) -> None:
    async def search(query: str, limit: int = 10, archived: bool = False) -> str:
        """Search one of the company's collections, and return the best matches with their ids."""
        return query

    search.__name__ = f"search_{number}"
    agent.tool(search)


agent.tool(status="Saving")(save_note if "BENCH_SYNC" in os.environ else job.save_note)
for number in range(1, int(os.environ.get("BENCH_TOOLS", 1))):
    add_unused_tool(number)


async def user_of(connection: HTTPConnection) -> str | None:
    return connection.headers.get("x-user")


app = agent.app(auth=user_of, store=STORE)
