"""Reading a store from outside, without joining it, creating it or holding up its writers."""

import contextlib
import os
import sqlite3
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any

from backstream.errors import ConfigError
from backstream.store import is_postgres, needing_driver, sqlite_path
from backstream.store.sqlite_file import check_format

# The stores have the same tables, and both understand `$1` and quoted names.
Select = Callable[..., Awaitable[list[Any]]]


@contextlib.asynccontextmanager
async def reading(url: str) -> AsyncIterator[Select]:
    """Raises `ConfigError` or `StoreError`."""
    if not is_postgres(url):
        with reading_sqlite(sqlite_path(url)) as file:

            async def select(query: str, *values: object) -> list[Any]:
                return file.execute(query, {str(n): v for n, v in enumerate(values, 1)}).fetchall()

            yield select
        return
    with needing_driver():
        from backstream.store.postgres_link import visiting
    async with visiting(url, create=False) as db:
        yield db.fetch


@contextlib.contextmanager
def reading_sqlite(path: str) -> Iterator[sqlite3.Connection]:
    if not os.path.isfile(path):
        raise ConfigError(f"There is no store at {path}. Check the URL.")
    try:
        with contextlib.closing(sqlite3.connect(f"{Path(path).as_uri()}?mode=ro", uri=True)) as db:
            check_format(db, path)
            yield db
    except sqlite3.Error as error:
        raise ConfigError(f"Cannot read the store {path}: {error}.") from error
