"""`backstream inspect`: a conversation's private journal, for an operator at a terminal."""

import json
from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

import msgspec

from backstream import records as r
from backstream.conversation.hooks import Usage
from backstream.errors import ConfigError
from backstream.store.reader import reading

_LISTED = 50
_WIDTH = 200
_TOKENS = {
    "input_tokens": "in",
    "cache_read_input_tokens": "cache read",
    "cache_creation_input_tokens": "cache write",
    "output_tokens": "out",
}


async def inspect(
    url: str,
    *,
    conversation: str | None = None,
    user: str | None = None,
    agent: str | None = None,
    style: str = "short",
) -> list[str]:
    """Lines that are safe to print. Without a conversation, a list of the latest ones.

    `style` is `short`, `full` or `json`. Raises `ConfigError` or `StoreError`.
    """
    given = {"id": conversation, '"user"': user, "agent": agent}
    wanted = {column: value for column, value in given.items() if value is not None}
    where = "".join(f" AND {column} = ${n}" for n, column in enumerate(wanted, 1))
    async with reading(url) as select:
        found = await select(
            'SELECT updated, agent, "user", id, title, incarnation FROM conversations'
            f" WHERE true{where} ORDER BY updated DESC LIMIT {_LISTED}",
            *wanted.values(),
        )
        listing = [_safe(_summary(*row[:5])) for row in found]
        if conversation is None:
            return listing or ["There are no conversations."]
        if not found:
            raise ConfigError("There is no such conversation. Leave out its id to list them.")
        if len(found) > 1:
            advice = "Several conversations have that id. Choose one with --user or --agent:"
            raise ConfigError("\n".join([advice, *listing]))
        query = "SELECT record FROM records WHERE incarnation = $1 ORDER BY number"
        stored = [record for (record,) in await select(query, found[0][5])]
    if style == "json":
        return [json.dumps(json.loads(record)) for record in stored]
    story = _Story(None if style == "full" else _WIDTH)
    return [*listing, *map(_safe, story.lines([r.decode(record) for record in stored]))]


def _summary(updated: float, agent: str, user: str, id: str, title: str | bytes) -> str:
    title = title.decode() if isinstance(title, bytes) else title
    return f"{_when(updated)}  {id}  agent {agent!r}  user {user!r}  {title!r}"


def _when(at: float) -> str:
    return f"{datetime.fromtimestamp(at, UTC):%Y-%m-%d %H:%M:%S} UTC"


def _safe(line: str) -> str:
    """People, tools and Claude wrote this, and must not steer the terminal or forge a line."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in line)


def _tokens(counts: Counter[str]) -> str:
    return ", ".join(f"{counts[name]} {label}" for name, label in _TOKENS.items())


class _Story:
    def __init__(self, width: int | None) -> None:
        self._width = width
        self._tools: dict[str, str] = {}
        self._started: dict[str, float] = {}
        self._totals = Counter[str]()

    def lines(self, records: list[r.Record]) -> Iterator[str]:
        origin, idle = 0.0, True
        for record in records:
            if idle:
                origin = record.at
                yield from ("", _when(origin))
            idle = isinstance(record, r.Ended)
            first, *rest = self._describe(record)
            kind = type(record).__name__.lower()
            yield f"{record.at - origin:+9.3f}s  {kind:<11}{first}".rstrip()
            yield from (f"{'':23}{line}" for line in rest)
        totals = self._totals
        counts = ", ".join(f"{name} {totals[name]}" for name in ("requests", "failed", "calls"))
        yield from ("", f"In all: {counts}. Tokens: {_tokens(totals)}.")

    def _describe(self, record: r.Record) -> list[str]:
        match record:
            case r.Responded():
                request = self._request(record, record.stop_reason)
                return [request, *map(self._block, record.blocks)]
            case r.Attempted():
                return [self._request(record, "failed"), self._json(record.error)]
            case r.Started():
                self._started[record.call] = record.at
                self._totals["calls"] += 1
                return [f"{self._call(record.call)} {'with effects' * record.effects}"]
            case r.Finished():
                began = self._started.get(record.call)
                took = "without running" if began is None else f"in {record.at - began:.3f}s"
                outcome = f"{self._call(record.call)} {record.state} {took}"
                return [outcome, self._json(record.content)]
        fields = msgspec.json.decode(msgspec.json.encode(record))
        del fields["type"], fields["at"]
        return [" ".join(f"{name}={self._json(value)}" for name, value in fields.items())]

    def _request(self, record: r.Responded | r.Attempted, outcome: str) -> str:
        failed = isinstance(record, r.Attempted)
        usage = Usage.of(record.model, record.request_id, failed, record.usage)
        counts = Counter({name: getattr(usage, name) for name in _TOKENS})
        self._totals.update(counts, requests=1, failed=failed)
        request = f"{record.model}, {record.request_id or 'no request id'}"
        return f"{outcome} in {record.seconds:.3f}s ({request}): {_tokens(counts)}"

    def _block(self, block: r.Block) -> str:
        kind = block["type"]
        if kind == "tool_use":
            self._tools[block["id"]] = block["name"]
            return f"call {self._call(block['id'])} {self._json(block['input'])}"
        return f"{kind} {self._json(block.get(kind, block))}"

    def _call(self, id: str) -> str:
        return f"{self._tools.get(id)} [{id}]"

    def _json(self, value: Any) -> str:
        text = msgspec.json.encode(value).decode()
        shown = text[: self._width]
        return shown if shown == text else f"{shown}... ({len(text)} characters)"
