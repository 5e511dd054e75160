"""Where journals are kept: SQLite for one process, PostgreSQL for several."""

import contextlib
import os
from collections.abc import Iterator

from backstream.errors import ConfigError
from backstream.store.base import Listener, Store

_SQLITE = "sqlite:///"
DEFAULT_URL = "sqlite:///backstream.db"
MEMORY_URL = "sqlite:///:memory:"  # It lasts as long as the process.
SCRATCH_URL = "sqlite:///:scratch:"  # In memory too, but gone when its last node closes.


def is_postgres(url: str) -> bool:
    """Tell the two kinds of store URL apart. Raises `ConfigError` for any other."""
    text = url if isinstance(url, str) else ""
    if text.startswith(("postgresql://", "postgres://")):
        return True
    if text.startswith(_SQLITE) and "?" in text:
        raise ConfigError("A SQLite URL takes no options. Leave out the ? and what follows it.")
    if text.startswith(_SQLITE) and text != _SQLITE:
        return False
    # The URL is not quoted: it may hold a password.
    raise ConfigError("store must be a URL such as sqlite:///chat.db or postgresql://host/db.")


def canonical(url: str) -> str:
    """One spelling for each store, whatever the current directory is later."""
    if is_postgres(url) or url in (MEMORY_URL, SCRATCH_URL):
        return url
    return _SQLITE + os.path.realpath(os.path.expanduser(url.removeprefix(_SQLITE)))


def sqlite_path(url: str) -> str:
    return canonical(url).removeprefix(_SQLITE)


@contextlib.contextmanager
def needing_driver() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ConfigError.missing_extra("PostgreSQL", "postgres") from error


async def open_store(url: str, listener: Listener) -> Store:
    """Join a store as a new node. Raises `ConfigError` or `StoreError`."""
    if is_postgres(url):
        with needing_driver():
            from backstream.store.postgres import PostgresStore
        return await PostgresStore.open(url, listener)
    from backstream.store.sqlite import SQLiteStore

    return SQLiteStore(sqlite_path(url), listener)
