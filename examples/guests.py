"""A chat for a public site: no login, signed guest ids, and one daily budget for everyone.

GUEST_SECRET=$(openssl rand -hex 32) SITE=https://www.example.com uvicorn examples.guests:app

Keep the secret from one start to the next, or guests lose their conversations. On the site:

<script type="module" src="https://chat.example.com/widget.js"></script>
"""

import hmac
import os
import secrets
import sqlite3
from contextlib import closing

from starlette.applications import Starlette
from starlette.requests import HTTPConnection, Request
from starlette.responses import Response
from starlette.routing import Mount, Route

from backstream import Agent, Context, Limits, Usage

SECRET = os.environ["GUEST_SECRET"].encode()
SITE = os.environ["SITE"]
DOLLARS_PER_DAY = float(os.environ.get("DOLLARS_PER_DAY", "20"))
DOLLARS_PER_MILLION_TOKENS = {  # Put your model's prices here.
    "input_tokens": 3.00,
    "output_tokens": 15.00,
    "cache_read_input_tokens": 0.30,
    "cache_creation_input_tokens": 3.75,
}

agent = Agent(
    "claude-sonnet-5-6",
    system="You answer visitors' questions about the shop.",
    max_tokens=2000,
    # The budget is checked as a turn begins. These bound what running turns can add to it.
    limits=Limits(max_running_turns=20, max_steps=5, max_frame_bytes=20_000, max_file_bytes=1),
)


def sign(guest: str) -> str:
    return f"{guest}.{hmac.new(SECRET, guest.encode(), 'sha256').hexdigest()}"


def current_guest(connection: HTTPConnection) -> str | None:
    token = connection.headers.get("authorization", "").removeprefix("Bearer ")
    guest = token.partition(".")[0]
    return guest if hmac.compare_digest(token.encode(), sign(guest).encode()) else None


def spend(dollars: float) -> float:
    """Add to today's total, and return it. It is on disk, so a restart does not reset it."""
    with closing(sqlite3.connect("budget.db")) as db, db:
        db.execute("CREATE TABLE IF NOT EXISTS spent (day TEXT PRIMARY KEY, dollars REAL)")
        [(total,)] = db.execute(
            "INSERT INTO spent VALUES (date('now'), ?) ON CONFLICT (day)"
            " DO UPDATE SET dollars = dollars + excluded.dollars RETURNING dollars",
            (dollars,),
        )
    return float(total)


@agent.before_turn
def check_budget(ctx: Context) -> str | None:
    # Anyone can become a new guest, so a limit for each guest would limit nothing.
    if spend(0) >= DOLLARS_PER_DAY:
        return "The assistant has reached today's limit. Please come back tomorrow."
    return None


@agent.on_usage
def count(ctx: Context, usage: Usage) -> None:
    prices = DOLLARS_PER_MILLION_TOKENS.items()
    spend(sum(getattr(usage, kind) * price for kind, price in prices) / 1e6)


# A token, since browsers block the cookies of a chat that is served from another site.
WIDGET = """
import "./static/backstream.js";

const chat = document.createElement("backstream-chat");
chat.launcher = true;
chat.nofiles = true;
chat.token = async (refused) => {
  if (refused || !localStorage.backstreamGuest) {
    const response = await fetch(new URL("guest", import.meta.url), { method: "POST" });
    localStorage.backstreamGuest = await response.text();
  }
  return localStorage.backstreamGuest;
};
document.body.append(chat);
"""
FOR_SITE = {"Access-Control-Allow-Origin": SITE}


async def widget(request: Request) -> Response:
    return Response(WIDGET, headers=FOR_SITE, media_type="text/javascript")


async def new_guest(request: Request) -> Response:
    return Response(sign(f"guest-{secrets.token_hex(16)}"), headers=FOR_SITE)


app = Starlette(
    routes=[
        Route("/widget.js", widget),
        Route("/guest", new_guest, methods=["POST"]),
        Mount("/", agent.app(auth=current_guest, origins=[SITE])),
    ]
)
