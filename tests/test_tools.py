import asyncio
import functools
import json
import math
import sqlite3
import threading
import typing
from contextlib import closing
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from enum import Enum
from itertools import count
from typing import Annotated, Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, ConfigDict, Field, SecretStr, model_validator
from typing_extensions import TypedDict

from backstream.errors import ConfigError, ToolError
from backstream.tools.context import Context
from backstream.tools.results import EMPTY, File, SearchResult, error_content, to_content, to_json
from backstream.tools.shape import Shape
from backstream.tools.signature import from_function
from backstream.tools.tool import Tool

CTX = Context("ada", "c", None)


class Speed(Enum):
    SLOW = "by post"
    FAST = "by courier"


class Address(BaseModel):
    street: str
    floor: int = 0


@dataclass
class Line:
    price: Decimal
    quantity: int = 1


class Gift(TypedDict, total=False):
    note: str


class Tree(BaseModel):
    children: list["Tree"] = []


def order(
    lines: list[Line],
    ctx: Context[None],
    to: Address | None = None,
    gift: Gift | None = None,
    speed: Speed = Speed.SLOW,
    day: date = date(2027, 1, 4),
    at: datetime | None = None,
    tip: Annotated[Decimal, Field(ge=0, description="In euros.")] = Decimal("1E+2"),
    weight: float = 1.0,
    wrap: Literal["red", "blue"] = "red",
):
    """Place an order.

    Args:
        lines: What to buy.

    Returns:
        The order's number.
    """


async def run(tool, **input):
    return await tool.invoke(tool.validate(input), CTX)


def raw(schema, **options):
    options = {"name": "t", "description": "", "run": lambda arguments, ctx: arguments} | options
    return Tool(input_schema=schema, **options)


# Signatures


def test_definition_comes_from_signature_and_docstring():
    definition = from_function(order).definition
    assert definition["name"] == "order"
    assert definition["description"] == "Place an order.\n\nReturns: The order's number."
    schema = definition["input_schema"]
    assert schema["required"] == ["lines"] and "ctx" not in schema["properties"]
    assert schema["properties"]["lines"]["description"] == "What to buy."
    assert schema["properties"]["tip"]["description"] == "In euros."
    assert schema["properties"]["day"] == {
        "type": "string",
        "format": "date",
        "default": "2027-01-04",
    }


def test_arguments_are_converted():
    arguments = from_function(order).validate(
        {
            "lines": [{"price": 19.99}, {"price": "0.10", "quantity": "2"}],
            "to": {"street": "High St"},
            "speed": "by courier",
            "day": "2027-02-01",
        }
    )
    assert arguments["lines"] == [Line(Decimal("19.99")), Line(Decimal("0.10"), 2)]
    assert arguments["to"] == Address(street="High St")
    assert (arguments["speed"], arguments["day"]) == (Speed.FAST, date(2027, 2, 1))
    assert arguments["wrap"] == "red"


@pytest.mark.parametrize(
    ("input", "message"),
    [
        ({"sped": "by post"}, "sped: "),
        ({"to": {"street": "a", "flor": 2}}, "to.flor: Unknown"),
        ({"lines": [{"price": 1, "quantty": 2}]}, "lines.0.quantty: "),
        ({"gift": {"nte": "a"}}, "gift.nte: "),
        ({"lines": [{"price": 1, "quantity": True}]}, "quantity: .*integer"),
        ({"lines": [{}]}, "price: Field required"),
        ({"at": "20270104"}, "at: .*ISO 8601"),
        ({"at": 2027}, "at: "),
        ({"weight": "NaN"}, "weight: "),
        ({"tip": "NaN"}, "tip: "),
        ({"tip": -1}, "tip: .*greater"),
        ({"wrap": "x" * 100_000}, "'red' or 'blue'"),
        ({"x" * 100_000: 1}, "not permitted"),
    ],
)
def test_bad_input_is_explained_briefly(input, message):
    with pytest.raises(ToolError, match=message) as error:
        from_function(order).validate({"lines": []} | input)
    assert len(str(error.value)) < 500


