"""A tool from a function's signature and docstring."""

import functools
import inspect
import re
import typing
from collections.abc import Callable
from inspect import Parameter
from types import SimpleNamespace, UnionType
from typing import Annotated, Any, Unpack

import docstring_parser
from pydantic import ConfigDict, Field, create_model

from backstream import threads
from backstream.errors import ConfigError
from backstream.tools.context import Context
from backstream.tools.shape import Shape, portable
from backstream.tools.tool import Tool, ToolOptions, check_options


def from_function(
    function: Callable[..., Any],
    *,
    name: str | None = None,
    description: str | None = None,
    **options: Unpack[ToolOptions],
) -> Tool:
    """Raises `ConfigError` if the signature can't be described to Claude."""
    if not callable(function):
        raise ConfigError(f"A tool must be a function, not {function!r}. Options go by keyword.")
    origin, bound = _unwrap(function)
    if name is None:
        name = getattr(function, "__name__", None) or getattr(origin, "__name__", "")
        name = type(function).__name__ if name == "__call__" else name
    check_options(f"Tool {name!r}", options)
    summary, notes = _read_docstring(origin)
    try:
        parameters = _parameters(function, origin, bound)
        shape = _shape([each for each in parameters if each.annotation is not Context], notes)
    except (ConfigError, ValueError) as error:
        raise ConfigError(f"Tool {name!r}: {error}") from None
    description = summary if description is None else description
    return _FunctionTool(function, parameters, shape, name, description, options)


class _FunctionTool(Tool):
    def __init__(
        self,
        function: Callable[..., Any],
        parameters: list[Parameter],
        shape: Shape,
        name: str,
        description: str,
        options: ToolOptions,
    ) -> None:
        schema = {key: value for key, value in shape.schema.items() if key != "title"}
        super().__init__(
            name=name, description=description, input_schema=schema, run=self.invoke, **options
        )
        self._function = function
        self._parameters = parameters
        self._shape = shape

    def _convert(self, input: dict[str, Any]) -> dict[str, Any]:
        return {field.removeprefix("arg_"): value for field, value in self._shape.validate(input)}

    async def invoke(self, arguments: dict[str, Any], ctx: Context[Any]) -> object:
        values = {
            each.name: ctx if each.annotation is Context else arguments[each.name]
            for each in self._parameters
        }
        first = [values.pop(p.name) for p in self._parameters if p.kind is p.POSITIONAL_ONLY]
        return await threads.call_to_end(self._function, *first, **values)


def _unwrap(function: Any) -> tuple[Any, set[str]]:
    """The function as it was written, and the keywords that partials have fixed."""
    bound: set[str] = set()
    while isinstance(function := inspect.unwrap(function), functools.partial):
        bound |= function.keywords.keys()
        function = function.func
    if not inspect.isroutine(function) and not inspect.isclass(function):
        function = function.__call__
    return function, bound


def _read_docstring(origin: Any) -> tuple[str, dict[str, str]]:
    """The description, and what the docstring says of each parameter."""
    if getattr(origin, "__name__", "") == "__call__" and not origin.__doc__:
        origin = origin.__self__
    text = inspect.getdoc(origin) or ""
    parsed = docstring_parser.parse(text)
    notes = {each.arg_name: each.description for each in parsed.params if each.description}
    if not notes:
        return text, notes
    sections = [
        f"{each.args[0].capitalize()}: {each.description}"
        for each in parsed.meta
        if each.description and each not in parsed.params
    ]
    return "\n\n".join([(parsed.description or "").strip(), *sections]).strip(), notes


def _parameters(function: Callable[..., Any], origin: Any, bound: set[str]) -> list[Parameter]:
    """Those that we fill, each annotated with its real type or with the bare `Context`."""
    if inspect.isgeneratorfunction(origin) or inspect.isasyncgenfunction(origin):
        raise ValueError("it yields. Return the result, and report steps with ctx.progress.")
    parameters = []
    for each in inspect.signature(function).parameters.values():
        if each.name in bound:  # Fixed by the application, so not Claude's to see or change.
            continue
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            raise ValueError(
                f"{str(each).split(':')[0]} can't be described. Name each parameter, or use"
                " functools.wraps in the decorator, or Tool(input_schema=...)."
            )
        if each.name in ("self", "cls") and each.annotation is each.empty:
            raise ValueError("it is an unbound method. Pass the method of an instance.")
        parameters.append(each.replace(annotation=_annotation(each, origin)))
    return parameters


def _annotation(parameter: Parameter, origin: Any) -> Any:
    written = parameter.annotation
    if written is parameter.empty:
        return Context if parameter.name == "ctx" else Any
    try:
        # One at a time: the return type may be imported only for type checkers.
        hint = typing.get_type_hints(
            SimpleNamespace(__annotations__={"hint": written}),
            getattr(origin, "__globals__", {}),
            _enclosing_names(origin),
            include_extras=True,
        )["hint"]
    except (NameError, AttributeError, SyntaxError, TypeError) as error:
        if isinstance(written, str) and re.match(r"['\"]?(\w+\.)*Context\b", written):
            return Context
        raise ValueError(
            f"the type of {parameter.name!r} can't be found ({error}). Define or import it before"
            " the tool, outside `if TYPE_CHECKING`."
        ) from None
    return Context if _is_context(hint) else hint


def _enclosing_names(origin: Any) -> dict[str, Any]:
    """The locals of the function that is defining `origin`, which string annotations may name."""
    code, frame = getattr(origin, "__code__", None), inspect.currentframe()
    while code and frame:
        if any(constant is code for constant in frame.f_code.co_consts):
            return dict(frame.f_locals)
        frame = frame.f_back
    return {}


def _is_context(hint: Any) -> bool:
    outer = typing.get_origin(hint)
    if outer in (Annotated, typing.Union, UnionType):
        return any(map(_is_context, typing.get_args(hint)))
    return (outer or hint) is Context


def _shape(parameters: list[Parameter], notes: dict[str, str]) -> Shape:
    fields: dict[str, Any] = {}
    for each in parameters:
        try:
            Shape(each.annotation)  # Alone first, so that an error can name the parameter.
        except ConfigError as error:
            raise ValueError(f"parameter {each.name!r}: {error}") from None
        about = [Field(description=notes[each.name])] if each.name in notes else []
        # Under an alias, since a model can't have a field named `json`, `copy` or `_id`.
        hint: Any = Annotated[portable(each.annotation), *about, Field(alias=each.name)]
        fields[f"arg_{each.name}"] = hint if each.default is each.empty else (hint, each.default)
    return Shape(create_model("Arguments", __config__=ConfigDict(extra="forbid"), **fields))
