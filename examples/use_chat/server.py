"""Serves the useChat example, with its agent under /chat.

(cd tests/clients && npm ci && npm run example)
uvicorn examples.use_chat.server:app
"""

from decimal import Decimal
from pathlib import Path

from starlette.applications import Starlette
from starlette.routing import Mount
from starlette.staticfiles import StaticFiles

from backstream import Agent

agent = Agent("claude-sonnet-5-6", system="You help customers with their orders.")


@agent.tool(status="Refunding order {order_id}", approve="Refund {amount} on order {order_id}?")
def refund(order_id: str, amount: Decimal) -> str:
    """Refund part or all of an order."""
    return f"Refunded {amount} on order {order_id}."


app = Starlette(
    routes=[
        Mount("/chat", agent.app(auth="local")),
        Mount("/", StaticFiles(directory=Path(__file__).with_name("build"), html=True)),
    ]
)
