"""A Python type as a JSON schema, and JSON as a value of that type."""

import json
import re
import sys
import typing
from types import UnionType
from typing import Any, NotRequired, Required

import typing_extensions
from pydantic import PydanticUndefinedAnnotation, PydanticUserError, TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from backstream.errors import ConfigError
from backstream.tools.schemas import Fault, describe

_NUMBER = re.compile(r"\s*[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d{1,2})?\s*")
_KINDS: dict[type, tuple[str, ...]] = {
    bool: ("boolean",),
    int: ("integer", "number", "boolean"),
    float: ("integer", "number"),
    list: ("array",),
    dict: ("object",),
}


class Shape:
    """Any type that pydantic can describe. Raises `ConfigError` for another."""

    def __init__(self, type: Any) -> None:
        try:
            self._adapter = TypeAdapter(portable(type))
            schema = self._adapter.json_schema(schema_generator=_Generator)
        except (PydanticUserError, PydanticUndefinedAnnotation, NameError) as error:
            cause = re.split(r"\. Set `|\n", str(error))[0].rstrip(".")
            raise ConfigError(
                f"The type {getattr(type, '__name__', type)} can't be described as JSON ({cause}):"
                " use plain types, dataclasses or pydantic models."
            ) from None
        self._definitions = schema.get("$defs", {})
        if "$ref" in schema:  # A recursive type. The API wants to see the top level's type.
            schema = self._follow(schema) | {"$defs": self._definitions}
        self.schema: dict[str, Any] = schema

    def validate(self, value: Any) -> Any:
        """Convert parsed JSON. Raises `ValueError` with a short message."""
        try:
            # As JSON, so that strict types take dates as text, and 19.99 is exactly that Decimal.
            converted = self._adapter.validate_json(json.dumps(value))
        except ValidationError as error:
            found = error.errors(include_url=False, include_context=False, include_input=False)
            raise ValueError(describe((each["loc"], each["msg"]) for each in found)) from None
        if fault := self._misread(value, self.schema, ()):
            raise ValueError(describe([fault]))
        return converted

    def _misread(self, value: Any, schema: Any, path: tuple[str | int, ...]) -> Fault | None:
        """Find what pydantic lets pass, but with a changed meaning.

        It drops a misspelt key, and reads `true` as 1 and "20270104" as a time in 1970. Its
        strict mode is no cure: that also turns down "5", and breaks `before` validators.
        """
        if not isinstance(schema, dict):
            return (path, "Unknown field") if schema is False else None
        schema = self._follow(schema)
        if options := schema.get("anyOf") or schema.get("oneOf"):
            faults = []
            for option in options:
                if not (fault := self._misread(value, option, path)):
                    return None
                faults.append(fault)
            return max(faults, key=lambda fault: len(list(fault[0])))

        kind = schema.get("type")
        if isinstance(kind, str) and not _is_kind(value, kind):
            return path, f"Input should be of type {kind}"
        dated = schema.get("format") in ("date", "date-time")
        if dated and isinstance(value, str) and _NUMBER.fullmatch(value):
            return path, "Input should be in ISO 8601 form, starting YYYY-MM-DD"

        children: Any = ()
        if isinstance(value, dict):
            known, rest = schema.get("properties", {}), schema.get("additionalProperties")
            children = ((key, each, known.get(key, rest)) for key, each in value.items())
        elif isinstance(value, list):
            known, rest = dict(enumerate(schema.get("prefixItems", ()))), schema.get("items")
            children = ((key, each, known.get(key, rest)) for key, each in enumerate(value))
        for key, child, about in children:
            if fault := self._misread(child, about, (*path, key)):
                return fault
        return None

    def _follow(self, schema: dict[str, Any]) -> dict[str, Any]:
        target: dict[str, Any] = self._definitions.get(
            schema.get("$ref", "").split("/")[-1], schema
        )
        return target


def portable(hint: Any, outer: tuple[Any, ...] = ()) -> Any:
    """`hint` with each `typing.TypedDict` copied to the kind that pydantic takes on Python 3.11."""
    if sys.version_info >= (3, 12) or hint in outer:
        return hint
    if typing.is_typeddict(hint):
        fields = {}
        for name, each in typing.get_type_hints(hint, include_extras=True).items():
            if typing.get_origin(each) not in (Required, NotRequired):
                each = (Required if name in hint.__required_keys__ else NotRequired)[each]
            fields[name] = portable(each, (*outer, hint))
        copy = typing_extensions.TypedDict(hint.__name__, fields)  # type: ignore[misc]
        copy.__doc__ = hint.__doc__
        return copy
    arguments = tuple(portable(each, outer) for each in typing.get_args(hint))
    if arguments == typing.get_args(hint):
        return hint
    origin = typing.Union if isinstance(hint, UnionType) else typing.get_origin(hint)
    return origin[arguments if len(arguments) > 1 else arguments[0]]


def _is_kind(value: Any, kind: str) -> bool:
    if isinstance(value, str):
        return kind != "null" and (kind != "number" or bool(_NUMBER.fullmatch(value)))
    return kind in _KINDS.get(type(value), (kind,))


class _Generator(GenerateJsonSchema):
    """Closed objects, and no titles that only repeat a name."""

    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def model_schema(self, schema: Any) -> JsonSchemaValue:
        return _closed(super().model_schema(schema))

    def dataclass_schema(self, schema: Any) -> JsonSchemaValue:
        return _closed(super().dataclass_schema(schema))

    def typed_dict_schema(self, schema: Any) -> JsonSchemaValue:
        return _closed(super().typed_dict_schema(schema))


def _closed(schema: JsonSchemaValue) -> JsonSchemaValue:
    if "properties" in schema:
        schema.setdefault("additionalProperties", False)
    return schema
