"""Plays Claude for the demo: picks tools by keyword, and words their real results."""

import json
import re
from decimal import Decimal
from itertools import cycle

from backstream.demo.agent import WEATHER
from backstream.testing import HTTPError, Reply, Request, ToolResult, ToolUse

SUGGESTIONS = [
    "What is the weather in London?",
    "Compare the weather in Paris, Tokyo and Sydney",
    "Where is order 1042?",
    "Refund $12 on order 1041",
]
SCRIPTED_SUGGESTIONS = [  # Claude itself could not act these out.
    "What happens when Claude is overloaded?",
    "Show me the code for a tool",
    "Write slowly, so I can interrupt",
]

_HELP = f"""I'm a script that stands in for Claude, so I can't answer that. I can:

- check the sample weather in {", ".join(WEATHER)}
- list your orders, look one up, or refund it
- act out an overload, write slowly, or show the code for a tool

To ask anything, start the demo with `--model claude-sonnet-5-6` and an API key."""

_OVERLOAD = (
    "The first request just failed with **529 Overloaded**. Backstream showed a status line, "
    "waited as long as the API asked, and sent it again. You did not have to repeat yourself."
)

_SLOW = """This answer takes its time, so that you can try a few things while it streams.

1. **Refresh the page.** The turn belongs to the conversation, not to this tab, so the answer \
carries on from where it is, with no gap and no repeat.
2. **Open this address in a second tab.** Both show the same words at the same moment.
3. **Send another message.** It waits for its turn, and you can take it back until then.
4. **Press Stop.** The text so far is kept, and Claude sees it in the next turn.

None of this needs any code in your agent."""

_FILES = "Your upload arrived, but a script can't read it. With `--model`, Claude does."

_CODE = '''A tool is a typed function. Its schema comes from the signature and the docstring:

```python
@agent.tool(status="Looking up order {order_id}", read_only=True)
def look_up_order(order_id: str, ctx: Context) -> Order:
    """Find one of the customer's orders."""
    ctx.progress("Asking the carrier")
    return shop.order(order_id)
```

| Option | What it does |
|---|---|
| `status` | Words the line that you see while it runs |
| `approve` | Asks you first |
| `read_only` | Lets Stop cancel it |

Its name, arguments and result stay on the server.'''

_KNOWN_CITY = re.compile("|".join(rf"\b{city}".replace(" ", r"\s*") for city in WEATHER), re.I)
_WEATHER_WORD = re.compile(r"\b(whether|wea?th|temp|forecast|rain(ing|y)?\b|sunny|cold|hot\b|warm)")
_PLACES = re.compile(r".*\b(?:in|for|at) ([^?.!]+)")
_WHEN = re.compile(r"\b(today|tonight|tomorrow|(right )?now|please|like|this \w+)\b")
_ORDER_ID = re.compile(r"(?:#|order (?:no\.? |number )?)(\d+)|(?<![$\d.,])\b(\d{4})\b(?![.,]\d)")
_AMOUNT = re.compile(r"-?\$?\d[\d,]*(?:\.\d+)?|\.\d+")

Parts = list[str | ToolUse]


class Script:
    def __init__(self, delay_s: float, retry_after_s: float) -> None:
        self._delay_s = delay_s
        self._overloaded = HTTPError(529, "Overloaded", headers={"retry-after": f"{retry_after_s}"})
        self._fails = cycle([True, False])

    def respond(self, request: Request) -> Reply | HTTPError:
        text = " ".join(request.last_user_text[:1000].lower().split())
        kinds = [block["type"] for block in request.messages[-1]["content"]]
        if kinds[-1] == "tool_result":
            parts = _follow_up(text, request.tool_results)
        elif "image" in kinds or "document" in kinds:
            parts = [_FILES]
        elif re.search(r"\b(slow|interrupt|refresh|long answer|story)", text):
            return Reply(_SLOW, chunk=4, delay_s=6 * self._delay_s)
        elif "overload" not in text and "retry" not in text:
            parts = _opening(text)
        elif next(self._fails):
            return self._overloaded
        else:
            parts = [_OVERLOAD]
        return Reply(*parts, chunk=9, delay_s=self._delay_s)


