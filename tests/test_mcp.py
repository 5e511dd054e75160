import asyncio
import importlib.util
import socket
import subprocess
import sys
from contextlib import aclosing, closing
from pathlib import Path

import psutil
import pytest
from mcp.client.oauth import BearerAuth

from backstream.errors import ConfigError, OutcomeUnknown, ToolError
from backstream.tools import mcp, mcp_link
from backstream.tools.context import Context
from backstream.tools.mcp import MCPServer
from backstream.tools.results import to_content

SCRIPT = Path(__file__).with_name("mcp_server.py")
TOKEN = {"Authorization": "Bearer token"}


class Notes(asyncio.Queue):
    progress = asyncio.Queue.put_nowait


class HTTPServer:
    """The test server, which can be stopped and started again on its port."""

    def __init__(self, log):
        self.log, self.port = log, 0
        self.start()
        self.url = f"http://127.0.0.1:{self.port}/mcp"

    def start(self):
        with socket.create_server(("127.0.0.1", self.port)) as listener:
            self.port, fd = listener.getsockname()[1], listener.fileno()
            command = [sys.executable, SCRIPT, self.log, str(fd)]
            self.process = subprocess.Popen(command, pass_fds=[fd])

    def close(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    with closing(HTTPServer(tmp_path_factory.mktemp("mcp") / "log")) as server:
        yield server


def stdio(log, **options):
    return MCPServer(command=sys.executable, args=[SCRIPT, log], **options)


async def by_name(server):
    return {tool.name: tool for tool in await server.tools()}


async def call(server, name, notes=None, **input):
    tool = (await by_name(server))[name]
    return await tool.invoke(tool.validate(input), Context("ada", "c", None, channel=notes))


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


async def cancel_a_call(server, log):
    before = log.read_text().count("cancelled")
    hanging = asyncio.create_task(call(server, "hang", notes := Notes()))
    await notes.get()
    hanging.cancel()
    await until(lambda: log.read_text().count("cancelled") > before)


async def test_stdio_server_is_started_once_shared_and_closed(tmp_path, monkeypatch):
    monkeypatch.setenv("PRIVATE", "key")
    server = stdio(log := tmp_path / "log", env={"SHOP": "north"}, cwd=tmp_path)
    async with aclosing(server):
        opener = asyncio.create_task(server.tools())
        await until(lambda: server._links)
        opener.cancel()
        [pid] = set(await asyncio.gather(*(call(server, "pid") for _ in range(5))))
        assert await call(server, "environment") == f"{tmp_path} north None"
        await cancel_a_call(server, log)
        assert await call(server, "pid") == pid
        assert await server.tools() is await server.tools()
    assert not psutil.pid_exists(int(pid))


async def test_stdio_server_that_dies_is_restarted_and_nothing_is_resent(tmp_path, caplog):
    async with aclosing(stdio(log := tmp_path / "log")) as server:
        with pytest.raises(OutcomeUnknown):
            await call(server, "die")
        pid = await call(server, "pid")

        caplog.clear()
        tool = (await by_name(server))["pid"]
        psutil.Process(int(pid)).kill()
        await until(lambda: "exited" in caplog.text)
        assert await tool.invoke({}, Context("ada", "c", None)) != pid
    assert log.read_text().split() == ["die", "pid", "pid"]


def test_server_moves_between_event_loops_and_leaves_no_child(tmp_path):
    server = stdio(tmp_path / "log")
    for _ in range(2):
        assert not psutil.pid_exists(int(asyncio.run(call(server, "pid"))))


async def test_silent_server_delays_only_the_first_turn(monkeypatch, caplog):
    monkeypatch.setattr(mcp, "RETRY_WAIT_S", 0)
    before = set(psutil.Process().children())
    args = ["-c", "import sys; sys.stdin.read()"]
    async with aclosing(
        MCPServer(command=sys.executable, args=args, connect_timeout=0.1)
    ) as server:
        assert await server.tools() == ()
        await until(lambda: "no answer" in caplog.text)
        server._connect_timeout = 3600
        assert await server.tools() == ()
        await until(lambda: set(psutil.Process().children()) - before)
    assert not set(psutil.Process().children()) - before


async def test_failures_to_connect_are_logged_without_secrets(http, tmp_path, caplog):
    for server in (
        MCPServer(command=tmp_path / "absent", args=["--key=hunter2"]),
        MCPServer(url=f"{http.url}?key=hunter2"),
    ):
        async with aclosing(server):
            assert await server.tools() == ()
            await until(lambda: f"{server.name} is unavailable" in caplog.text)  # noqa: B023
    assert "hunter2" not in caplog.text


@pytest.mark.parametrize("headers", [{}, {"x-legacy": "1"}], ids=["current", "with sessions"])
async def test_http_calls_progress_and_cancellation(http, headers):
    async with aclosing(
        MCPServer(url=http.url, headers=headers, auth=BearerAuth("token"))
    ) as server:
        await call(server, "count", notes := Notes())
        assert await notes.get() == "25%"
        await cancel_a_call(server, http.log)
        with pytest.raises(ToolError, match="fail") as failure:
            await call(server, "fail")
        assert not isinstance(failure.value, OutcomeUnknown)


async def test_http_server_that_dies_is_reconnected_and_nothing_is_resent(tmp_path):
    with closing(HTTPServer(log := tmp_path / "log")) as http:
        current = MCPServer(url=http.url, headers=TOKEN)
        idle, legacy = (MCPServer(url=http.url, headers=TOKEN | {"x-legacy": "1"}) for _ in "12")
        async with aclosing(current), aclosing(idle), aclosing(legacy):
            await idle.tools()
            hanging = asyncio.create_task(call(current, "hang", notes := Notes()))
            await notes.get()
            with pytest.raises(OutcomeUnknown):  # Its attempts to resume can't connect.
                await call(legacy, "die")
            with pytest.raises(OutcomeUnknown):
                await hanging
            with pytest.raises(ToolError, match="did not run"):
                await call(current, "pid")
            http.close()
            http.start()
            for server in (current, idle, legacy):
                assert await call(server, "pid") == str(http.process.pid)
    assert log.read_text().split() == ["hang", "die", "pid", "pid", "pid"]


async def test_names_and_schemas_are_adapted_or_left_out(http, caplog):
    async with aclosing(MCPServer(url=http.url, headers=TOKEN)) as server:
        tools = await by_name(server)
        assert not {"broken", "dangling"} & tools.keys()
        assert "'broken' is left out" in caplog.text and "'dangling' is left out" in caplog.text

        assert await call(server, "files_read") == "files_read {}"
        [dotted] = [name for name in tools if name.startswith("files_read_")]
        assert await call(server, dotted) == "files.read {}"
        [long] = [name for name in tools if name.startswith("xxx")]
        assert await call(server, long) == "x" * 100 + " {}"
        assert await call(server, "odata", _filter="a") == "odata {'$filter': 'a'}"

        either = tools["either"].definition["input_schema"]
        assert set(either["properties"]) == {"id", "email", "shop"}
        assert either["required"] == ["shop"] and "anyOf" not in either


async def test_results_with_files(http):
    async with aclosing(MCPServer(url=http.url, headers=TOKEN)) as server:
        image, audio, text = await to_content(await call(server, "picture"), 1000)
    assert image["source"]["media_type"] == "image/png"
    assert "audio was left out" in audio["text"]
    assert text["text"] == "Notes"


async def test_options_filters_and_hints(http, caplog):
    server = MCPServer(
        url=http.url,
        headers=TOKEN,
        prefix="shop",
        include=["echo", "count", "pid", "die"],
        exclude=["die"],
        status="Asking the shop",
        options={"echo": {"approve": "Say {text}?", "read_only": False}, "ehco": {}},
        trust_hints=True,
        show_progress=True,
    )
    ctx = Context("ada", "c", None)
    async with aclosing(server), aclosing(MCPServer(url=http.url, headers=TOKEN)) as wary:
        tools = await by_name(server)
        assert list(tools) == ["shop_count", "shop_echo", "shop_pid"]
        assert await tools["shop_echo"].question({"text": "hi"}, ctx) == "Say hi?"
        assert await tools["shop_pid"].question({}, ctx) is None
        assert tools["shop_echo"].label({}, ctx) == "Asking the shop"
        assert tools["shop_pid"].read_only and not tools["shop_echo"].read_only
        assert "has no tool 'ehco'" in caplog.text
        await call(server, "shop_count", notes := Notes())
        assert await notes.get() == "Reading /srv/secret"
        assert not any(tool.read_only for tool in await wary.tools())
    async with aclosing(server):
        assert await call(server, "shop_pid") == str(http.process.pid)


async def test_a_changed_tool_list_is_noticed(http, monkeypatch):
    async with aclosing(MCPServer(url=http.url, headers=TOKEN)) as server:
        await call(server, "learn")
        assert "learnt" not in await by_name(server)
        monkeypatch.setattr(mcp_link, "RELIST_S", 0)
        while "learnt" not in await by_name(server):
            await asyncio.sleep(0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either command="),
        ({"command": "a", "url": "http://localhost"}, "either command="),
        ({"url": "localhost:8000/mcp"}, "http"),
        ({"command": "a", "args": "-y server"}, "a list"),
        ({"command": "a", "aprove": True}, "no option aprove="),
        ({"command": "a", "options": {"b": {"aprove": True}}}, "no option aprove="),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(ConfigError, match=message):
        MCPServer(**options)


def test_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ConfigError, match=r"pip install 'backstream\[mcp\]'"):
        MCPServer(command="a")