async def test_any_callable_can_be_a_tool():
    @dataclass
    class Local:
        n: int

    def logged(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            return function(*args, **kwargs)

        return wrapper

    @logged
    async def wrapped(value: "Local", where: "Context[Unknown]") -> "Unknown":  # noqa: F821
        return value.n, where.user

    class Shop:
        def method(self, n: int, /, ctx: Context | None = None, *, json: int = 2, _id: int = 3):
            return n, ctx.user, json, _id

        async def __call__(self, n: int, ctx):
            return n, ctx.user

    assert await run(from_function(wrapped), value={"n": 1}) == (1, "ada")
    assert await run(from_function(Shop().method), n=1, _id=4) == (1, "ada", 2, 4)
    assert from_function(Shop()).name == "Shop"
    assert await run(from_function(Shop()), n=1) == (1, "ada")


async def test_what_a_partial_fixes_is_hidden_from_claude():
    def search(database, query: str, key: str):
        """Search."""
        return database, query, key

    tool = from_function(functools.partial(search, "db", key="hunter2"))
    assert (tool.name, tool.definition["description"]) == ("search", "Search.")
    assert "hunter2" not in json.dumps(tool.definition)
    assert await run(tool, query="q") == ("db", "q", "hunter2")
    with pytest.raises(ToolError):
        tool.validate({"query": "q", "key": "other"})


async def test_fields_and_defaults_that_have_no_json_form():
    def f(a: int = Field(description="A."), b: list[int] = Field(default_factory=list)):  # noqa: B008
        return a, b

    def g(limit: float = math.inf, lock=threading.Lock(), n: int = None):  # noqa: B008, RUF013
        return limit, lock.locked(), n

    assert from_function(f).definition["input_schema"]["required"] == ["a"]
    assert await run(from_function(f), a=1) == (1, [])
    assert await run(from_function(g)) == (math.inf, False, None)
    json.dumps(from_function(g).definition, allow_nan=False)


def test_typed_dict_from_typing():
    class Inner(typing.TypedDict):
        day: date
        note: typing.NotRequired[str]

    class Outer(typing.TypedDict, total=False):
        inner: list[Inner]

    shape = Shape(Outer | None)
    assert shape.validate({"inner": [{"day": "2027-01-04"}]}) == {
        "inner": [{"day": date(2027, 1, 4)}]
    }
    assert shape.validate({}) == {}
    with pytest.raises(ValueError, match="day: Field required"):
        shape.validate({"inner": [{}]})


def star(*values: int): ...
def connection(db: sqlite3.Connection): ...
def callback(then: typing.Callable[[], None]): ...
def unknown(value: "Missing"): ...  # noqa: F821
def unbound(self, value: int): ...
def generator():
    yield


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (star, {}, r"'star'.*\*values"),
        (connection, {}, "'db'.*Connection"),
        (callback, {}, "'then'"),
        (unknown, {}, "'value'.*Missing"),
        (unbound, {}, "instance"),
        (generator, {}, "ctx.progress"),
        (lambda: None, {}, "name="),
        ("Refunding", {}, "must be a function"),
        (order, {"aprove": True}, "no option aprove="),
        (order, {"status": "Ordering {line}"}, r"\{line\} is not one of .*lines"),
        (order, {"status": "Ordering {"}, "status="),
        (order, {"status": "Ordering {}"}, "status="),
        (order, {"status": "{ctx.deps}"}, "status="),
        (order, {"approve": ""}, "blank"),
        (order, {"approve": lambda lines, tipp: None}, "'tipp'"),
        (order, {"status": run}, "async"),
        (order, {"timeout": 0}, "timeout="),
    ],
)
def test_mistakes_get_one_line_at_declaration(function, options, message):
    with pytest.raises(ConfigError, match=message) as error:
        from_function(function, **options)
    assert "\n" not in str(error.value)


def test_shapes():
    class Open(BaseModel):
        model_config = ConfigDict(extra="allow")
        day: date

        @model_validator(mode="before")
        @classmethod
        def unchanged(cls, data):
            return data

    assert Shape(Tree).schema["type"] == "object"
    assert Shape(Tree).validate({"children": [{}]}) == Tree(children=[Tree()])
    assert Shape(Open).validate({"day": "2027-01-04", "more": 1}).more == 1
    assert Shape(dict[str, int | bool]).validate({"a": True}) == {"a": True}
    assert Shape(tuple[int, str]).validate([1, "a"]) == (1, "a")
    with pytest.raises(ValueError, match="valid integer"):
        Shape(int).validate("many")


