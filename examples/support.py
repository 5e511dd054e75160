"""A shop's support agent behind a password login, mounted in FastAPI.

pip install fastapi python-multipart
backstream serve examples.support:api

Each new account gets one sample order. Before going public, serve it over HTTPS and limit login
attempts at your proxy.
"""

import hashlib
import hmac
import secrets
import sqlite3
import time
from contextlib import closing
from decimal import Decimal
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Form, HTTPException, Request
from fastapi.responses import HTMLResponse, RedirectResponse, Response
from pydantic import Field
from starlette.requests import HTTPConnection

from backstream import Agent, Context, ToolError

SESSION_S = 7 * 86_400
SCHEMA = """
CREATE TABLE IF NOT EXISTS customers (id TEXT PRIMARY KEY, email TEXT UNIQUE, password BLOB);
CREATE TABLE IF NOT EXISTS sessions (digest TEXT PRIMARY KEY, customer TEXT, expires REAL);
CREATE TABLE IF NOT EXISTS orders (id INTEGER PRIMARY KEY, customer TEXT, item TEXT, cents INTEGER);
CREATE TABLE IF NOT EXISTS refunds (call TEXT PRIMARY KEY, order_id INTEGER, cents INTEGER);
CREATE VIEW IF NOT EXISTS balances AS SELECT *,
    cents - (SELECT total(cents) FROM refunds WHERE order_id = orders.id) AS refundable FROM orders;
"""


def sql(query: str, *values: Any) -> list[Any]:
    with closing(sqlite3.connect("shop.db")) as db, db:
        db.executescript(SCHEMA)
        return db.execute(query, values).fetchall()


# The agent

agent = Agent("claude-sonnet-5-6", name="support", system="You are the shop's support agent.")


@agent.tool(status="Looking up your orders", read_only=True)
def list_orders(ctx: Context) -> list[dict[str, Any]]:
    """List the customer's orders, with prices in euros."""
    rows = sql("SELECT id, item, cents, refundable FROM balances WHERE customer = ?", ctx.user)
    return [
        {"id": id, "item": item, "paid": cents / 100, "refundable": refundable / 100}
        for id, item, cents, refundable in rows
    ]


@agent.tool(status="Refunding", approve="Refund €{euros:.2f} on order {order_id}?", idempotent=True)
def refund(
    order_id: int, euros: Annotated[Decimal, Field(gt=0, decimal_places=2)], ctx: Context
) -> str:
    """Refund part or all of an order."""
    # The approval only confirms. Whose order it is, and how much is left, are checked here, in
    # one statement. The call's id makes it safe to run again after a crash.
    sql(
        "INSERT OR IGNORE INTO refunds SELECT ?, id, ? FROM balances"
        " WHERE id = ? AND customer = ? AND refundable >= ?",
        *(ctx.call_id, cents := int(euros * 100), order_id, ctx.user, cents),
    )
    if not sql("SELECT 1 FROM refunds WHERE call = ?", ctx.call_id):
        raise ToolError("This customer has no such order with that much left to refund.")
    return "Refunded."


# The login


def hashed(password: str, salt: bytes) -> bytes:
    return salt + hashlib.scrypt(password.encode(), salt=salt, n=2**14, r=8, p=5)


def digest(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()


def current_customer(connection: HTTPConnection) -> str | None:
    """A mount bypasses `Depends`, so the chat is given this function as its `auth`."""
    session = digest(connection.cookies.get("session", ""))
    rows = sql(
        "SELECT customer FROM sessions WHERE digest = ? AND expires > ?", session, time.time()
    )
    return rows[0][0] if rows else None


def from_our_own_page(request: Request) -> None:
    if request.method == "POST" and request.headers.get("sec-fetch-site") == "cross-site":
        raise HTTPException(403)


chat = agent.app(auth=current_customer)
api = FastAPI(lifespan=chat.lifespan, dependencies=[Depends(from_our_own_page)])
api.mount("/chat", chat)

HEAD = """<!doctype html><html lang="en"><title>Support</title>
<meta name="viewport" content="width=device-width">
<body style="margin: 0; height: 100dvh; display: grid; grid-template-rows: auto minmax(0, 1fr);
             font-family: system-ui">"""
LOGIN = """<form method="post" action="/login" style="margin: 4em auto; display: grid; gap: 0.5em">
  <p role="alert">{problem}</p>
  <label for="email">Email</label><input id="email" name="email" type="email" required>
  <label for="password">Password</label>
  <input id="password" name="password" type="password" minlength="8" required>
  <button>Sign in</button><button formaction="/signup">Create an account</button>
</form>"""
CHAT = """<form method="post" action="/logout" style="margin: 0.5em 0.5em 0.5em auto">
  <button>Sign out</button>
</form>
<script type="module" src="/chat/static/backstream.js"></script>
<backstream-chat heading="Support" suggestions='["What have I ordered?"]'></backstream-chat>"""

Email = Annotated[str, Form(max_length=254)]
Password = Annotated[str, Form(min_length=8)]


def login_page(problem: str = "", status: int = 200) -> Response:
    return HTMLResponse(HEAD + LOGIN.format(problem=problem), status)


@api.get("/")
def home(request: Request) -> Response:
    return HTMLResponse(HEAD + CHAT) if current_customer(request) else login_page()


@api.post("/signup")
def sign_up(request: Request, email: Email, password: Password) -> Response:
    customer, stored = secrets.token_hex(8), hashed(password, secrets.token_bytes(16))
    try:
        sql("INSERT INTO customers VALUES (?, ?, ?)", customer, email.strip().lower(), stored)
    except sqlite3.IntegrityError:
        return login_page("That address already has an account.", 409)
    sql("INSERT INTO orders VALUES (NULL, ?, 'Raincoat', 5990)", customer)
    return start_session(request, customer)


@api.post("/login")
def log_in(request: Request, email: Email, password: Password) -> Response:
    rows = sql("SELECT id, password FROM customers WHERE email = ?", email.strip().lower())
    customer, stored = rows[0] if rows else (None, bytes(16))
    if not hmac.compare_digest(stored, hashed(password, stored[:16])):
        return login_page("The address or the password is wrong.", 401)
    return start_session(request, customer)


def start_session(request: Request, customer: str) -> Response:
    token, response = secrets.token_urlsafe(), RedirectResponse("/", 303)
    sql("INSERT INTO sessions VALUES (?, ?, ?)", digest(token), customer, time.time() + SESSION_S)
    secure = request.url.scheme == "https"
    response.set_cookie("session", token, SESSION_S, secure=secure, httponly=True, samesite="lax")
    return response


@api.post("/logout")
def log_out(request: Request) -> Response:
    """Open tabs lose the chat at their next check, within `Limits.auth_recheck_s`."""
    sql("DELETE FROM sessions WHERE digest = ?", digest(request.cookies.get("session", "")))
    # The header clears the drafts that the chat keeps in the tab.
    response = RedirectResponse("/", 303, headers={"Clear-Site-Data": '"storage"'})
    response.delete_cookie("session")
    return response
