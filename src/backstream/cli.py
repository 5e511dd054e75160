"""The `backstream` command. Each command imports what it needs, so that `--help` is quick."""

import argparse
import errno
import functools
import importlib
import os
import socket
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from backstream.errors import BackstreamError, ConfigError


def main(argv: Sequence[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    _reporting(args.command, args)


def _reporting(command: Callable[..., None], *arguments: object) -> None:
    try:
        command(*arguments)
    except BackstreamError as error:
        sys.exit(f"backstream: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # As after `| head`. Python would flush again on the way out.
        os._exit(1)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="backstream", description="The backend for a streaming Claude agent that uses tools."
    )
    commands = parser.add_subparsers(required=True, title="commands", metavar="COMMAND")

    def add(command: Any) -> argparse.ArgumentParser:
        name, about = command.__name__.removeprefix("_"), command.__doc__
        subparser = commands.add_parser(name, help=about, description=about)
        subparser.set_defaults(command=command)
        return subparser

    demo = add(_demo)
    demo.add_argument("--model", metavar="ID", help="talk to Claude, not to a scripted stand-in")

    serve = add(_serve)
    serve.add_argument("target", metavar="MODULE:NAME", help="for example shop:app")
    serve.add_argument("--host", metavar="H", default="127.0.0.1", help="default: %(default)s")
    about = "processes; more than one needs a PostgreSQL store"
    serve.add_argument("--workers", metavar="N", type=_count, default=1, help=about)

    for server in (demo, serve):
        about = "default: %(default)s; 0 picks a free port"
        server.add_argument("--port", metavar="N", type=_port, default=8000, help=about)

    inspect = add(_inspect)
    inspect.add_argument("conversation", nargs="?", help="its id; without one, list the latest")
    about = "default: %(default)s"
    inspect.add_argument("--store", metavar="URL", type=_url, default="backstream.db", help=about)
    inspect.add_argument("--user", metavar="ID")
    inspect.add_argument("--agent", metavar="NAME")
    for style, about in (("full", "cut no text short"), ("json", "the records, one on each line")):
        inspect.add_argument(
            f"--{style}", dest="style", action="store_const", const=style, help=about
        )
    inspect.set_defaults(style="short")

    copy = add(_copy)
    copy.add_argument("source", type=_url, help="for example sqlite:///backstream.db")
    copy.add_argument("target", type=_url, help="for example postgresql://host/db")
    return parser


def _demo(args: argparse.Namespace) -> None:
    """Serve the demo agent and its chat page."""
    with _listen("127.0.0.1", args.port) as sock:
        from backstream.demo import demo_app

        with demo_app(args.model) as app:
            if not args.model:
                print("Replies are scripted. To talk to Claude, add --model claude-sonnet-5-6.")
            _run(app, sock)


def _serve(args: argparse.Namespace) -> None:
    """Serve an agent's app, any ASGI app, or a bare agent for this machine only."""
    with _listen(args.host, args.port) as sock:
        app = _app(args.target)
        if args.workers == 1:
            return _run(app, sock)
        from backstream.server import workers

        workers.check_stores(app)
        work = functools.partial(_reporting, _work, args.target, sock)
        return workers.supervise(args.workers, work, lambda: _announce(sock))


def _work(target: str, sock: socket.socket, on_ready: Callable[[], None]) -> None:
    from backstream.server.run import serve

    serve(_app(target), sock, on_ready)


def _inspect(args: argparse.Namespace) -> None:
    """Show a conversation's private journal: its calls, timings, retries and tokens."""
    import asyncio

    from backstream.inspection import inspect

    choice = {name: getattr(args, name) for name in ("conversation", "user", "agent", "style")}
    text = "\n".join(asyncio.run(inspect(args.store, **choice)))
    encoding = sys.stdout.encoding
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def _copy(args: argparse.Namespace) -> None:
    """Copy a SQLite store into PostgreSQL, and check the copy."""
    import asyncio

    from backstream.store import needing_driver

    with needing_driver():
        from backstream.store.copy import copy_store
    shown = time.monotonic()

    def progress(what: str, done: int, total: int) -> None:
        nonlocal shown
        if done == total or time.monotonic() - shown > 2:
            shown = time.monotonic()
            print(f"{what}: {done} of {total}", file=sys.stderr)

    counts = asyncio.run(copy_store(args.source, args.target, progress))
    print("Copied and checked:", ", ".join(f"{table} {count}" for table, count in counts.items()))


def _app(target: str) -> Any:
    from backstream import Agent

    app = _load(target)
    if isinstance(app, Agent):
        app = app.app(auth="local")
        print("A bare agent answers this machine only. For others, serve agent.app(auth=...).")
    if not callable(app) or isinstance(app, type):
        raise ConfigError(f"{target} is neither an Agent nor an ASGI app: name one.")
    return app


def _run(app: Any, sock: socket.socket) -> None:
    from backstream.server.run import serve

    serve(app, sock, lambda: _announce(sock))


def _announce(sock: socket.socket) -> None:
    host, port = sock.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    host = f"[{host}]" if ":" in host else host
    print(f"Serving at http://{host}:{port}/ (Ctrl+C stops)", flush=True)


def _url(text: str) -> str:
    """A file's path will do for SQLite."""
    is_path = "://" not in text and "password=" not in text and not text.startswith("sqlite:")
    return f"sqlite:///{text}" if is_path else text


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 1 up")
    return int(text)


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to 65535")
    return int(text)


def _listen(host: str, port: int) -> socket.socket:
    """A client that connects before the server has started waits in the backlog."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host.strip("[]"), port), family=family, backlog=4096)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise ConfigError(f"Port {port} is in use: choose another with --port.") from error
        advice = "check --host and --port"
        raise ConfigError(f"Cannot listen on {host}:{port}: {advice}. {error.strerror}") from error


def _load(target: str) -> Any:
    """Import `MODULE:NAME`. A fault in the module's own code keeps its traceback."""
    path, _, name = target.rpartition(":")
    module_name = ".".join(Path(path.removesuffix(".py")).parts)  # `./shop/app.py` works too.
    if not all(part.isidentifier() for part in name.split(".")) or module_name[:1] in "./":
        raise ConfigError(
            f"Expected MODULE:NAME, as in shop:app for `app` in ./shop.py, not {target!r}."
        )
    sys.path.insert(0, os.getcwd())
    try:
        value = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        raise ConfigError(
            f"There is no module {module_name!r}: check its name, and run this from its folder."
        ) from error
    except BackstreamError as error:
        frames = traceback.extract_tb(error.__traceback__)
        place = [frame for frame in frames if frame.name == "<module>"][-1]
        raise ConfigError(f"{Path(place.filename).name}:{place.lineno}: {error}") from error
    for part in name.split("."):
        if not hasattr(value, part):
            raise ConfigError(f"{module_name} has no {name!r}: name its Agent or its app.")
        value = getattr(value, part)
    return value
