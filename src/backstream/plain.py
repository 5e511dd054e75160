"""JSON and text that can be stored and sent to Claude, whatever they came from."""

import itertools
import re
from typing import Any

import msgspec

from backstream.errors import Refused

NULL = msgspec.Raw(b"null")
MAX_DEPTH = 100
MAX_VALUES = 1_000_000  # An array or an object counts as ten, which is what it costs to build.

_LONE = re.compile(
    rb"\\u[dD](?:[89abAB][0-9a-fA-F]{2}(?!\\u[dD][c-fC-F])"
    rb"|(?<!\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD])[c-fC-F][0-9a-fA-F]{2})"
)
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))


def clean(text: str) -> str:
    """Replace lone surrogates, which UTF-8 cannot carry."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def clean_json(data: bytes | bytearray) -> bytes:
    """Replace the lone surrogates that JSON text spells as escapes."""
    # Escaped backslashes hide meanwhile, as bytes that UTF-8 never has.
    hidden = data.replace(b"\\\\", b"\xfe\xff")
    return _LONE.sub(rb"\\ufffd", hidden).replace(b"\xfe\xff", b"\\\\")


def loads(data: bytes | bytearray, type: Any = Any, *, bounded: bool = True) -> Any:
    """Parse outside JSON into a value that can be encoded again. Raises `ValueError`.

    Only a `type` that leaves the bulk skipped or `Raw` can do without being `bounded`.
    """
    if bounded and (len(data) > MAX_VALUES or data.count(b"[") + data.count(b"{") > MAX_DEPTH):
        _check_shape(data)
    try:
        try:
            return msgspec.json.decode(data, type=type)
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:
            return msgspec.json.decode(clean_json(data), type=type)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(str(error)) from None


def parse(
    data: bytes | msgspec.Raw | dict[str, str], type: Any, at: str = "", *, bounded: bool = True
) -> Any:
    """Read a client's JSON, or its part `at` a path, or a query. Raises `Refused`."""
    try:
        if isinstance(data, dict):
            return msgspec.convert(data, type, strict=False)
        return loads(bytes(data), type, bounded=bounded)
    except (ValueError, msgspec.ValidationError) as error:
        cause, _, path = str(error)[:200].partition(" - at `$")
        where = f" - at `${at}{path or '`'}" if at or path else ""
        raise Refused("bad_request", f"The request was not understood: {cause}{where}") from None


def _check_shape(data: bytes | bytearray) -> None:
    """Measure what lies between the strings, without building any of it."""
    pieces = data.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"', MAX_VALUES // 2)
    between = b"".join(pieces[::2])
    steps = between.translate(_STEPS, _NOT_BRACKETS)
    if between.count(b",") + 5 * len(steps) > MAX_VALUES:
        raise ValueError("JSON has too many values")
    if max(itertools.accumulate(memoryview(steps).cast("b")), default=0) > MAX_DEPTH:
        raise ValueError(f"JSON is nested more than {MAX_DEPTH} levels deep")
