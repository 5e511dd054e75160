"""The demo's agent. It is the same whether Claude or the script answers."""

import asyncio
from decimal import Decimal
from typing import Annotated, Any

from anthropic import AsyncAnthropic
from pydantic import Field

from backstream import Agent, Context, ToolError
from backstream.demo.shop import Order, Shop

SYSTEM = (
    "You are the assistant of a small shop that sells rainwear. You can also look up the weather. "
    "Both are sample data: say so when you give the weather. Answer briefly, in Markdown."
)

# Made-up figures: degrees Celsius, the sky, and wind in km/h.
WEATHER = {
    "London": (14, "light rain", 18),
    "Paris": (17, "cloudy", 11),
    "Berlin": (12, "overcast", 15),
    "New York": (19, "sunny", 13),
    "San Francisco": (16, "foggy", 21),
    "Tokyo": (22, "clear", 8),
    "Sydney": (25, "sunny", 17),
    "Nairobi": (23, "showers", 10),
}


def demo_agent(model: str, client: AsyncAnthropic, shop: Shop, pause_s: float) -> Agent:
    """`pause_s` stands for a real service's latency, so that the status lines can be read."""
    agent = Agent(model, name="demo", system=SYSTEM, client=client)

    @agent.tool(status="Checking the weather in {city}", read_only=True)
    async def get_weather(city: str) -> dict[str, Any]:
        """Get the weather in a city, from sample data."""
        await asyncio.sleep(pause_s)
        name = city.split(",")[0].strip().title()
        if name not in WEATHER:
            raise ToolError(f"There is no sample weather for {city}. Try {', '.join(WEATHER)}.")
        celsius, sky, wind = WEATHER[name]
        return {"city": name, "celsius": celsius, "sky": sky, "wind_kmh": wind, "source": "sample"}

    @agent.tool(status="Listing your orders", read_only=True)
    def list_orders() -> list[Order]:
        """List the customer's orders."""
        return shop.orders()

    @agent.tool(status="Looking up order {order_id}", read_only=True)
    async def look_up_order(order_id: str, ctx: Context) -> Order:
        """Find one of the customer's orders, and show it to them as a card."""
        order = await asyncio.to_thread(shop.order, order_id)
        for step in ("Asking the warehouse", "Asking the carrier"):
            ctx.progress(step)
            await asyncio.sleep(pause_s)
        ctx.show("order", order)
        return order

    @agent.tool(
        status="Refunding ${amount} on order {order_id}",
        approve="Refund ${amount} on order {order_id}?",
        idempotent=True,
    )
    def refund(
        order_id: str, amount: Annotated[Decimal, Field(gt=0, decimal_places=2)], ctx: Context
    ) -> Order:
        """Refund part or all of an order, in US dollars. The customer is asked to confirm."""
        return shop.refund(order_id, amount, ctx.call_id)

    return agent