def _opening(text: str) -> Parts:
    ids = list(dict.fromkeys("".join(groups) for groups in _ORDER_ID.findall(text)))
    if re.search(r"refund|money back", text):
        return _refund(text, ids)
    calls = [ToolUse("get_weather", {"city": city}) for city in _cities(text)]
    if re.search(r"order|parcel|package|deliver|track|#", text) or text in ids:
        found = [ToolUse("look_up_order", {"order_id": id}) for id in ids]
        calls += found or [ToolUse("list_orders")]
    if calls:
        return ["Let me check.", *calls[:8]]
    if _WEATHER_WORD.search(text):
        return [f"Which city? I have sample weather for {', '.join(WEATHER)}."]
    if re.search(r"\b(code|tool|markdown|table|python)", text):
        return [_CODE]
    return [_HELP]


def _cities(text: str) -> list[str]:
    names = {city.lower().replace(" ", ""): city for city in WEATHER}
    cities = [names[found.lower().replace(" ", "")] for found in _KNOWN_CITY.findall(text)]
    if not _WEATHER_WORD.search(text):  # A short follow-up, as in "and Paris?", still counts.
        return list(dict.fromkeys(cities)) if len(_KNOWN_CITY.sub("", text).split()) <= 3 else []
    if places := _PLACES.match(_WHEN.sub("", text)):
        # Beside a known city, what follows a comma is more likely its country.
        for place in re.split(r" and | or " if cities else r",| and | or ", places[1]):
            if place.strip() and len(place.split()) <= 3 and not _KNOWN_CITY.search(place):
                cities.append(place.strip().title())
    return list(dict.fromkeys(cities))


def _refund(text: str, ids: list[str]) -> Parts:
    amounts = _AMOUNT.findall(_ORDER_ID.sub("", text))
    if len(ids) != 1 or len(amounts) > 1:
        return ["Give me one order and one amount, as in “Refund $12 on order 1041”."]
    if not amounts:  # All that is left, which takes a look first.
        return ["Let me find that order.", ToolUse("look_up_order", {"order_id": ids[0]})]
    amount = amounts[0].replace("$", "").rstrip(",")
    if not re.fullmatch(r"\d*(\.\d\d?)?", amount) or not Decimal(amount):
        return ["Give the amount in dollars and cents, as in “Refund $12.50 on order 1041”."]
    return _ask_refund(ids[0], Decimal(amount))


def _ask_refund(order_id: str, amount: Decimal) -> Parts:
    call = ToolUse("refund", {"order_id": order_id, "amount": f"{amount:.2f}"})
    return ["I can do that, once you confirm.", call]


def _follow_up(text: str, results: list[ToolResult]) -> Parts:
    good = [(result.name, json.loads(result.text)) for result in results if not result.is_error]
    weather = [data for name, data in good if name == "get_weather"]
    paragraphs = [_weather(weather)] if weather else []
    for name, data in good:
        if name == "list_orders":
            rows = [
                f"| {o['id']} | {o['item']} | {o['status']} | ${o['total_usd']} |" for o in data
            ]
            head = "Here are your orders.\n\n| Order | Item | Status | Total |\n|---|---|---|--:|"
            paragraphs.append("\n".join([head, *rows]))
        elif name == "refund":
            paragraphs.append(
                f"Done. Of the ${data['total_usd']} for order {data['id']}, "
                f"**${data['refunded_usd']}** has now been refunded."
            )
        elif name == "look_up_order" and re.search(r"refund|money back", text):
            if left := Decimal(data["total_usd"]) - Decimal(data["refunded_usd"]):
                return _ask_refund(data["id"], left)
            paragraphs.append(f"Order {data['id']} has already been refunded in full.")
        elif name == "look_up_order":
            item, status = data["item"].lower(), data["status"].lower()
            paragraphs.append(f"Order {data['id']}, the {item}, has been **{status}**.")
    paragraphs += [_failure(result) for result in results if result.is_error]
    return ["\n\n".join(paragraphs)]


def _weather(cities: list[dict[str, str]]) -> str:
    note = "This is sample data, not a forecast."
    if len(cities) == 1:
        line = "In {city} it is **{celsius} °C**: {sky}, with wind at {wind_kmh} km/h."
        return f"{line.format_map(cities[0])} {note}"
    head = "| City | Temperature | Sky | Wind |\n|---|--:|---|--:|"
    rows = ["| {city} | {celsius} °C | {sky} | {wind_kmh} km/h |".format_map(c) for c in cities]
    warmest = max(cities, key=lambda city: city["celsius"])["city"]
    return "\n".join([f"**{warmest}** is the warmest.", "", head, *rows, "", note])


def _failure(result: ToolResult) -> str:
    # The tools' own errors are fit to repeat. Backstream's, as after Deny, are meant for Claude.
    if result.text.startswith(("There is no", "Order ")):
        return result.text
    return "Nothing was refunded." if result.name == "refund" else "That did not work. Try again."
