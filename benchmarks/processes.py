"""The servers under test: how each is started, and what it costs."""

import asyncio
import ctypes
import os
import socket
import subprocess
import sys
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

import psutil
from clients import AgUi, AiSdk, Client, Relayed, WebSocket, WrongResult
from install import NODE, PYTHON, SOURCES


@dataclass(frozen=True)
class Kind:
    name: str
    command: list[str | Path]  # The port is appended.
    client: type[Client] = WebSocket
    mount: str = ""
    env: dict[str, str] = field(default_factory=dict)

    def but(self, name: str, **env: str) -> "Kind":
        return replace(self, name=name, env=self.env | env)


BACKSTREAM = Path(sys.executable).with_name("backstream")
OURS = Kind("Backstream", [BACKSTREAM, "serve", "ours:app", "--port"])
MOUNTED = Kind("Backstream in FastAPI", [sys.executable, "ours_mounted.py"], mount="/chat")
STREAM = Kind("Backstream agent.stream", [sys.executable, "ours_stream.py"])
OURS_AI_SDK = replace(OURS, name="Backstream /ai-sdk", client=AiSdk)
OURS_AG_UI = replace(OURS, name="Backstream /ag-ui", client=AgUi)

BASELINE = Kind("Baseline", [PYTHON, "baseline.py"])
TOOL_RUNNER = Kind("SDK tool_runner", [PYTHON, "with_tool_runner.py"])
PYDANTIC_AI = Kind("pydantic-ai", [PYTHON, "with_pydantic_ai.py"])
PYDANTIC_AI_SDK = replace(PYDANTIC_AI, name="pydantic-ai AI SDK adapter", client=AiSdk)
PYDANTIC_AG_UI = replace(PYDANTIC_AI, name="pydantic-ai AG-UI adapter", client=AgUi)
LANGGRAPH = Kind("LangGraph", [PYTHON, "with_langgraph.py"])
VERCEL = Kind("Vercel AI SDK", ["node", NODE / "vercel.mjs"])
TYPESCRIPT = Kind("TypeScript SDK, raw", ["node", NODE / "raw.mjs"])
RELAY = Kind("Byte relay", [PYTHON, "relay.py"], client=Relayed)

# Nothing else is inherited, so no real key, proxy or tracing setting reaches a server.
ENV = {
    "PATH": os.environ["PATH"],
    "PYTHONPATH": os.environ.get("PYTHONPATH", ""),
    "ANTHROPIC_API_KEY": "dummy",
    "LANGSMITH_TRACING": "false",
    "DO_NOT_TRACK": "1",
    "NODE_ENV": "production",
}


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def cpu_s(pid: int) -> float:
    """The CPU time of a process, with all its threads and children, living or ended."""
    # A process's own clock counts nanoseconds; /proc counts ticks of 10 ms.
    clock = ctypes.c_int()
    ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock))
    try:
        process = psutil.Process(pid)
        times, children = process.cpu_times(), process.children()
        own = time.clock_gettime(clock.value) + times.children_user + times.children_system
    except (psutil.NoSuchProcess, OSError):
        return 0
    return own + sum(cpu_s(child.pid) for child in children)


class Server:
    def __init__(self, kind: Kind, env: dict[str, str], log: Path) -> None:
        self.kind, self.log, self.port = kind, log, free_port()
        self.env = ENV | env | kind.env
        self.url = f"http://127.0.0.1:{self.port}{kind.mount}"

    async def start(self) -> None:
        with self.log.open("ab") as log:
            command = [*self.kind.command, str(self.port)]
            self.process = subprocess.Popen(
                command, cwd=SOURCES, env=self.env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        while self.process.poll() is None:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self.port)) == 0:
                    return
            await asyncio.sleep(0.01)
        raise WrongResult(f"{self.kind.name} did not start")

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def cpu_s(self) -> float:
        return cpu_s(self.process.pid)

    def memory_bytes(self) -> int:
        return psutil.Process(self.process.pid).memory_info().rss

    def open_sockets(self) -> int:
        sockets = psutil.Process(self.process.pid).net_connections("tcp4")
        return sum(s.status == "ESTABLISHED" and s.laddr.port == self.port for s in sockets)
