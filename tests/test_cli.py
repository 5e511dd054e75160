"""The `backstream` command, in a process of its own."""

import os
import signal
import socket
import subprocess
import sys

import pytest
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.routing import Mount
from support import serving_process

from backstream.server.run import backends_in
from backstream.testing import ToolUse

AGENT = """\
from backstream import Agent

agent = Agent("claude-sonnet-5-6")
"""
SHOP = f'''{AGENT}
@agent.tool(status="Counting")
def stock() -> int:
    """Count the stock."""
    return 7
'''
APP = 'app = agent.app(auth=lambda connection: connection.headers.get("x-user"))\n'
API = 'from fastapi import FastAPI\napi = FastAPI()\napi.mount("/chat", app)\n'


def failure(folder, *arguments):
    """What a command that must fail says."""
    command = [sys.executable, "-m", "backstream", *arguments]
    env = os.environ | {"HOME": str(folder), "XDG_CONFIG_HOME": str(folder)}  # No saved profile.
    ended = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=60)
    assert ended.returncode
    assert "Serving at" not in ended.stdout
    return ended.stderr


def one_line(folder, *arguments):
    [line] = failure(folder, *arguments).splitlines()
    return line


@pytest.mark.parametrize(
    ("source", "target", "prefix"),
    [
        (SHOP, "shop:agent", ""),
        (SHOP + APP, "./shop.py:app", ""),
        (SHOP + APP + API, "shop:api", "/chat"),
    ],
    ids=["agent", "app", "fastapi"],
)
async def test_serve(claude, tmp_path, source, target, prefix):
    (tmp_path / "shop.py").write_text(source)
    claude.script(ToolUse("stock"), "Seven.")
    async with serving_process(tmp_path, target, claude.env) as server:
        server.url += prefix
        tab = await server.tab()
        await tab.ask("How many?")
        assert tab.outline == ["> How many?", "[done] Counting", "Seven.", "<complete>"]
        assert b"<backstream-chat" in (await server.http("GET", "/")).data
        stranger = {"x-forwarded-for": "203.0.113.9"}
        assert (await server.http("GET", "/conversations", headers=stranger)).status == 401
        server.process.send_signal(signal.SIGINT)
        assert await tab.close_code() == 1012
        assert await server.process.wait() in (0, 130)
    assert (tmp_path / "backstream.db").exists()


@pytest.mark.parametrize(
    ("source", "target", "advice"),
    [
        ("", "shop", "Expected MODULE:NAME"),
        ("", "shop:", "Expected MODULE:NAME"),
        ("", "shp:app", "no module 'shp': check its name"),
        ("", "shop:app", "shop has no 'app'"),
        ("app = 7", "shop:app", "neither an Agent nor an ASGI app"),
        (AGENT, "shop:agent", "set ANTHROPIC_API_KEY"),
        (
            f"{AGENT}import socket\n@agent.tool\ndef ping(peer: socket.socket): ...",
            "shop:agent",
            "shop.py:5: Tool 'ping'",
        ),
    ],
    ids=["no colon", "no name", "module", "name", "no app", "key", "signature"],
)
def test_a_mistake_gets_one_line(tmp_path, source, target, advice):
    (tmp_path / "shop.py").write_text(source)
    assert advice in one_line(tmp_path, "serve", target, "--port", "0")


def test_the_demo_needs_a_key_for_a_real_model(tmp_path):
    arguments = ["demo", "--port", "0", "--model", "claude-sonnet-5-6"]
    assert "set ANTHROPIC_API_KEY" in one_line(tmp_path, *arguments)


@pytest.mark.parametrize("command", [["demo"], ["serve", "shop:app"]], ids=["demo", "serve"])
def test_a_busy_port(tmp_path, command):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        line = one_line(tmp_path, *command, "--port", str(port))
    assert line == f"backstream: Port {port} is in use: choose another with --port."


def test_a_fault_in_the_users_module_keeps_its_traceback(tmp_path):
    (tmp_path / "shop.py").write_text("import not_installed")
    said = failure(tmp_path, "serve", "shop:app", "--port", "0")
    assert 'shop.py", line 1' in said
    assert "No module named 'not_installed'" in said


def test_serve_finds_an_app_behind_middleware(agent, store):
    app = agent.app(auth="local", store=store)
    mount = Mount("/chat", app, middleware=[Middleware(GZipMiddleware)])
    assert list(backends_in(GZipMiddleware(Starlette(routes=[mount])))) == [app.backend]