# Raw schemas


def test_raw_schemas_are_enforced():
    properties = {
        "price": {"type": "number", "multipleOf": 0.01},
        "name": {"$ref": "#/$defs/name"},
        "tags": {"type": "array"},
    }
    tool = raw(
        {"properties": properties, "$defs": {"name": {"type": "string", "pattern": r"\p{L}"}}}
    )
    input = {"price": 19.99, "name": "é", "tags": []}
    assert tool.validate(input) == input
    assert tool.validate(input)["tags"] is not input["tags"]
    with pytest.raises(ToolError, match=r"price: .*multiple.*name: .*string") as error:
        tool.validate({"price": 19.999, "name": ["x" * 100_000]})
    assert len(str(error.value)) < 500


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "string"},
        {"anyOf": [{"type": "object"}]},
        {"properties": {"a": {"type": "text"}}},
        {"properties": {"a b": {}}},
        {"properties": {"a": {"default": object()}}},
        {"properties": {"a": {"$ref": "#/$defs/missing"}}},
    ],
)
def test_schemas_that_the_api_would_reject(schema):
    with pytest.raises(ConfigError, match="input schema"):
        raw(schema)


def test_a_reference_is_never_fetched(tmp_path):
    (other := tmp_path / "other.json").write_text("{}")
    with pytest.raises(ConfigError, match="none is fetched"):
        raw({"properties": {"a": {"$ref": other.as_uri()}}})


# Status, approval and enabled


@pytest.mark.parametrize(
    ("status", "label"),
    [
        ("{speed} on {day}, {tip} tip, {weight} kg", "by post on 2027-01-04, 100 tip, 1 kg"),
        ("{day:%d %B} {tip:.2f} {at}", "04 January 100.00 2027-01-04 09:30"),
        ("{to.street}, {lines[0].price}, {gift.note}", "{day} St, 19.99, none"),
        ("{to}", "street: {day} St, floor: 0"),
        (lambda wrap, ctx: f"{wrap} for {ctx.user}", "red for ada"),
        (lambda arguments, ctx: arguments["wrap"], "red"),
        (lambda **arguments: arguments["wrap"], "red"),
        (lambda: "a\n\ud83d\u202eb", "a \ufffd\ufffdb"),
        (lambda: "x" * 1000, "x" * 199 + "…"),
        (lambda: " ", "Working"),
        (lambda: 1 / 0, "Working"),
        ("{to.town}", "Working"),
    ],
)
def test_labels(status, label):
    tool = from_function(order, status=status)
    input = {"lines": [{"price": 19.99}], "to": {"street": "{day} St"}, "at": "2027-01-04T09:30"}
    assert tool.label(tool.validate(input), CTX) == label


async def test_questions():
    async def ask(approve, input=None, **options):
        schema = {"properties": {"n": {"default": 5}}}
        return await raw(schema, approve=approve, **options).question(input or {}, CTX)

    async def large(n):
        return f"Send {n}?" if n > 100 else None

    assert await ask(None) is await ask(False) is await ask(large) is None
    assert await ask(large, {"n": 101}) == "Send 101?"
    assert await ask("Send {n}?") == "Send 5?"
    assert await ask(True) == await ask(lambda n: n > 1) == await ask(lambda: "")
    assert await ask(True, status="Sending {n}") == "Sending 5: allow this action?"
    assert await ask("{n}?", {"n": "x" * 5000}) == "x" * 5000 + "?"
    with pytest.raises(ToolError, match="too long"):
        await ask("{n}?", {"n": "x" * 200_000})
    with pytest.raises(ZeroDivisionError):
        await ask(lambda: 1 / 0)


async def test_enabled_fails_closed():
    async def never(ctx):
        return False

    assert await raw({}, enabled=lambda ctx: ctx.user == "ada").is_enabled(CTX)
    assert not await raw({}, enabled=never).is_enabled(CTX)
    assert not await raw({}, enabled=lambda ctx: ctx.deps.admin).is_enabled(CTX)


async def test_sync_tools_run_in_threads():
    barrier = threading.Barrier(2, timeout=30)
    tool = raw({}, run=lambda arguments, ctx: barrier.wait())
    assert sorted(await asyncio.gather(run(tool), run(tool))) == [0, 1]


