"""The AI SDK's and AG-UI's own clients, each in a Node process that stands for one tab."""

import asyncio
import contextlib
import json
import subprocess
from pathlib import Path

import pytest
from support import PATIENCE_S, serving

CLIENTS = Path(__file__).with_name("clients")


def esbuild(*arguments):
    program = CLIENTS / "node_modules/.bin/esbuild"
    if not program.exists():
        pytest.fail("The clients are not installed. ./run test installs them.")
    command = [program, *arguments, "--bundle", "--minify", "--log-level=error"]
    subprocess.run(command, cwd=CLIENTS, check=True)


@pytest.fixture(scope="session")
def drivers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drivers")
    esbuild("ai-sdk.ts", "ag-ui.ts", "--platform=node", f"--outdir={folder}")
    return folder


@pytest.fixture
async def front(kind, drivers, store):
    """`await front(agent)` serves it. `await server.client()` then opens a tab of this `kind`."""
    async with contextlib.AsyncExitStack() as stack:

        async def serve(agent, **options):
            options.setdefault("ai_sdk_version", 6 if kind == "ai6" else 7)
            app = agent.app(auth="local", store=store, **options)
            server = await stack.enter_async_context(serving(app))
            server.app = app
            server.client = lambda kind=kind: open_client(server.url, kind)
            return server

        async def open_client(url, kind):
            protocol = "ag-ui" if kind == "ag-ui" else "ai-sdk"
            process = await asyncio.create_subprocess_exec(
                *("node", "--experimental-websocket", "--no-warnings", drivers / f"{protocol}.js"),
                *(kind, f"{url}/{protocol}", "c"),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                limit=2**24,
            )
            client = Client(process)
            stack.push_async_callback(client.close)
            return client

        yield serve


class Client:
    def __init__(self, process):
        self._process = process
        self._begun = 0
        self.messages, self.calls, self.approvals = [], [], []
        self.finished, self.busy, self.error, self.wire = 0, False, None, ""

    @property
    def outline(self):
        return outline(self.messages)

    def begin(self, *action):
        self._begun += 1
        self._process.stdin.write(json.dumps(action).encode() + b"\n")

    async def do(self, *action):
        """Do it, and wait until all that was begun is over."""
        self.begin(*action)
        await self.rests()

    async def rests(self, condition=lambda: True):
        await self.until(lambda: self.finished == self._begun and not self.busy and condition())

    async def shows(self, line):
        await self.until(lambda: line in self.outline)

    async def ends_with(self, line):
        await self.rests(lambda: self.outline[-1:] == [line])
        assert self.error is None

    async def until(self, condition):
        try:
            async with asyncio.timeout(PATIENCE_S):
                while not condition():
                    vars(self).update(json.loads(await self._process.stdout.readline()))
        except (TimeoutError, ValueError):
            pytest.fail(f"It stayed at {self.outline}, {self.error=}, after:\n{self.wire[-2000:]}")

    async def close(self):
        if self._process.returncode is None:
            self._process.kill()
        await self._process.communicate()


def outline(messages):
    """Either protocol's messages, in the form of `support.outline`."""
    lines = []
    for message in messages:
        if "parts" in message:
            lines += [_part(message["role"], part) for part in message["parts"]]
        elif isinstance(content := message.get("content"), list):
            lines += [_part("user", part | part.get("metadata", {})) for part in content]
        elif message["role"] == "activity":
            lines.append(_ACTIVITIES[message["activityType"]].format(**content))
        elif content and message["role"] != "tool":
            lines.append(_MARKS[message["role"]] + content)
    return [line for line in lines if line]


_MARKS = {"user": "> ", "assistant": "", "reasoning": "thinking "}
_ACTIVITIES = {
    "status": "[{state}] {label}",
    "card": "card {name}",
    "source": "source {title}",
    "notice": "",
}
_STATES = {
    "input-available": "running",
    "approval-requested": "waiting",
    "approval-responded": "waiting",
    "output-denied": "denied",
    "This step failed.": "failed",
    "This step was stopped.": "stopped",
}


def _part(role, part):
    match part:
        case {"type": "text" | "reasoning" as kind, "text": text}:
            return _MARKS[role if kind == "text" else kind] + text
        case {"filename": name}:
            return f"file {name}"
        case {"toolName": "activity", "title": title, "state": state}:
            shown = _STATES.get(part.get("errorText") or state) or part["output"]["state"]
            return f"[{shown}] {title}"
        case {"type": "data-steered", "data": data}:
            return f"> {data['text']}"
        case {"type": kind, "data": _}:
            return f"card {kind.removeprefix('data-')}"
        case {"sourceId": _, "title": title}:
            return f"source {title}"
    return ""


def chunks(body):
    """The JSON of each server-sent event."""
    lines = (body if isinstance(body, str) else body.decode()).split("\n\n")
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
