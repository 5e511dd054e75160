"""Three nodes behind nginx, with busy conversations, while nodes and the database fail.

Run `python benchmarks/soak.py`. It exits with 1 unless all four counts of faults are zero.
"""

import argparse
import asyncio
import contextlib
import itertools
import os
import random
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

import asyncpg
import msgspec
from websockets.asyncio.client import connect
from websockets.exceptions import WebSocketException

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "tests"))

from postgres import Cluster  # noqa: E402

from backstream import Transcript  # noqa: E402
from backstream import events as e  # noqa: E402
from backstream.testing import FakeClaude, Reply, ToolUse  # noqa: E402

FAULTS = ["kill", "freeze", "restart database", "restart node", "pause", "crash database"]
SETTLE_S = 90
decode = msgspec.json.Decoder(e.Event).decode


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def respond(request):
    """A message `TOOL ORDER` gets that call. The words differ, so that a stale attempt shows."""
    words = " ".join(f"w{random.randrange(1000)}" for _ in range(16))
    asked = re.match(
        r"(pay|refund|look_up) (\S+)", request.messages[-1]["content"][-1].get("text", "")
    )
    if asked and request.body.get("tool_choice", {}).get("type") != "none":
        call = ToolUse(asked[1], {"order": asked[2], "seconds": round(random.random(), 2)})
        return Reply(words[:20], call, chunk=16, delay_s=0.1)
    return Reply(words, chunk=8, delay_s=0.1)


class Tab:
    """A client that keeps the protocol: it resumes, and resends until it is acknowledged."""

    def __init__(self, port, name, tally):
        self.transcript, self.synced = Transcript(), False
        self._url, self._name = f"ws://127.0.0.1:{port}/ws?conversation={name}", name
        self._tally = tally
        self._socket = None
        self._unacknowledged = {}

    async def run(self):
        while True:
            url, headers = (
                f"{self._url}&after={self.transcript.cursor or ''}",
                {"x-user": self._name},
            )
            with contextlib.suppress(OSError, WebSocketException):
                async with connect(
                    url, additional_headers=headers, proxy=None, ping_interval=None, open_timeout=5
                ) as self._socket:
                    async for frame in self._socket:
                        await self._hear(decode(frame))
            self._socket, self.synced = None, False
            self._tally["reconnections"] += 1
            await asyncio.sleep(random.uniform(0.1, 1))

    async def _hear(self, event):
        self.transcript.apply(event)
        if isinstance(event, e.User | e.Queued):
            self._unacknowledged.pop(event.id, None)
        elif isinstance(event, e.Synced):
            self.synced = True
            for id, text in list(self._unacknowledged.items()):
                await self.command("send", id=id, text=text)
        elif isinstance(event, e.Error):
            self._tally[f"error frames: {event.code}"] += 1
            if text := self._unacknowledged.get(event.id):
                await self.command("send", id=event.id, text=text)

    async def send(self, id, text):
        self._unacknowledged[id] = text
        await self.command("send", id=id, text=text)

    async def command(self, type, **fields):
        if self.synced:
            with contextlib.suppress(WebSocketException):
                await self._socket.send(msgspec.json.encode({"type": type, **fields}), text=True)

    def refresh(self):
        if self._socket:
            self._socket.transport.abort()

    def has_finished(self, ids):
        items = self.transcript.items
        seen = {item.id for item in items if isinstance(item, e.User)}
        return seen >= set(ids) and (not ids or isinstance(items[-1], e.Done))


