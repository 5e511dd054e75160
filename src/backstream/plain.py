"""JSON and text that can be stored and sent to Claude, whatever they came from."""

import re
from typing import Any

import msgspec

MAX_DEPTH = 100

# Matches every escape that could be mistaken for a lone surrogate's, so that only those are left
# for the last branch.
_ESCAPE = re.compile(
    rb"(\\\\|\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2})|\\ud[89a-f][0-9a-f]{2}", re.IGNORECASE
)


def clean(text: str) -> str:
    """Replace lone surrogates, which UTF-8 cannot carry."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def clean_json(data: bytes | bytearray) -> bytes:
    """Replace the lone surrogates that JSON text spells as escapes."""
    return _ESCAPE.sub(lambda match: match[1] or rb"\ufffd", data)


def loads(data: bytes | bytearray) -> Any:
    """Parse outside JSON into a value that can be encoded again. Raises `ValueError`."""
    try:
        try:
            value = msgspec.json.decode(data)
        except msgspec.DecodeError:
            value = msgspec.json.decode(clean_json(data))
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(str(error)) from None
    if data.count(b"[") + data.count(b"{") > MAX_DEPTH and _too_deep(value):
        raise ValueError(f"JSON is nested more than {MAX_DEPTH} levels deep")
    return value


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        level = [
            child
            for node in level
            if isinstance(node, dict | list)
            for child in (node.values() if isinstance(node, dict) else node)
        ]
    return bool(level)
