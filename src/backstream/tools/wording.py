"""`status=` and `approve=`: from a call's arguments to words for a person."""

import inspect
import re
import string
from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import datetime, time
from decimal import Decimal
from enum import Enum
from typing import Any

from backstream.tools.context import Context
from backstream.tools.results import to_json

Wording = Callable[[dict[str, Any], Context[Any]], Any]


def compile_wording(source: str | Callable[..., Any], names: Collection[str]) -> Wording:
    """Raises `ValueError` if `source` asks for something that is not among the arguments."""
    if isinstance(source, str):
        return _template(source, names)
    if callable(source):
        return _function(source, names)
    raise ValueError(f"it must be text or a function, not {source!r}")


def _template(template: str, names: Collection[str]) -> Wording:
    if not template.strip():
        raise ValueError("it is blank")
    for _, field, _, conversion in _FORMATTER.parse(template):
        if field is not None and re.split(r"[.\[]", field)[0] not in names:
            raise ValueError(_no_such(f"{{{field}}}", names))
        _FORMATTER.convert_field("", conversion)
    return lambda arguments, ctx: _FORMATTER.vformat(template, (), arguments)


def _function(function: Callable[..., Any], names: Collection[str]) -> Wording:
    parameters = inspect.signature(function).parameters.values()
    takes_rest = any(each.kind is each.VAR_KEYWORD for each in parameters)
    named = [
        each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
    ]
    known = [each.name for each in named if each.name in names or each.name == "ctx"]
    others = [each.name for each in named if each.name not in known and each.default is each.empty]
    # Beside a parameter that names an argument, one that names none is a misspelling.
    if others and (len(others) > 1 or set(known) - {"ctx"}):
        raise ValueError(_no_such(f"its parameter {others[-1]!r}", names))
    positional = [each.name for each in named if each.kind is each.POSITIONAL_ONLY]

    def call(arguments: dict[str, Any], ctx: Context[Any]) -> Any:
        given = dict(arguments) if takes_rest else {}
        given |= {name: arguments[name] if name in names else ctx for name in known}
        given |= dict.fromkeys(others, arguments)
        return function(*[given.pop(name) for name in positional if name in given], **given)

    return call


def _no_such(what: str, names: Collection[str]) -> str:
    return f"{what} is not one of the tool's arguments ({', '.join(names) or 'it has none'})"


class _Formatter(string.Formatter):
    def get_field(self, field_name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """`{order.id}` reads a model and a dict alike."""
        value: Any = kwargs
        for step in re.findall(r"[^.\[\]]+", field_name):
            if isinstance(value, Mapping):
                value = value[step]
            elif value is not None:
                value = value[int(step)] if step.isdigit() else getattr(value, step)
        return value, field_name

    def format_field(self, value: Any, format_spec: str) -> str:
        if isinstance(value, Enum):
            value = value.value
        return format(value, format_spec) if format_spec and value is not None else _natural(value)


def _natural(value: Any) -> str:
    match value:
        case None:
            return "none"
        case bool():
            return "yes" if value else "no"
        case Enum():
            return _natural(value.value)
        case str() | int():
            return str(value)
        case float():
            return str(value).removesuffix(".0")
        case Decimal():
            return format(value, "f" if abs(value.adjusted()) < 30 else "")
        case datetime() | time():
            return re.sub(r"(\d\d:\d\d):00(?![.\d])", r"\1", str(value), count=1)
        case list() | tuple() | set() | frozenset():
            return ", ".join(map(_nested, value)) or "none"
        case Mapping():
            return ", ".join(f"{key}: {_nested(each)}" for key, each in value.items()) or "none"
    return _natural(to_json(value))


def _nested(value: Any) -> str:
    text = _natural(value)
    return f"({text})" if ", " in text else text


_FORMATTER = _Formatter()
