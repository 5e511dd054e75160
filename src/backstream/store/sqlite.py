"""The SQLite store. Its nodes are the event loops of one process.

Python gives up the GIL for each statement and each row, and a busy event loop is slow to hand it
back. So a batch is written in a few wide statements, and many rows are read as one.
"""

import asyncio
import contextlib
import itertools
import secrets
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import msgspec

from backstream.errors import StoreError
from backstream.events import Attachment
from backstream.store.base import UNSENT_FILE_S, Append, Conflict, Head, Key, Listener, Summary
from backstream.store.sqlite_file import MEMORY, SQLiteFile

T = TypeVar("T")

_KEY = "agent = ? AND user = ? AND id = ?"
_FILE = "agent = ? AND user = ? AND conversation = ? AND id = ?"
_IS_STORED = (
    "SELECT 1 FROM records WHERE incarnation = ? AND number = ? AND shown IS ? AND record = ?"
)
_ROWS_PER_STATEMENT = 64


class _Row(msgspec.Struct, array_like=True):
    incarnation: str
    length: int
    shown: int
    writer: str
    held: int
    due: float | None


class _Shared:
    """What the nodes on one file have in common."""

    def __init__(self, path: str) -> None:
        self.file = SQLiteFile(path)
        self.nodes: dict[str, SQLiteStore] = {}
        self.failing = False
        self.unscrubbed = False

    def heads(self, db: sqlite3.Connection, keys: list[Key]) -> list[Head | None]:
        rows = _rows(db, keys)
        return [
            Head(row.incarnation, row.length, row.shown, self._holder(row), row.due)
            if (row := rows.get(key))
            else None
            for key in keys
        ]

    def append(self, db: sqlite3.Connection, jobs: list[tuple[str, Append]]) -> list[Any]:
        """Each result is a `Conflict`, or whether the node held the conversation before."""
        rows = _rows(db, list({key for _, job in jobs for key in (job.key, _root(job.key))}))
        results: list[Any] = []
        records: list[tuple[str, int, bytes | None, bytes]] = []
        conversations, files = [], []
        for node, append in jobs:
            row = rows.get(append.key) or _Row(append.incarnation, 0, 0, node, False, None)
            length, holder = append.start + len(append.entries), self._holder(row)
            if (row.incarnation, row.length, row.writer) == (append.incarnation, length, node):
                last = (append.incarnation, length, *reversed(append.entries[-1]))
                repeat = last in records or db.execute(_IS_STORED, last).fetchall()
                results.append(False if repeat else Conflict())
                continue
            at_the_end = (row.incarnation, row.length) == (append.incarnation, append.start)
            orphan = "/" in append.key.conversation and _root(append.key) not in rows
            if not at_the_end or orphan or holder not in (None, node):
                results.append(Conflict())
                continue
            results.append(holder == node)
            shown = row.shown
            for number, entry in enumerate(append.entries, append.start + 1):
                records.append((append.incarnation, number, entry.shown, entry.record))
                shown = number if entry.shown else shown
            fields = (append.incarnation, length, shown, node, append.hold, append.due)
            rows[append.key] = _Row(*fields)
            conversations.append((*append.key, *fields, append.title, time.time()))
            files += [(*append.key, id) for id in append.files]
        with self.transaction(db):
            for values, parameters in _wide(conversations):
                db.execute(
                    f"INSERT INTO conversations VALUES {values} ON CONFLICT (agent, user, id)"
                    " DO UPDATE SET length = excluded.length, shown = excluded.shown,"
                    " writer = excluded.writer, held = excluded.held, due = excluded.due,"
                    " updated = excluded.updated",
                    parameters,
                )
            for values, parameters in _wide(records):
                db.execute(f"INSERT INTO records VALUES {values}", parameters)
            for file in files:
                db.execute(f"UPDATE files SET unsent_since = NULL WHERE {_FILE}", file)
        return results

    @contextlib.contextmanager
    def transaction(self, db: sqlite3.Connection) -> Iterator[None]:
        try:
            with db:
                db.execute("BEGIN IMMEDIATE")
                yield
        except sqlite3.Error:
            self.failing = True
            raise

    def scrub(self, db: sqlite3.Connection) -> None:
        """Empty the log, which still holds deleted data, unless a backup is reading it."""
        [(timeout_ms,)] = db.execute("PRAGMA busy_timeout")
        db.execute("PRAGMA busy_timeout = 0")
        try:
            [(self.unscrubbed, _, _)] = db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        finally:
            db.execute(f"PRAGMA busy_timeout = {timeout_ms}")

    def _holder(self, row: _Row) -> str | None:
        return row.writer if row.held and row.writer in self.nodes else None


