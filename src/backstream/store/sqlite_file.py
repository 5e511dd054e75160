"""One SQLite file, and the one thread that uses it for every node in this process."""

import asyncio
import contextlib
import os
import queue
import sqlite3
import threading
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import filelock

from backstream.errors import ConfigError, StoreError
from backstream.store.base import FORMAT_VERSION, check_version

MEMORY = ":memory:"
_SCRATCH = ":scratch:"
_APPLICATION_ID = 0x426B5374
_USE_POSTGRES = (
    "Stop it, or use a PostgreSQL store (store='postgresql://...') to run several processes."
)

_SCHEMA = f"""
BEGIN;
CREATE TABLE conversations (
    agent TEXT NOT NULL, user TEXT NOT NULL, id TEXT NOT NULL,
    incarnation TEXT NOT NULL, length INTEGER NOT NULL, shown INTEGER NOT NULL,
    writer TEXT NOT NULL, held INTEGER NOT NULL, due REAL,
    title TEXT NOT NULL, updated REAL NOT NULL,
    PRIMARY KEY (agent, user, id)
) WITHOUT ROWID;
CREATE INDEX conversations_by_age ON conversations (agent, user, updated);
CREATE INDEX conversations_due ON conversations (agent, due) WHERE due IS NOT NULL;
CREATE TABLE records (
    incarnation TEXT NOT NULL, number INTEGER NOT NULL, shown BLOB, record BLOB NOT NULL,
    PRIMARY KEY (incarnation, number)
);
CREATE TABLE files (
    agent TEXT NOT NULL, user TEXT NOT NULL, conversation TEXT NOT NULL, id TEXT NOT NULL,
    name TEXT NOT NULL, media_type TEXT NOT NULL, size INTEGER NOT NULL,
    unsent_since REAL, data BLOB NOT NULL,
    PRIMARY KEY (agent, user, conversation, id)
);
CREATE INDEX files_unsent ON files (agent, unsent_since) WHERE unsent_since IS NOT NULL;
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""

# Work takes the connection and the arguments of all its waiting jobs, and gives one result each.
Work = Callable[[sqlite3.Connection, list[Any]], list[Any]]


class _Job(NamedTuple):
    work: Work
    argument: Any
    future: asyncio.Future[Any]


def check_format(connection: sqlite3.Connection, path: str) -> None:
    """Raise `ConfigError` unless this release can read the file."""
    (application,) = connection.execute("PRAGMA application_id").fetchone()
    (version,) = connection.execute("PRAGMA user_version").fetchone()
    if application != _APPLICATION_ID:
        raise ConfigError(f"{path} is not a Backstream store. Give store= a file of its own.")
    check_version(version, path)


def sole_writer(path: str, advice: str) -> contextlib.AbstractContextManager[object]:
    """Take the file's lock now, and hold it to the end of a `with` block."""
    try:
        return filelock.FileLock(f"{path}.lock", blocking=False, thread_local=False).acquire()
    except filelock.Timeout:
        raise ConfigError(f"Another process is writing to {path}. {advice}") from None
    except OSError as error:
        raise ConfigError(f"Cannot open the store {path}: {error}. Check store=.") from error


class SQLiteFile:
    def __init__(self, path: str) -> None:
        """Blocks. Raises `ConfigError` if another process writes to the file."""
        self.path = path
        path = MEMORY if path == _SCRATCH else path
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        try:
            with contextlib.ExitStack() as resources:
                if path != MEMORY:
                    resources.enter_context(sole_writer(path, _USE_POSTGRES))
                    if not os.path.exists(path):  # The journal is private, also on this machine.
                        os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
                connection = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
                resources.callback(connection.close)
                self._prepare(connection)
                owned = resources.pop_all()
        except (OSError, sqlite3.Error) as error:
            raise ConfigError(f"Cannot open the store {path}: {error}. Check store=.") from error
        self._thread = threading.Thread(
            target=self._serve, args=(connection, owned), name="backstream-sqlite", daemon=True
        )
        self._thread.start()

    def _prepare(self, connection: sqlite3.Connection) -> None:
        if connection.execute("SELECT count(*) FROM sqlite_master").fetchone() == (0,):
            connection.executescript(_SCHEMA)
        check_format(connection, self.path)
        connection.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;"
            " PRAGMA secure_delete = ON;"
        )

    def submit(self, work: Work, argument: Any) -> asyncio.Future[Any]:
        """Jobs that wait for the same work are done together, which makes a group commit."""
        future = asyncio.get_running_loop().create_future()
        self._jobs.put(_Job(work, argument, future))
        return future

    def close(self) -> None:
        """Blocks until the waiting jobs are done."""
        self._jobs.put(None)
        self._thread.join()

    def _serve(self, connection: sqlite3.Connection, resources: contextlib.ExitStack) -> None:
        with resources:
            while self._serve_waiting(connection):
                pass

    def _serve_waiting(self, connection: sqlite3.Connection) -> bool:
        jobs = [self._jobs.get()]
        while not self._jobs.empty():
            jobs.append(self._jobs.get())
        groups: dict[Work, list[_Job]] = defaultdict(list)
        for job in filter(None, jobs):
            groups[job.work].append(job)
        for work, group in groups.items():
            try:
                results = work(connection, [job.argument for job in group])
            except Exception as error:
                results = [StoreError(f"SQLite failed: {error}") for _ in group]
            _deliver(group, results)
        return None not in jobs


def _deliver(jobs: list[_Job], results: list[Any]) -> None:
    by_loop = defaultdict(list)
    for job, result in zip(jobs, results, strict=True):
        by_loop[job.future.get_loop()].append((job.future, result))
    for loop, outcomes in by_loop.items():
        with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody waits.
            loop.call_soon_threadsafe(_settle, outcomes)


def _settle(outcomes: list[tuple[asyncio.Future[Any], Any]]) -> None:
    for future, result in outcomes:
        if future.cancelled():
            continue
        if isinstance(result, Exception):
            future.set_exception(result)
        else:
            future.set_result(result)