# Results


class Account(BaseModel):
    balance: Decimal
    password: SecretStr = SecretStr("hunter2")
    token: str = Field("hunter2", exclude=True)
    note: object = None


class Connection:
    def __repr__(self):
        return "hunter2"


def cyclic():
    value = {"a": 1}
    value["self"] = value
    return value


@pytest.mark.parametrize(
    ("value", "content"),
    [
        (None, EMPTY),
        (" \n", EMPTY),
        (b"", EMPTY),
        ([], "[]"),
        (0, "0"),
        (False, "false"),
        ("é\ud83d", "é\ufffd"),
        (b"text", "text"),
        (b"\xff\xfe\xfd", "<3 bytes of binary data>"),
        (Decimal("19.90"), "19.90"),
        ({"x": math.nan, (1, 2): {Speed.FAST}}, '{"x":"nan","[1, 2]":["by courier"]}'),
        ({date(2027, 1, 4): Line(Decimal("0.10"))}, '{"2027-01-04":{"price":"0.10","quantity":1}}'),
        (Account(balance=1), '{"balance":"1","password":"**********","note":null}'),
        ([{"type": "image"}], '[{"type":"image"}]'),
        ([1, Connection()], '[1,"<a Connection, which has no JSON form>"]'),
        (cyclic(), '{"a":1,"self":"<a value that contains itself or is nested too deeply>"}'),
    ],
)
async def test_results(value, content):
    assert await to_content(value, 1000) == content


async def test_an_odd_field_costs_no_other_and_reveals_nothing():
    content = await to_content(Account(balance=7, note=Connection()), 1000)
    assert '"balance":"7"' in content and "hunter2" not in content


async def test_database_rows():
    with closing(sqlite3.connect(":memory:")) as db:
        db.row_factory = sqlite3.Row
        assert await to_content(db.execute("select 1 as n").fetchall(), 100) == '[{"n":1}]'
        assert await to_content(db.execute("select 1 as n").fetchone(), 100) == '{"n":1}'


async def test_huge_results_are_cut_with_a_marker():
    doubling = functools.reduce(lambda value, _: [value, value], range(60), [1])
    for value in ("x" * 1001, ["x" * 1000], count(), doubling, {"a": "x" * 10**6, "b": 1}):
        content = await to_content(value, 1000)
        assert len(content) <= 1000 and content.endswith("longer than 1,000 characters.]")
    assert await to_content("x" * 1000, 1000) == "x" * 1000


TEXTS = st.text(st.characters(exclude_categories=()), max_size=8)
VALUES = st.recursive(
    st.none() | st.floats() | st.integers() | st.decimals() | st.binary(max_size=8) | TEXTS,
    lambda inner: st.lists(inner) | st.dictionaries(TEXTS | st.floats() | st.none(), inner),
    max_leaves=8,
)


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(VALUES)
def test_any_result_is_text_that_can_be_sent(value):
    assert asyncio.run(to_content(value, 100)).encode().decode().strip()


async def test_sources_and_files():
    hit = SearchResult("https://example.com/a", "", " ")
    [block] = await to_content(hit, 1000)
    assert block["title"] == "https://example.com/a" and block["content"][0]["text"].strip()

    blocks = await to_content(["Found:", " ", hit], 1000)
    assert [block["type"] for block in blocks] == ["search_result"] * 2

    blocks = await to_content([hit, File(b"a,b\n" * 200_000, "a.csv"), "More"], 1000)
    assert [block["type"] for block in blocks] == ["document", "document", "text"]
    assert "[Cut here" in blocks[1]["source"]["data"] and "1 more" in blocks[2]["text"]

    [note] = await to_content(File(b"\x89PNG broken", "chart.png"), 1000)
    assert "chart.png was left out" in note["text"] and "damaged" in note["text"]


def test_error_content_is_never_blank():
    assert error_content("\n", 100).strip()
    assert error_content("a\ud83d", 100) == "a\ufffd"


def test_card_data():
    assert to_json({"line": Line(Decimal("0.10")), "x": math.inf}) == {
        "line": {"price": "0.10", "quantity": 1},
        "x": None,
    }
    for value in (Connection(), cyclic(), b"\xff", "x" * 11_000_000):
        with pytest.raises(ValueError):
            to_json(value)
