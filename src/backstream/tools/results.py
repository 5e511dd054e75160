"""What a tool returned, as content that the API always accepts."""

import dataclasses
import json
import logging
import math
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import msgspec

from backstream import files, plain, threads
from backstream.errors import Refused

log = logging.getLogger(__name__)

EMPTY = "(The tool returned nothing.)"
MAX_FILES = 20
MAX_FILE_BYTES = files.MAX_PDF_BYTES  # Of one result's files together, which share a request.
_MAX_CARD_CHARS = 10_000_000


@dataclass(frozen=True)
class File:
    """An image, PDF or text file for Claude to read. Its kind is told from the bytes."""

    data: bytes = field(repr=False)
    name: str = "file"


@dataclass(frozen=True)
class SearchResult:
    """Text that Claude can cite. `source` is a URL or any other identifier."""

    source: str
    title: str
    text: str


async def to_content(value: object, max_chars: int) -> str | list[dict[str, Any]]:
    """The content of a `tool_result`. Never raises: the tool has run, and Claude must know."""
    parts = value if isinstance(value, list | tuple) else [value]
    if any(issubclass(kind, File | SearchResult) for kind in set(map(type, parts))):
        blocks: list[dict[str, Any]] = await threads.call(_blocks, parts, max_chars)
        return blocks or EMPTY
    if isinstance(value, str | dict | list | None):
        return _text(value, max_chars) or EMPTY
    text: str = await threads.call(_text, value, max_chars)  # A cursor, say, blocks when read.
    return text or EMPTY


def error_content(text: str, max_chars: int) -> str:
    """The content of an error result, which the API rejects if blank."""
    return _cut(text, max_chars) or "The tool failed."


def to_json(value: object) -> Any:
    """Plain JSON data. Raises `ValueError` if `value` has no such form."""
    converter = _Converter(_MAX_CARD_CHARS, strict=True)
    data = converter.convert(value)
    if converter.room < 0:
        raise ValueError("The value is too large.")
    return data


def _cut(text: str, max_chars: int) -> str:
    """Clean text, or "" if it is blank."""
    if len(text) > max_chars:
        marker = f"\n[Cut here: the result is longer than {max_chars:,} characters.]"
        text = text[: max(0, max_chars - len(marker))] + marker
    return plain.clean(text) if text.strip() else ""


def _text(value: object, max_chars: int) -> str:
    data = _Converter(max_chars, strict=False).convert(value)
    if not isinstance(data, str):
        data = "" if data is None else json.dumps(data, ensure_ascii=False, separators=(",", ":"))
    return _cut(data, max_chars)


def _blocks(parts: Collection[object], max_chars: int) -> list[dict[str, Any]]:
    blocks: list[dict[str, Any]] = []
    chars, file_count, file_bytes = max_chars, 0, 0
    for index, part in enumerate(parts):
        if chars <= 0:
            blocks.append(_text_block(f"[Cut here: {len(parts) - index:,} more parts.]"))
            break
        if isinstance(part, File):
            block, size = _file_block(part, chars, file_count, file_bytes)
            file_count, file_bytes = file_count + bool(size), file_bytes + size
            chars -= 0 if size else len(block.get("text") or block["source"]["data"])
        elif isinstance(part, SearchResult):
            source, title = _text(part.source, 2000) or "unknown", _text(part.title, 500)
            text = _text(part.text, chars) or "(no text)"
            block = _search_block(source, title or source, text)
            chars -= len(source) + len(title) + len(text)
        elif text := _text(part, chars):
            block = _text_block(text)
            chars -= len(text)
        else:
            continue
        blocks.append(block)
    return _unmixed(blocks)


def _file_block(file: File, chars: int, count: int, size: int) -> tuple[dict[str, Any], int]:
    """The block or a note in its place, and its size unless it is text."""
    name = _text(file.name, 500)
    try:
        if count >= MAX_FILES:
            raise Refused("too_large", f"A result can hold {MAX_FILES} files.")
        data = plain.clean(file.data).encode() if isinstance(file.data, str) else bytes(file.data)
        attachment, data = files.prepare(name, data, max_text_bytes=math.inf)
        if attachment.media_type == files.TEXT:
            return files.to_block(attachment, (_cut(data.decode(), chars) or EMPTY).encode()), 0
        if size + len(data) > MAX_FILE_BYTES:
            raise Refused("too_large", "The files of this result are too large together.")
        return files.to_block(attachment, data), len(data)
    except Refused as error:
        cause = error.message
    except Exception:
        log.exception("A tool returned a File that can't be read")
        cause = "It can't be read."
    return _text_block(f"[The file {name} was left out. {cause}]"), 0


