"""Where journals are kept: SQLite for one process, PostgreSQL for several."""

from backstream.errors import ConfigError
from backstream.store.base import Listener, Store

DEFAULT_URL = "sqlite:///backstream.db"


def is_postgres(url: str) -> bool:
    """Tell the two kinds of store URL apart. Raises `ConfigError` for any other."""
    if url.startswith(("postgresql://", "postgres://")):
        return True
    if url.startswith("sqlite:///") and url != "sqlite:///":
        return False
    # The URL is not quoted: it may hold a password.
    raise ConfigError("store must be a URL such as sqlite:///chat.db or postgresql://host/db.")


async def open_store(url: str, listener: Listener) -> Store:
    """Join a store as a new node. Raises `ConfigError` or `StoreError`."""
    if is_postgres(url):
        try:
            from backstream.store.postgres import PostgresStore
        except ModuleNotFoundError as error:
            raise ConfigError.missing_extra("PostgreSQL", "postgres") from error
        return await PostgresStore.open(url, listener)
    from backstream.store.sqlite import SQLiteStore

    return await SQLiteStore.open(url, listener)
