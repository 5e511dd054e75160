"""The PostgreSQL store. Its tables, and the fence, are in `postgres.sql`."""

import secrets
from typing import Any

import asyncpg

from backstream.events import Attachment
from backstream.store.base import UNSENT_FILE_S, Append, Conflict, Head, Key, Listener, Summary
from backstream.store.postgres_link import Address, Lane, opening
from backstream.store.postgres_peers import Peers

_KEY = '(agent, "user", id) = ($1, $2, $3)'
_JOURNAL = f"incarnation = (SELECT incarnation FROM conversations WHERE {_KEY})"
_FILE = '(agent, "user", conversation, id) = ($1, $2, $3, $4)'
_HOLDER = "(SELECT id FROM nodes WHERE held AND id = writer)"
_REMOVE_AT_ONCE = 100  # Each statement stays short, and so do its locks.


class PostgresStore:
    def __init__(self, address: Address, listener: Listener) -> None:
        self.node = secrets.token_hex(8)
        self._peers = Peers(address, self.node, listener)
        # Apart, so that a commit never waits for a long replay or an upload.
        self._appends = Lane(address, self.node, self._append_all)
        self._heads = Lane(address, self.node, _read_heads)
        self._queries = Lane(address, self.node, _query, connections=3)

    @classmethod
    async def open(cls, url: str, listener: Listener) -> "PostgresStore":
        store = cls(Address(url), listener)
        with opening():
            await store._peers.join()
        return store

    async def close(self) -> None:
        for lane in (self._appends, self._heads, self._queries):
            await lane.close()
        await self._peers.leave()

    async def head(self, key: Key) -> Head | None:
        head: Head | None = await self._heads.submit(key)
        return head

    async def append(self, append: Append) -> None:
        if not await self._appends.submit(append):
            raise Conflict

    async def _append_all(self, db: asyncpg.Connection, appends: list[Append]) -> list[bool]:
        order = sorted(range(len(appends)), key=lambda index: appends[index].key)
        additions = [_addition(appends[index]) for index in order]
        stored = await db.fetchval("SELECT append($1, $2)", self.node, additions)
        return [result for _, result in sorted(zip(order, stored, strict=True))]

    async def records(self, key: Key, until: int) -> list[bytes]:
        query = f"SELECT record FROM records WHERE {_JOURNAL} AND number <= $4 ORDER BY number"
        return [record for (record,) in await self._fetch(query, *key, until)]

    async def shown(self, key: Key, after: int, until: int, limit: int) -> list[tuple[int, bytes]]:
        query = (
            f"SELECT number, shown FROM records WHERE {_JOURNAL}"
            " AND number > $4 AND number <= $5 AND shown IS NOT NULL ORDER BY number LIMIT $6"
        )
        return [(row[0], row[1]) for row in await self._fetch(query, *key, after, until, limit)]

    async def due(self, agent: str, now: float) -> list[Key]:
        query = (
            "WITH volunteer AS (UPDATE nodes SET agents = agents || $1::text"
            " WHERE id = $3 AND $1 <> ALL (agents))"
            ' SELECT "user", id FROM conversations'
            f" WHERE agent = $1 AND due <= $2 AND coalesce({_HOLDER}, $3) = $3"
        )
        return [Key(agent, *row) for row in await self._fetch(query, agent, now, self.node)]

    async def summaries(
        self, agent: str, user: str, before: float | None, limit: int
    ) -> list[Summary]:
        query = (
            'SELECT id, title, updated FROM conversations WHERE (agent, "user") = ($1, $2)'
            " AND updated < $3 AND id NOT LIKE '%/%' ORDER BY updated DESC LIMIT $4"
        )
        before = float("inf") if before is None else before
        rows = await self._fetch(query, agent, user, before, limit)
        return [Summary(id, title.decode(), updated) for id, title, updated in rows]

    async def rename(self, key: Key, title: str) -> bool:
        query = f"UPDATE conversations SET title = $4 WHERE {_KEY} RETURNING true"
        return bool(await self._fetch(query, *key, title.encode()))

    async def delete(self, agent: str, user: str, conversation: str | None) -> list[Key]:
        if conversation is not None:
            rows = await self._fetch("SELECT remove($1, $2, $3)", agent, user, conversation)
            return [Key(agent, user, id) for (id,) in rows]
        keys = await self._remove(agent, """"user" = $2 ORDER BY id""", user)
        await self._fetch('DELETE FROM files WHERE (agent, "user") = ($1, $2)', agent, user)
        return keys

    async def expire(self, agent: str, before: float | None) -> list[Key]:
        query = "DELETE FROM files WHERE agent = $1 AND unsent_since < (SELECT unix_time() - $2)"
        await self._fetch(query, agent, UNSENT_FILE_S)
        if before is None:
            return []
        return await self._remove(agent, "due IS NULL AND updated < $2", before, "SKIP LOCKED")

    async def _remove(self, agent: str, which: str, value: object, wait: str = "") -> list[Key]:
        query = (
            'SELECT "user", remove(agent, "user", id) FROM ('
            " SELECT * FROM conversations WHERE agent = $1 AND id NOT LIKE '%/%'"
            f" AND {which} LIMIT {_REMOVE_AT_ONCE} FOR UPDATE {wait}) AS doomed"
        )
        keys = []
        while rows := await self._fetch(query, agent, value):
            keys += [Key(agent, *row) for row in rows]
        return keys

    async def put_file(self, key: Key, file: Attachment, data: bytes) -> None:
        await self._fetch(
            "INSERT INTO files VALUES ($1, $2, $3, $4, $5, $6, $7, unix_time(), $8)"
            " ON CONFLICT DO NOTHING",
            *(*key, file.id, file.name.encode(), file.media_type, file.size, data),
        )

    async def file(self, key: Key, id: str) -> Attachment | None:
        rows = await self._file("name, media_type, size", key, id)
        return next((Attachment(id, name.decode(), *rest) for name, *rest in rows), None)

    async def file_data(self, key: Key, id: str) -> bytes | None:
        return next((data for (data,) in await self._file("data", key, id)), None)

    async def _file(self, columns: str, key: Key, id: str) -> list[Any]:
        if "\0" in id:  # It comes from a client, and PostgreSQL would call it an error.
            return []
        return await self._fetch(f"SELECT {columns} FROM files WHERE {_FILE}", *key, id)

    def tell(self, node: str, payload: bytes) -> None:
        self._peers.tell(node, payload)

    async def has_successor(self, agent: str) -> bool:
        query = (
            "WITH retire AS (UPDATE nodes SET agents = array_remove(agents, $1) WHERE id = $2)"
            " SELECT FROM nodes WHERE id <> $2 AND $1 = ANY (agents) AND now() - seen < lease / 2"
        )
        return bool(await self._fetch(query, agent, self.node))

    async def check(self) -> None:
        self._peers.check()
        self._appends.check()  # A full disk may still take a heartbeat.

    async def _fetch(self, query: str, *arguments: object) -> list[Any]:
        rows: list[Any] = await self._queries.submit((query, *arguments))
        return rows


async def _query(db: asyncpg.Connection, jobs: list[Any]) -> list[Any]:
    return [await db.fetch(*job) for job in jobs]


async def _read_heads(db: asyncpg.Connection, keys: list[Key]) -> list[Head | None]:
    # The LIMIT keeps the planner to one look-up for each key.
    rows = await db.fetch(
        "SELECT head.* FROM unnest($1::text[], $2::text[], $3::text[])"
        " WITH ORDINALITY AS key (a, u, i, n) LEFT JOIN LATERAL ("
        f" SELECT incarnation, length, shown, {_HOLDER}, due FROM conversations"
        ' WHERE (agent, "user", id) = (a, u, i) LIMIT 1) AS head ON true ORDER BY n',
        *zip(*keys, strict=True),
    )
    return [Head(*row) if row[0] else None for row in rows]


def _addition(append: Append) -> tuple[Any, ...]:
    records, shown = zip(*append.entries, strict=True)
    last_shown = max((n for n, events in enumerate(shown, append.start + 1) if events), default=0)
    place = (*append.key, append.incarnation, append.start)
    after = (append.hold, append.due, append.title.encode(), append.files)
    # As lists: the driver would take a tuple of bytes for a row.
    return (*place, list(shown), list(records), last_shown, *after)