class Person:
    """One conversation in two tabs, which nginx puts on any nodes."""

    def __init__(self, port, name, tally):
        self.name, self.sent = name, []
        self.tabs = [Tab(port, name, tally) for _ in range(2)]

    async def talk(self, until, think_s):
        while time.monotonic() + (pause := random.uniform(0, 2 * think_s)) < until:
            await asyncio.sleep(pause)
            for _ in range(random.choice([1, 1, 1, 2])):
                self.sent.append(id := f"{self.name}-{len(self.sent)}")
                tool = random.choice(["pay", "pay", "refund", "look_up", "chat"])
                await random.choice(self.tabs).send(id, f"{tool} {id}")
            while not all(tab.has_finished(self.sent) for tab in self.tabs):
                await asyncio.sleep(0.5)
                tab = random.choice(self.tabs)
                if random.random() < 0.02:
                    await tab.command("stop")
                elif random.random() < 0.05:  # This also brings work to a restarted node.
                    tab.refresh()
                for item in tab.transcript.items[-2:]:
                    if isinstance(item, e.Activity) and item.state == "waiting":
                        await tab.command("decide", id=item.id, approved=True)


class Node:
    def __init__(self, folder, env, url):
        self.port, self._folder, self._env, self._url = free_port(), folder, env, url

    async def sql(self, query, *arguments):
        db = await asyncpg.connect(self._url)
        try:
            return await db.fetchval(query, *arguments)
        finally:
            await db.close()

    async def start(self):
        """Nodes start one at a time, so the one that is new in the table is this one."""
        ids = "SELECT array_agg(id) FROM backstream.nodes"
        known = None
        with contextlib.suppress(asyncpg.UndefinedTableError):
            known = await self.sql(ids)
        with (self._folder / "nodes.log").open("a") as log:
            command = ("-m", "backstream", "serve", "node_app:app", "--port", str(self.port))
            self.process = subprocess.Popen(
                [sys.executable, *command], cwd=self._folder, env=self._env, stdout=log, stderr=log
            )
        while True:
            await asyncio.sleep(0.2)
            if self.process.poll() is not None:
                raise RuntimeError(f"A node did not start: see {self._folder}/nodes.log")
            with contextlib.suppress(asyncpg.UndefinedTableError):
                if new := set(await self.sql(f"{ids} WHERE agents <> '{{}}'") or ()) - set(
                    known or ()
                ):
                    [self.id] = new
                    return

    async def takeover_s(self):
        """How long until others have picked up all that this node was running."""
        began = time.monotonic()
        query = "SELECT count(*) FROM backstream.conversations WHERE writer = $1 AND due = 0"
        while await self.sql(query, self.id) and time.monotonic() - began < SETTLE_S:
            await asyncio.sleep(0.2)
        return time.monotonic() - began

    def kill(self):
        if hasattr(self, "process"):
            self.process.kill()
            self.process.wait()


async def break_things(nodes, cluster, until, every_s, takeovers):
    for fault in itertools.cycle(FAULTS):
        await asyncio.sleep(random.uniform(0.5, 1.5) * every_s)
        if time.monotonic() > until:
            return
        node, took_s = random.choice(nodes), 0
        if fault.endswith("database"):
            await asyncio.to_thread(cluster.stop, "immediate" if "crash" in fault else "fast")
            await asyncio.to_thread(cluster.start)
        elif fault in ("freeze", "pause"):
            node.process.send_signal(signal.SIGSTOP)
            # A pause ends at about the moment of the takeover, on either side of it.
            took_s = await (
                node.takeover_s() if fault == "freeze" else asyncio.sleep(random.uniform(8, 12), 0)
            )
            node.process.send_signal(signal.SIGCONT)
        else:
            node.process.send_signal(signal.SIGKILL if fault == "kill" else signal.SIGTERM)
            took_s = await node.takeover_s()
            await asyncio.to_thread(node.process.wait)
            await node.start()
        takeovers[fault].append(took_s)
        print(f"{fault}{f': taken over in {took_s:.1f} s' if took_s else ''}", flush=True)