_open_files: dict[str, _Shared] = {}
_opening = threading.Lock()


class SQLiteStore:
    def __init__(self, path: str, listener: Listener) -> None:
        self.node = secrets.token_hex(8)
        self._listener = listener
        self._loop = asyncio.get_running_loop()
        with _opening:
            if path not in _open_files:
                _open_files[path] = _Shared(path)
            self._shared = _open_files[path]
            self._shared.nodes[self.node] = self

    async def close(self) -> None:
        with contextlib.suppress(StoreError):
            await self._run(lambda db: None)
        with _opening:
            file, nodes = self._shared.file, self._shared.nodes
            if nodes.pop(self.node, None) and not nodes and file.path != MEMORY:
                del _open_files[file.path]
                file.close()

    async def head(self, key: Key) -> Head | None:
        head: Head | None = await self._submit(self._shared.heads, key)
        return head

    async def append(self, append: Append) -> None:
        if not await self._submit(self._shared.append, (self.node, append)):
            self._announce([append.key])
        self._shared.failing = False

    async def records(self, key: Key, until: int) -> list[bytes]:
        return [record for _, record in await self._column("record", key, 0, until, until)]

    async def shown(self, key: Key, after: int, until: int, limit: int) -> list[tuple[int, bytes]]:
        return await self._column("shown", key, after, until, limit)

    async def _column(
        self, name: str, key: Key, after: int, until: int, limit: int
    ) -> list[tuple[int, bytes]]:
        [(joined,)] = await self._select(
            f"SELECT CAST(group_concat(number || ' ' || {name}, char(10)) AS BLOB) FROM ("
            f" SELECT number, {name} FROM records"
            f" WHERE incarnation = (SELECT incarnation FROM conversations WHERE {_KEY})"
            f" AND number > ? AND number <= ? AND {name} IS NOT NULL ORDER BY number LIMIT ?)",
            (*key, after, until, limit),
        )
        lines = (line.partition(b" ") for line in joined.split(b"\n")) if joined else ()
        return sorted((int(number), data) for number, _, data in lines)

    async def due(self, agent: str, now: float) -> list[Key]:
        if self._shared.unscrubbed:
            await self._run(self._shared.scrub)
        [(rows,)] = await self._select(
            "SELECT json_group_array(json_array(user, id, iif(held, writer, NULL)))"
            " FROM conversations INDEXED BY conversations_due WHERE agent = ? AND due <= ?",
            (agent, now),
        )
        return [
            Key(agent, user, id)
            for user, id, holder in msgspec.json.decode(rows)
            if holder == self.node or holder not in self._shared.nodes
        ]

    async def summaries(
        self, agent: str, user: str, before: float | None, limit: int
    ) -> list[Summary]:
        rows = await self._select(
            "SELECT id, title, updated FROM conversations WHERE agent = ? AND user = ?"
            " AND updated < ? AND instr(id, '/') = 0 ORDER BY updated DESC LIMIT ?",
            (agent, user, float("inf") if before is None else before, limit),
        )
        return [Summary(*row) for row in rows]

    async def rename(self, key: Key, title: str) -> bool:
        return await self._write(f"UPDATE conversations SET title = ? WHERE {_KEY}", (title, *key))

    async def delete(self, agent: str, user: str, conversation: str | None) -> list[Key]:
        keys = await self._run(lambda db: self._remove(db, agent, [(user, conversation)]))
        self._announce(keys)
        return keys

    async def expire(self, agent: str, before: float | None) -> list[Key]:
        unsent = (agent, time.time() - UNSENT_FILE_S)
        await self._write("DELETE FROM files WHERE agent = ? AND unsent_since < ?", unsent)
        if before is None:
            return []
        query = (
            "SELECT user, id FROM conversations WHERE agent = ? AND updated < ?"
            " AND due IS NULL AND instr(id, '/') = 0 LIMIT 200"
        )
        keys: list[Key] = []
        # In batches, so that commits get their turn in between.
        while batch := await self._run(
            lambda db: self._remove(db, agent, db.execute(query, (agent, before)).fetchall())
        ):
            self._announce(batch)
            keys += batch
        return keys

    def _remove(
        self, db: sqlite3.Connection, agent: str, targets: Sequence[tuple[str, str | None]]
    ) -> list[Key]:
        keys = []
        with self._shared.transaction(db):
            for user, id in targets:
                # The range finds an id and its sub-agents' in the index: "0" follows "/".
                scope = (agent, user, id or "", f"{id}0" if id else "~", id)
                where = (
                    "agent = ?1 AND user = ?2 AND {0} >= ?3 AND {0} < ?4"
                    " AND (?5 IS NULL OR {0} = ?5 OR {0} > ?5 || '/')"
                )
                db.execute(f"DELETE FROM files WHERE {where.format('conversation')}", scope)
                for found, incarnation in db.execute(
                    f"DELETE FROM conversations WHERE {where.format('id')}"
                    " RETURNING id, incarnation",
                    scope,
                ).fetchall():
                    db.execute("DELETE FROM records WHERE incarnation = ?", (incarnation,))
                    keys.append(Key(agent, user, found))
        if keys:
            self._shared.scrub(db)
        return keys

    async def put_file(self, key: Key, file: Attachment, data: bytes) -> None:
        await self._write(
            "INSERT INTO files VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING",
            (*key, file.id, file.name, file.media_type, file.size, time.time(), data),
        )

    async def file(self, key: Key, id: str) -> Attachment | None:
        query = f"SELECT id, name, media_type, size FROM files WHERE {_FILE}"
        return next((Attachment(*row) for row in await self._select(query, (*key, id))), None)

    async def file_data(self, key: Key, id: str) -> bytes | None:
        rows = await self._select(f"SELECT data FROM files WHERE {_FILE}", (*key, id))
        return next((data for (data,) in rows), None)

    def tell(self, node: str, payload: bytes) -> None:
        if other := self._shared.nodes.get(node):
            other._hear(other._listener.received, payload)

    async def has_successor(self, agent: str) -> bool:
        return False

    async def check(self) -> None:
        if self._shared.failing:
            [(version,)] = await self._select("PRAGMA user_version", ())
            await self._write(f"PRAGMA user_version = {version}", ())
            self._shared.failing = False

    def _announce(self, keys: list[Key]) -> None:
        for other in list(self._shared.nodes.values()):
            if other is not self:
                for key in keys:
                    other._hear(other._listener.changed, key)

    def _hear(self, callback: Callable[[T], None], argument: T) -> None:
        with contextlib.suppress(RuntimeError):  # Its loop has closed.
            self._loop.call_soon_threadsafe(callback, argument)

    def _submit(self, work: Callable[..., list[Any]], argument: Any) -> asyncio.Future[Any]:
        if self.node not in self._shared.nodes:
            raise StoreError("The store is closed.")
        return self._shared.file.submit(work, argument)

    async def _run(self, function: Callable[[sqlite3.Connection], T]) -> T:
        result: T = await self._submit(lambda db, _: [function(db)], None)
        return result

    async def _select(self, query: str, parameters: Sequence[Any]) -> list[Any]:
        return await self._run(lambda db: db.execute(query, parameters).fetchall())

    async def _write(self, statement: str, parameters: Sequence[Any]) -> bool:
        def write(db: sqlite3.Connection) -> bool:
            with self._shared.transaction(db):
                return db.execute(statement, parameters).rowcount > 0

        return await self._run(write)


