"""Raw JSON schemas: whether the API takes one, and whether an input fits it."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from fractions import Fraction
from functools import cache
from itertools import islice
from typing import Any

import msgspec

from backstream import plain

COMBINERS = ("anyOf", "oneOf", "allOf")
_ARGUMENT_NAME = re.compile(r"[a-zA-Z0-9_.-]{1,64}")
_MAX_FAULTS = 8

Fault = tuple[Iterable[str | int], str]  # Where in the value, and what is wrong there.


def for_api(schema: Any) -> dict[str, Any]:
    """A copy of `schema` that the API takes as a tool's input. Raises `ValueError` if none is."""
    if not isinstance(schema, dict) or schema.get("type", "object") != "object":
        raise ValueError('it must be a JSON schema with "type": "object"')
    try:
        copy: dict[str, Any] = {"type": "object", **plain.loads(msgspec.json.encode(schema))}
    except (TypeError, RecursionError) as error:
        raise ValueError(f"it is not JSON ({error})") from None
    if combiner := next((key for key in COMBINERS if key in copy), None):
        raise ValueError(f"the API allows no {combiner} at the top, so put it under a property")
    validator = _validator()
    for fault in validator(validator.META_SCHEMA).iter_errors(copy):
        raise ValueError(f"it is not draft 2020-12 ({describe([(fault.path, fault.message)])})")
    for name in copy.get("properties", ()):
        if not _ARGUMENT_NAME.fullmatch(name):
            raise ValueError(f"the name {name!r} must be 1 to 64 of a-z, A-Z, 0-9, _, . and -")
    for reference in _references(copy):
        resolve(copy, reference)
    return copy


def resolve(schema: dict[str, Any], reference: str) -> Any:
    """What a `$ref` points to inside `schema`. Raises `ValueError` for anything outside."""
    from referencing import Registry
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    resolver = Registry().resolver_with_root(DRAFT202012.create_resource(schema))
    try:
        return resolver.lookup(reference).contents
    except Unresolvable:
        raise ValueError(f"its $ref {reference!r} is not part of it, and none is fetched") from None


def checker(schema: dict[str, Any]) -> Callable[[Any], None]:
    """A function that raises `ValueError` for a value that does not fit `schema`."""
    from jsonschema.exceptions import best_match
    from referencing import Registry

    validator = _validator()(schema, registry=Registry())  # The default registry would fetch.

    def check(value: Any) -> None:
        found = [best_match([each]) for each in islice(validator.iter_errors(value), _MAX_FAULTS)]
        if found:
            raise ValueError(describe((each.absolute_path, each.message) for each in found))

    return check


def describe(faults: Iterable[Fault]) -> str:
    """One short line, however large the value that the faults quote."""
    return plain.clean(
        "; ".join(
            _shorten(f"{where}: {what}" if (where := ".".join(map(str, path))) else what)
            for path, what in islice(faults, _MAX_FAULTS)
        )
    )


def _shorten(text: str) -> str:
    return text if len(text) <= 300 else f"{text[:100]}…{text[-200:]}"


def _references(node: Any) -> Iterator[str]:
    from referencing.jsonschema import DRAFT202012

    if isinstance(node, dict):
        if "$ref" in node:
            yield node["$ref"]
        for child in DRAFT202012.subresources_of(node):
            yield from _references(child)


@cache
def _validator() -> Any:
    from jsonschema import Draft202012Validator, ValidationError, validators

    def pattern(*args: Any) -> Iterator[ValidationError]:
        with suppress(re.error):  # Schemas may use JavaScript's syntax, which Python can't check.
            yield from Draft202012Validator.VALIDATORS["pattern"](*args)

    def multiple_of(validator: Any, step: Any, value: Any, _: Any) -> Iterator[ValidationError]:
        # In binary floating point, 19.99 is no multiple of 0.01.
        if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
            yield ValidationError(f"{value} is not a multiple of {step}")

    keywords = {"pattern": pattern, "multipleOf": multiple_of}
    return validators.extend(Draft202012Validator, keywords)  # type: ignore[no-untyped-call]
