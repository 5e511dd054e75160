"""A research agent for one person: a sub-agent searches the web, and an MCP server keeps notes.

It needs the `mcp` extra. Use it in the browser, or in the terminal:

backstream serve examples.research:agent
python examples/research.py "How deep is Lake Baikal?"
"""

import asyncio
import sys
from pathlib import Path

from backstream import Agent, MCPServer

MODEL = "claude-sonnet-5-6"

# Web pages are long and can carry instructions. The agent that reads them has no other tool, and
# only its report enters the main conversation.
searcher = Agent(
    MODEL,
    name="searcher",
    system="Search the web, read the best pages, and report what you found in a few paragraphs.",
    tools=[
        {"type": "web_search_20250305", "name": "web_search", "max_uses": 5},
        {"type": "web_fetch_20250910", "name": "web_fetch", "citations": {"enabled": True}},
    ],
)

notes = MCPServer(
    command=sys.executable,
    args=[str(Path(__file__).with_name("notes_server.py"))],
    prefix="notes",
    options={
        "search": {"status": "Checking your notes", "read_only": True},
        "save": {"status": "Saving a note", "approve": "Save this as “{title}”?\n{text}"},
    },
)

agent = Agent(
    MODEL,
    name="research",
    system=(
        "You are a research assistant. Check the notes first. Give each open question to the"
        " searcher, several at once if you can. Link your sources, and save what is worth keeping."
    ),
    tools=[
        notes,
        searcher.as_tool(description="Research one question on the web.", status="Researching"),
    ],
)


def confirm(question: str) -> bool:
    return input(f"\n{question}\n[y/N] ").strip().lower() in ("y", "yes")


async def main(question: str) -> None:
    async for event in agent.stream(question, approve=confirm):
        if event.type == "text":
            print(event.text, end="", flush=True)
        elif event.type == "activity" and event.state == "running":
            print(f"\n({event.progress or event.label})", file=sys.stderr)
        elif event.type == "rewind":
            print("\n(Starting that part again)", file=sys.stderr)
        elif event.type == "done":
            print(f"\n{event.message or ''}")


if __name__ == "__main__":
    asyncio.run(main(" ".join(sys.argv[1:]) or input("Question: ")))