def _root(key: Key) -> Key:
    id, nested, _ = key.conversation.partition("/")
    return key._replace(conversation=id) if nested else key


def _wide(rows: Sequence[Sequence[Any]]) -> Iterator[tuple[str, list[Any]]]:
    """The placeholders and parameters of as few VALUES lists as will hold the rows."""
    for start in range(0, len(rows), _ROWS_PER_STATEMENT):
        chunk = rows[start : start + _ROWS_PER_STATEMENT]
        row = f"({', '.join('?' * len(chunk[0]))})"
        yield ", ".join([row] * len(chunk)), list(itertools.chain.from_iterable(chunk))


_decode_rows = msgspec.json.Decoder(list[tuple[int, _Row]]).decode


def _rows(db: sqlite3.Connection, keys: list[Key]) -> dict[Key, _Row]:
    rows = {}
    for values, parameters in _wide([(index, *key) for index, key in enumerate(keys)]):
        [(found,)] = db.execute(
            "SELECT json_group_array(json_array(column1,"
            " json_array(incarnation, length, shown, writer, held, due)))"
            f" FROM (VALUES {values}) CROSS JOIN conversations"
            " ON agent = column2 AND user = column3 AND id = column4",
            parameters,
        ).fetchall()
        rows.update({keys[index]: row for index, row in _decode_rows(found)})
    return rows
