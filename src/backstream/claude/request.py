"""The body of a request: a pure function of the history and the agent's settings."""

import itertools
import operator
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import msgspec

from backstream.claude.history import History

_CACHE = {"type": "ephemeral"}
_COMPACTION_BETA = "compact-2026-01-12"
_COMPACTS = re.compile(r"claude-(fable|mythos|(opus|sonnet)-([5-9]|4-[6-9]))")
# The API compacts at 150,000 tokens. A request with fewer bytes than that need not ask.
_COMPACTION_BYTES = 150_000
_LARGE_BYTES = 100_000
_OPENINGS = {role: b'{"role":"%s","content":[' % role.encode() for role in ("user", "assistant")}
_role = operator.attrgetter("role")


class Request(NamedTuple):
    body: list[bytes]  # In pieces, so that large attachments are not copied.
    betas: tuple[str, ...]  # Those that the body needs, beyond the application's own.


def build(
    history: History,
    files: Mapping[str, bytes],
    params: Mapping[str, Any],
    *,
    words_only: bool,
    may_compact: bool,
    cache_in_block: bool,
) -> Request:
    """`files` holds each attachment's encoded block. `params` win over our defaults."""
    pieces: list[bytes] = []
    for role, parts in itertools.groupby(history.parts, _role):
        pieces.append(_OPENINGS[role])
        for part in parts:
            pieces += (files[part.file.id] if part.file else part.data, b",")
        pieces[-1] = b"]},"
    pieces[-1] = b"]}]}"

    fields: dict[str, Any] = {"stream": True, "cache_control": _CACHE}
    if history.system != b"null":
        fields["system"] = msgspec.Raw(history.system)
    betas: tuple[str, ...] = ()
    if may_compact and "context_management" not in params and _worth_compacting(history, params):
        fields["context_management"] = {"edits": [{"type": "compact_20260112"}]}
        betas = (_COMPACTION_BETA,)
    fields |= params
    choice = fields.pop("tool_choice", {"type": "auto"})
    if history.tools != b"[]":
        fields["tools"] = msgspec.Raw(history.tools)
        fields["tool_choice"] = {"type": "none"} if words_only else choice
    if cache_in_block and (cache := fields.pop("cache_control")):
        pieces[-2] = b'%s,"cache_control":%s}' % (pieces[-2][:-1], msgspec.json.encode(cache))

    head = msgspec.json.encode({name: value for name, value in fields.items() if value is not None})
    pieces = [head[:-1], b',"messages":[', *pieces]
    return Request(list(_small_joined(pieces)) if files else [b"".join(pieces)], betas)


def _small_joined(pieces: list[bytes]) -> Iterator[bytes]:
    for large, run in itertools.groupby(pieces, lambda piece: len(piece) > _LARGE_BYTES):
        yield from list(run) if large else [b"".join(run)]  # noqa: B031


def _worth_compacting(history: History, params: Mapping[str, Any]) -> bool:
    if not _COMPACTS.search(params["model"]):
        return False
    compacted = (part.type == "compaction" for part in history.parts)
    return history.size() > _COMPACTION_BYTES or any(compacted)
