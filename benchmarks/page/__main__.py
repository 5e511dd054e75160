"""The page's longest task while a 100 KB answer streams below a 1,000-message history."""

import argparse
import asyncio
import json
import os
import shutil
import socket
import statistics
import sys
import tempfile
from pathlib import Path

import uvicorn
from playwright.async_api import Browser, Page, async_playwright

from backstream import Agent
from backstream.testing import FakeClaude, Reply

LIMIT_MS = 50
ANSWER_CHARS = 100_000
SENTENCE = "The **order** left the `warehouse` on Monday, and [the carrier](/track) has it now. "
ITEM = "- One *more* thing to check before the parcel leaves\n"
HEAD = "| Order | Item | Status | Total |\n|---|---|---|--:|\n"
ROW = "| 1042 | Storm umbrella | **Shipped** | 48.50 |\n"
CODE = 'def total(order):  # In cents\n    return sum(line["price"] for line in order.lines)\n'
SECTION = (
    f"## A step\n\n{SENTENCE * 4}\n\n{ITEM * 4}\n{HEAD}{ROW * 4}\n```python\n{CODE * 4}```\n\n"
)
# What an answer starts with, and what it repeats.
SHAPES = {
    "mixed": ("", SECTION),
    "list": ("", ITEM),
    "table": (HEAD, ROW),
    "code": ("```python\n", CODE),
    "paragraph": ("", SENTENCE),
}

# Locators would search the page as they wait, and that would be measured.
SETTLED = """async () => {
  const root = document.querySelector("backstream-chat").shadowRoot;
  while (!root.querySelector(".turn.last > .end") || root.querySelector("[aria-busy=true]")) {
    await new Promise((resolve) => setTimeout(resolve, 200));
  }
}"""
ASK = """() => new Promise((resolve) => {
  const chat = document.querySelector("backstream-chat");
  const ended = ({ detail }) => detail.type === "done" && setTimeout(resolve, 300);
  chat.addEventListener("backstream-event", ended);
  chat.send("Tell me everything.");
})"""
SHOWN = "chat => chat.shadowRoot.querySelector('.turn.last').textContent.includes('The end.')"


def longest_task(trace: bytes) -> tuple[float, float]:
    """Of the page's main thread, in milliseconds: on the CPU, and by the clock."""
    events = json.loads(trace)["traceEvents"]
    main = {(e["pid"], e["tid"]) for e in events if e["args"].get("name") == "CrRendererMain"}
    tasks = [e for e in events if (e["pid"], e["tid"]) in main and "tdur" in e]
    return max(e["tdur"] for e in tasks) / 1000, max(e["dur"] for e in tasks) / 1000


async def stream(
    browser: Browser, page: Page, claude: FakeClaude, shape: str
) -> tuple[float, float]:
    start, piece = SHAPES[shape]
    text = f"{start}{piece * (ANSWER_CHARS // len(piece) + 1)}\nThe end."
    claude.script(Reply(text, chunk=40, delay_s=0.004))
    await page.reload()
    await page.evaluate(SETTLED)
    await browser.start_tracing(page=page, categories=["toplevel", "__metadata"])
    await page.evaluate(ASK)
    await page.evaluate(SETTLED)
    trace = await browser.stop_tracing()
    assert await page.eval_on_selector("backstream-chat", SHOWN), "The answer was not all shown."
    return longest_task(trace)


async def main(shapes: list[str], rounds: int, folder: Path) -> bool:
    store, worst = f"sqlite:///{folder / 'chat.db'}", 0.0
    async with FakeClaude(respond=lambda _: SECTION) as claude, async_playwright() as playwright:
        agent = Agent("claude-sonnet-5-6", client=claude.client())
        for number in range(500):
            await agent.run(f"Question {number}", user="local", conversation="long", store=store)
            claude.requests.clear()
        listener = socket.create_server(("127.0.0.1", 0))
        app = agent.app(auth="local", store=store)
        server = uvicorn.Server(uvicorn.Config(app, ws="websockets-sansio", log_level="warning"))
        serving = asyncio.create_task(server.serve([listener]))
        browser = await playwright.chromium.launch(
            executable_path=shutil.which(os.environ.get("CHROMIUM", "chromium"))
        )
        page = await browser.new_page()
        await page.goto(f"http://127.0.0.1:{listener.getsockname()[1]}/?conversation=long")
        print(f"Chromium {browser.version}. Longest task in ms: median (worst) of {rounds}.\n")
        print("| Answer | On the CPU | By the clock |\n|---|--:|--:|")
        for shape in shapes:
            cpu, clock = zip(
                *[await stream(browser, page, claude, shape) for _ in range(rounds)], strict=True
            )
            cells = (f"{statistics.median(ms):.0f} ({max(ms):.0f})" for ms in (cpu, clock))
            print(f"| {shape} | {' | '.join(cells)} |", flush=True)
            worst = max(worst, *cpu)
        await browser.close()
        server.should_exit = True
        await serving
    print(f"\nNo task over {LIMIT_MS} ms on the CPU: {'met' if worst <= LIMIT_MS else 'MISSED'}")
    return worst <= LIMIT_MS


parser = argparse.ArgumentParser(prog="python benchmarks/page", description=__doc__)
parser.add_argument("--only", nargs="+", choices=SHAPES, default=list(SHAPES))
parser.add_argument("--rounds", type=int, default=3)
arguments = parser.parse_args()
with tempfile.TemporaryDirectory() as temporary:
    sys.exit(not asyncio.run(main(arguments.only, arguments.rounds, Path(temporary))))
