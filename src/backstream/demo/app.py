"""Puts the demo together, in a temporary folder."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from anthropic import AsyncAnthropic
from starlette.applications import Starlette
from starlette.routing import Mount, WebSocketRoute
from starlette.staticfiles import StaticFiles
from starlette.websockets import WebSocket

from backstream import Page
from backstream.demo.agent import demo_agent
from backstream.demo.script import SCRIPTED_SUGGESTIONS, SUGGESTIONS, Script
from backstream.demo.shop import Shop
from backstream.demo.tap import Tap
from backstream.errors import Refused
from backstream.testing import FakeClaude, HTTPError, Reply, Request


@contextmanager
def demo_app(model: str | None = None, pace: float = 1) -> Iterator[Starlette]:
    """With no `model` a script plays Claude. `pace` scales the pauses that make it watchable."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="backstream-demo-")))
        tap = Tap()
        if model:
            client = AsyncAnthropic(http_client=tap.http_client(trust_env=True))
            notice = f"Replies come from {model}. The weather and the shop are sample data."
        else:
            claude = stack.enter_context(_scripted_claude(pace))
            client = claude.client(http_client=tap.http_client(trust_env=False))
            notice = "Replies are scripted, not from Claude. The tools really run, on sample data."
        shop = Shop(folder / "shop.db")
        agent = demo_agent(model or "claude-sonnet-5-6", client, shop, pause_s=0.8 * pace)
        page = Page(
            title="Backstream demo",
            greeting="Ask about the weather, or an order",
            suggestions=[*SUGGESTIONS, *([] if model else SCRIPTED_SUGGESTIONS)],
            notice=notice,
            scripts=["demo/demo.js"],
            styles=["demo/demo.css"],
        )
        app = agent.app(auth="local", store=f"sqlite:///{folder / 'chat.db'}", page=page)

        async def raw_stream(socket: WebSocket) -> None:
            try:
                await app.gate.admit(socket)
            except Refused:
                await socket.close()
            else:
                await tap.feed(socket)

        routes = [
            WebSocketRoute("/demo/raw", raw_stream),
            Mount("/demo", StaticFiles(directory=Path(__file__).with_name("static"))),
            Mount("", app),
        ]
        yield Starlette(routes=routes, lifespan=app.lifespan)


def _scripted_claude(pace: float) -> FakeClaude:
    script = Script(delay_s=0.025 * pace, retry_after_s=2 * pace)

    def respond(request: Request) -> Reply | HTTPError:
        claude.requests.clear()  # Nobody reads them, and each holds a whole history.
        return script.respond(request)

    claude = FakeClaude(respond=respond)
    return claude
