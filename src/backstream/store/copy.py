"""Copying a SQLite store into PostgreSQL: all of it, checked, or nothing."""

import hashlib
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import asyncpg
import msgspec

from backstream.errors import ConfigError, StoreError
from backstream.store import is_postgres, sqlite_path
from backstream.store.postgres_link import visiting
from backstream.store.reader import reading_sqlite
from backstream.store.sqlite_file import sole_writer

# The columns that PostgreSQL keeps in another type, by position.
_TABLES: dict[str, dict[int, Callable[[Any], Any]]] = {
    "conversations": {7: bool, 9: str.encode},
    "records": {},
    "files": {4: str.encode},
}

Progress = Callable[[str, int, int], None]  # What is being done, how many rows so far, of how many.


async def copy_store(source: str, target: str, progress: Progress) -> dict[str, int]:
    """Returns the number of rows in each table. Raises `ConfigError` or `StoreError`."""
    if is_postgres(source) or not is_postgres(target):
        raise ConfigError("Name a SQLite store first, and a PostgreSQL store second.")
    path = sqlite_path(source)
    # What a running server wrote after this snapshot would be left behind.
    with reading_sqlite(path) as file, sole_writer(path, "Stop it first, then copy."):
        async with visiting(target, create=True) as db:
            try:
                # One snapshot, so that nodes already at work there don't disturb the check.
                async with db.transaction(isolation="repeatable_read"):
                    counts = {table: await _copy(file, db, table, progress) for table in _TABLES}
            except asyncpg.UniqueViolationError:
                raise ConfigError(
                    "PostgreSQL already has some of these conversations, so nothing was copied."
                    " Copy into an empty database."
                ) from None
            await db.execute(f"ANALYZE {', '.join(_TABLES)}")
    return counts


async def _copy(
    file: sqlite3.Connection, db: asyncpg.Connection, table: str, progress: Progress
) -> int:
    total: int = file.execute(f"SELECT count(*) FROM {table}").fetchone()[0]
    expected, count = await _checksum(db, table, lambda _: None)

    def rows() -> Iterator[list[Any]]:
        nonlocal expected
        convert = _TABLES[table]
        for done, stored in enumerate(file.execute(f"SELECT * FROM {table}"), 1):
            row = [convert[n](value) if n in convert else value for n, value in enumerate(stored)]
            expected += _digest(row)
            progress(f"Copying {table}", done, total)
            yield row

    await db.copy_records_to_table(table, records=rows())
    count += total
    found = await _checksum(db, table, lambda done: progress(f"Checking {table}", done, count))
    if found != (expected, count):
        raise StoreError(f"The copied {table} differ from the originals, so nothing was kept.")
    return total


async def _checksum(
    db: asyncpg.Connection, table: str, progress: Callable[[int], None]
) -> tuple[int, int]:
    """A sum, so that the order of the rows does not matter. Also their number."""
    checksum = count = 0
    async for row in db.cursor(f"SELECT * FROM {table}", prefetch=4 if table == "files" else 500):
        checksum, count = checksum + _digest(tuple(row)), count + 1
        progress(count)
    return checksum, count


def _digest(row: Sequence[Any]) -> int:
    return int.from_bytes(hashlib.sha256(msgspec.msgpack.encode(row)).digest())