def _unmixed(blocks: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The API takes search results only in a tool result that holds nothing else."""
    kinds = {block["type"] for block in blocks}
    if kinds == {"search_result", "text"}:
        return [_search_block("tool", "Note", b["text"]) if "text" in b else b for b in blocks]
    if "search_result" in kinds and len(kinds) > 1:
        return [_as_document(b) if b["type"] == "search_result" else b for b in blocks]
    return blocks


def _text_block(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def _search_block(source: str, title: str, text: str) -> dict[str, Any]:
    return {
        "type": "search_result",
        "source": source,
        "title": title,
        "content": [_text_block(text)],
        "citations": {"enabled": True},
    }


def _as_document(block: dict[str, Any]) -> dict[str, Any]:
    source = {"type": "content", "content": block["content"]}
    return {key: block[key] for key in ("title", "citations")} | {
        "type": "document",
        "source": source,
        "context": block["source"],
    }


class _Converter:
    """Makes JSON data of anything, and stops once it has made more than `room` characters.

    What has no JSON form raises if `strict`, and otherwise leaves a note. The note is never its
    `repr`, which may hold a password.
    """

    def __init__(self, room: int, *, strict: bool) -> None:
        self.room = room
        self._strict = strict
        self._parents: list[int] = []

    def convert(self, value: Any) -> Any:
        self.room -= 1
        if isinstance(value, Enum):
            value = value.value
        if isinstance(value, str):
            text = plain.clean(value[: max(self.room, 0) + 2])
            self.room -= len(text)
            return text
        if isinstance(value, float):
            return float(value) if math.isfinite(value) else None if self._strict else str(value)
        if value is None or (isinstance(value, int) and value.bit_length() < 10_000):
            return value
        if id(value) in self._parents or len(self._parents) >= plain.MAX_DEPTH - 10:
            return self._note("a value that contains itself or is nested too deeply")
        self._parents.append(id(value))
        try:
            return self._compound(value)
        except Exception as error:
            if self._strict:
                raise ValueError(f"A {type(value).__name__} has no JSON form: {error}") from error
            log.warning("A tool returned a %s, which has no JSON form", type(value).__name__)
            return self._note(f"a {type(value).__name__}, which has no JSON form")
        finally:
            self._parents.pop()

    def _compound(self, value: Any) -> Any:
        if isinstance(value, bytes | bytearray | memoryview):
            with suppress(UnicodeDecodeError):
                return self.convert(str(value, "utf-8"))
            return self._note(f"{len(value):,} bytes of binary data")
        if hasattr(value, "keys") and hasattr(value, "__getitem__"):  # Database rows too.
            keys = self._while_room(value.keys())
            return {self._key(key): self.convert(value[key]) for key in keys}
        if hasattr(value, "tolist"):  # Arrays, and their scalars.
            return self.convert(value.tolist())
        if isinstance(value, Collection | Iterator):
            return [self.convert(each) for each in self._while_room(value)]
        return self.convert(_simpler(value))

    def _key(self, key: Any) -> str:
        data = self.convert(key)
        return data if isinstance(data, str) else json.dumps(data)

    def _while_room(self, values: Any) -> Iterator[Any]:
        for value in values:
            yield value
            if self.room < 0:
                return

    def _note(self, what: str) -> str:
        if self._strict:
            raise ValueError(f"it holds {what}")
        return f"<{what}>"


def _simpler(value: Any) -> Any:
    from pydantic import BaseModel
    from pydantic.dataclasses import is_pydantic_dataclass
    from pydantic_core import to_jsonable_python

    if isinstance(value, File | int):
        raise TypeError("it is too large for JSON")
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.asdict(value)
    if dataclasses.is_dataclass(value) and not is_pydantic_dataclass(type(value)):
        return {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    if isinstance(value, BaseModel):
        try:
            return value.model_dump(mode="json", warnings=False)
        except ValueError:  # One odd field should not cost the others.
            return value.model_dump(warnings=False)
    return to_jsonable_python(value)