@contextlib.contextmanager
def nginx(folder, nodes):
    """With the manual's own configuration, on free ports."""
    config = re.search(r"```nginx\n(.*?)```", (ROOT / "docs/deploy.md").read_text(), re.S)[1]
    port = free_port()
    config = re.sub(r":800(\d)", lambda match: f":{nodes[int(match[1]) - 1].port}", config)
    config = config.replace("listen 80;", f"listen 127.0.0.1:{port};")
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    paths = "".join(f"{kind}_temp_path {kind};" for kind in kinds)
    (folder / "nginx.conf").write_text(
        "daemon off; master_process off; pid nginx.pid; events { worker_connections 4096; }"
        f" http {{ access_log off; {paths} {config} }}"
    )
    program = shutil.which("nginx") or "/usr/sbin/nginx"
    with subprocess.Popen(
        [program, "-p", folder, "-c", "nginx.conf", "-e", "nginx.log"]
    ) as process:
        try:
            yield port
        finally:
            process.kill()


async def soak(args, folder, stack):
    cluster = stack.enter_context(Cluster())
    claude = stack.enter_context(FakeClaude(respond=respond))
    env = claude.env | {"NODE_STORE": cluster.url(), "PYTHONPATH": os.pathsep.join(sys.path)}
    nodes = [Node(folder, env, cluster.url()) for _ in range(3)]
    for node in nodes:
        stack.callback(node.kill)
        await node.start()
    port = stack.enter_context(nginx(folder, nodes))

    tally, takeovers = Counter(), defaultdict(list)
    people = [Person(port, f"c{number}", tally) for number in range(args.conversations)]
    until = time.monotonic() + args.seconds
    async with asyncio.TaskGroup() as tasks:
        clients = [tasks.create_task(tab.run()) for person in people for tab in person.tabs]
        talks = [tasks.create_task(person.talk(until, args.think_s)) for person in people]
        await break_things(nodes, cluster, until, args.every_s, takeovers)
        await asyncio.wait(talks, timeout=SETTLE_S)
        witnesses = [Tab(port, person.name, tally) for person in people]
        clients += [tasks.create_task(tab.run()) for tab in witnesses]
        async with asyncio.timeout(SETTLE_S):
            while not all(tab.synced for tab in witnesses):
                await asyncio.sleep(0.1)
        for task in clients + talks:
            task.cancel()

    effects = Counter((folder / "effects").read_text().split())
    lost = differing = 0
    for person, witness in zip(people, witnesses, strict=True):
        items = witness.transcript.items
        said = [item.id for item in items if isinstance(item, e.User)]
        endings = [item.reason for item in items if isinstance(item, e.Done)]
        lost += len(set(person.sent) - set(said)) + len(said) - len(endings)
        repeated = len(said) != len(set(said))
        if repeated or any(tab.transcript.items != items for tab in person.tabs):
            differing += 1
            print(
                f"{person.name} differs:",
                *(t.transcript.items[-6:] for t in (witness, *person.tabs)),
                sep="\n",
            )
        tally.update(f"turns that ended {reason}" for reason in endings)
        tally.update(f"calls {item.state}" for item in items if isinstance(item, e.Activity))
    tally["messages"], tally["effects"] = sum(len(each.sent) for each in people), effects.total()
    tally["tracebacks in the nodes' log"] = (folder / "nodes.log").read_text().count("Traceback")
    faults = {
        "lost messages": lost,
        "repeated effects": effects.total() - len(effects),
        "differing transcripts": differing,
        "rejected requests": len(claude.rejected),
    }
    print()
    for fault, times in takeovers.items():
        print(f"{fault}: {len(times)}", f"(slowest takeover {max(times):.1f} s)" * any(times))
    for name, count in [*sorted(tally.items()), *faults.items()]:
        print(f"{name}: {count}")
    return any(faults.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--conversations", type=int, default=200)
    parser.add_argument("--think-s", type=float, default=10, help="the mean pause between turns")
    parser.add_argument("--every-s", type=float, default=10, help="the mean pause between faults")
    folder = Path(tempfile.mkdtemp(prefix="backstream-soak-"))
    print(f"Logs are in {folder}", flush=True)
    with contextlib.ExitStack() as stack:
        sys.exit(asyncio.run(soak(parser.parse_args(), folder, stack)))


if __name__ == "__main__":
    main()
