"""What follows from a request's prefix: token counts, cache hits and thinking signatures."""

import hashlib
from dataclasses import dataclass
from typing import Any

import msgspec

from backstream.testing.replies import Json
from backstream.testing.request import Request, as_blocks

THINKING = ("thinking", "redacted_thinking")
SIGNED = "fake."
_TOKENS_PER_FILE = 1500


def digest(*values: Any) -> str:
    return hashlib.sha256(msgspec.json.encode(values, order="sorted")).hexdigest()[:16]


def count_tokens(value: Any) -> int:
    """About four characters to a token, and a flat rate for an image or a PDF."""
    if isinstance(value, dict):
        if value.get("type") == "base64":
            return _TOKENS_PER_FILE
        value = list(value.values())
    if isinstance(value, list):
        return sum(map(count_tokens, value))
    return len(str(value)) // 4 + 1


def compacts(block: Json) -> bool:
    return block["type"] == "compaction" and bool(block.get("content"))


def sign(text: str, prefix: str, previous: str) -> str:
    """`previous` is the signature before this one, so that a gap in the thinking shows."""
    return f"{SIGNED}{digest(text)}.{prefix}.{digest(previous)}"


@dataclass(frozen=True)
class Prefix:
    """All that comes before a message, or all of a request."""

    digest: str
    tokens: int

    @classmethod
    def of_settings(cls, request: Request) -> "Prefix":
        settings = [_plain(as_blocks(request.body.get(name))) for name in ("system", "tools")]
        return cls(digest(settings), count_tokens(settings))

    def extended(self, blocks: list[Json]) -> "Prefix":
        bound = _plain([block for block in blocks if block["type"] not in THINKING])
        return Prefix(digest(self.digest, bound), self.tokens + count_tokens(blocks))


def read(request: Request) -> tuple[list[tuple[int, list[Json]]], list[Prefix]]:
    """The messages that Claude reads, by index, and the prefix before each and after the last.

    Whatever precedes the newest compaction block is ignored.
    """
    seen: list[tuple[int, list[Json]]] = []
    for index, message in enumerate(request.messages):
        blocks = message["content"]
        if cuts := [at for at, block in enumerate(blocks) if compacts(block)]:
            seen, blocks = [], blocks[cuts[-1] :]
        seen.append((index, blocks))
    prefixes = [Prefix.of_settings(request)]
    for _, blocks in seen:
        prefixes.append(prefixes[-1].extended(blocks))
    return seen, prefixes


def _plain(blocks: list[Json]) -> list[Json]:
    return [{key: block[key] for key in block if key != "cache_control"} for block in blocks]
