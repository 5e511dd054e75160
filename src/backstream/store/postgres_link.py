"""Connections to PostgreSQL: opening them, preparing the schema, and sharing them between jobs."""

import asyncio
import contextlib
import contextvars
import math
import re
import secrets
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from importlib import resources
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlencode

import asyncpg

from backstream.errors import ConfigError, StoreError
from backstream.store.base import check_version

_DEFAULT_LEASE_S = 10
_TIMEOUT_S = 15
_MAX_BATCH = 500

# These are statements and not startup parameters, which a pooler would refuse.
_SETTINGS = f"""
SET search_path = backstream;
SET default_transaction_isolation = 'read committed';
SET statement_timeout = '{_TIMEOUT_S}s';
SET idle_in_transaction_session_timeout = '{_TIMEOUT_S}s';
SET jit = off;
-- A plan that was made while a table was small is kept as it grows.
SET enable_seqscan = off;
SET plan_cache_mode = force_generic_plan;
SELECT set_config('synchronous_commit', 'on', false)
WHERE current_setting('synchronous_commit') = 'off';
"""

# One message is one transaction. The schema may have been made for a role that cannot make one.
_BEFORE_SCHEMA = """
SELECT pg_advisory_xact_lock(hashtext('backstream schema'));
DO $$ BEGIN
    IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = 'backstream') THEN
        CREATE SCHEMA backstream;
    END IF;
END $$;
"""

FAILURES = (asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError, OSError)
# The fault is in the job, so a repeat cannot help.
_BAD_JOB = (asyncpg.DataError, asyncpg.ProgramLimitExceededError)
_BAD_SETUP = (
    asyncpg.InvalidAuthorizationSpecificationError,
    asyncpg.InvalidCatalogNameError,
    asyncpg.SyntaxOrAccessError,
)
_POOLED = (
    "PostgreSQL's notifications do not arrive. Connect directly, or through a pooler in session"
    " mode: one in transaction mode drops them."
)
_BAD_URL = (
    "Cannot read the store's URL. Write postgresql://USER:PASSWORD@HOST:PORT/DATABASE, and"
    " percent-encode any of @ / ? # [ ] in the password. Options such as sslmode are libpq's."
)


class Address:
    """A store's URL. No error quotes any part of it, since it may hold a password."""

    def __init__(self, url: str) -> None:
        if not re.fullmatch(r"\w+://([^@/?#]*@)?[^@?#]*(\?[^#]*)?", url.strip()):
            raise ConfigError(_BAD_URL)
        base, _, query = url.strip().partition("?")
        options = dict(parse_qsl(query))
        try:
            self.lease_s = float(options.pop("lease_s", _DEFAULT_LEASE_S))
        except ValueError:
            self.lease_s = math.nan
        if not 0 < self.lease_s <= 3600:
            raise ConfigError("lease_s in the store's URL must be above 0 and at most 3600.")
        self._dsn = f"{base}?{urlencode(options)}"

    async def connect(self, name: str) -> asyncpg.Connection:
        db = await self._dial(server_settings={"application_name": f"backstream {name}"})
        try:
            await db.execute(_SETTINGS, timeout=_TIMEOUT_S)
        except BaseException:
            db.terminate()
            raise
        return db

    async def check_sessions(self) -> None:
        """Call this first. A transaction pooler would lose every Stop sent to another node, and
        hand our settings to the application's own queries."""
        channel, heard = f"backstream_{secrets.token_hex(8)}", asyncio.Event()
        with contextlib.ExitStack() as stack:
            stack.callback((listener := await self._dial(statement_cache_size=0)).terminate)
            stack.callback((speaker := await self._dial()).terminate)
            async with asyncio.timeout(_TIMEOUT_S):
                await listener.add_listener(channel, lambda *_: heard.set())
                await speaker.execute(f"NOTIFY {channel}")
            try:
                await asyncio.wait_for(heard.wait(), self.lease_s / 2)
            except TimeoutError:
                raise ConfigError(_POOLED) from None

    async def _dial(self, **options: Any) -> asyncpg.Connection:
        try:
            db: asyncpg.Connection = await asyncpg.connect(self._dsn, timeout=_TIMEOUT_S, **options)
        except (ValueError, OverflowError) as error:
            if isinstance(error, OSError):  # A certificate that fails is both.
                raise
            raise ConfigError(_BAD_URL) from None
        return db


def failure(error: BaseException) -> StoreError:
    # Only the first line: the details that follow may quote a row.
    return StoreError(f"PostgreSQL failed: {(str(error) or 'no answer in time').splitlines()[0]}")


@contextlib.contextmanager
def opening() -> Iterator[None]:
    """Sort the driver's errors by who must act."""
    try:
        yield
    except _BAD_SETUP as error:
        raise ConfigError(f"{failure(error)}. Check the store's URL and its role.") from None
    except FAILURES as error:
        raise failure(error) from None


async def prepare(db: asyncpg.Connection, *, create: bool) -> str:
    """Make sure that the database holds a store this release can use. Returns its channel."""
    if (encoding := db.get_settings().server_encoding) not in ("UTF8", "SQL_ASCII"):
        raise ConfigError(f"The database's encoding is {encoding}. Create it with ENCODING 'UTF8'.")
    exists = "SELECT true FROM pg_tables WHERE (schemaname, tablename) = ('backstream', 'format')"
    if not await db.fetchval(exists):
        if not create:
            raise ConfigError("That database holds no Backstream store. Check the URL.")
        schema = resources.files(__package__).joinpath("postgres.sql").read_text()
        with contextlib.suppress(asyncpg.DuplicateTableError):  # Another node got there first.
            await db.execute(_BEFORE_SCHEMA + schema)
    [(version, channel)] = await db.fetch("SELECT version, channel FROM backstream.format")
    check_version(version, "The PostgreSQL store")
    return str(channel)


@contextlib.asynccontextmanager
async def visiting(url: str, *, create: bool) -> AsyncIterator[asyncpg.Connection]:
    """A connection for an operator's command, which is no node and may take its time."""
    with opening():
        address = Address(url)
        await address.check_sessions()
        db = await address.connect("command")
        try:
            await prepare(db, create=create)
            await db.execute("SET statement_timeout = 0; RESET enable_seqscan")
            yield db
        finally:
            db.terminate()


class Link:
    """One connection, opened when it is needed and dropped at any failure."""

    def __init__(self, address: Address, node: str) -> None:
        self._address = address
        self._node = node
        self._db: asyncpg.Connection | None = None

    async def run(self, work: "Work", arguments: list[Any]) -> list[Any]:
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                if not self._db or self._db.is_closed():
                    self._db = await self._address.connect(self._node)
                return await work(self._db, arguments)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self._db:
            self._db.terminate()
            self._db = None


# Work takes a connection and the arguments of a batch of jobs, and gives one result for each.
Work = Callable[[asyncpg.Connection, list[Any]], Awaitable[list[Any]]]


class _Job(NamedTuple):
    argument: Any
    future: asyncio.Future[Any]
    deadline: float


class Lane:
    """A queue of jobs that are safe to repeat, and connections of its own to do them on.

    With one connection, the jobs that wait are done together and in order, which makes a group
    commit. With more, each is done alone. A job waits out an outage as short as a restart.
    """

    def __init__(self, address: Address, node: str, work: Work, connections: int = 1) -> None:
        self._work = work
        self._patience_s = address.lease_s / 2
        self._batch = _MAX_BATCH if connections == 1 else 1
        self._idle = [Link(address, node) for _ in range(connections)]
        self._jobs: deque[_Job] = deque()
        self._tasks: set[asyncio.Task[None]] = set()
        self._closed = False
        self._failing_until = 0.0

    def check(self) -> None:
        """A failure is forgotten in time, or a node that gets no more work would stay unhealthy."""
        if time.monotonic() < self._failing_until:
            raise StoreError("PostgreSQL is failing this node's work.")

    def submit(self, argument: Any) -> asyncio.Future[Any]:
        """Cancelling the future stops the wait, and not the job."""
        if self._closed:
            raise StoreError("The store is closed.")
        future = asyncio.get_running_loop().create_future()
        self._jobs.append(_Job(argument, future, time.monotonic() + self._patience_s))
        if self._idle:
            link = self._idle.pop()
            task = asyncio.create_task(self._serve(link), context=contextvars.Context())
            self._tasks.add(task)
            task.add_done_callback(lambda _: self._ended(task, link))
        return future

    async def close(self) -> None:
        """Finish the jobs under way."""
        self._closed = True
        if self._tasks:
            await asyncio.wait(self._tasks)
        for link in self._idle:
            link.close()

    def _ended(self, task: asyncio.Task[None], link: Link) -> None:
        self._tasks.discard(task)
        if task.cancelled():  # The loop is ending, perhaps before the task could start.
            self._idle.append(link)
            while self._jobs:
                self._jobs.pop().future.cancel()

    async def _serve(self, link: Link) -> None:
        while self._jobs:
            jobs = [self._jobs.popleft() for _ in range(min(len(self._jobs), self._batch))]
            try:
                for job, result in zip(jobs, await self._results(link, jobs), strict=True):
                    if job.future.done():
                        continue
                    if isinstance(result, Exception):
                        job.future.set_exception(result)
                    else:
                        job.future.set_result(result)
            finally:
                for job in jobs:
                    job.future.cancel()
        self._idle.append(link)

    async def _results(self, link: Link, jobs: list[_Job]) -> list[Any]:
        pause = 0.0
        while True:
            try:
                results = await link.run(self._work, [job.argument for job in jobs])
                self._failing_until = 0
                return results
            except _BAD_JOB as error:
                if len(jobs) == 1:
                    return [failure(error)]
                return [(await self._results(link, [job]))[0] for job in jobs]  # Spare the rest.
            except Exception as error:
                # The first repeat is free: the connection may have died long ago.
                if pause and (self._closed or time.monotonic() > jobs[-1].deadline):
                    self._failing_until = time.monotonic() + self._patience_s
                    return [failure(error) for _ in jobs]
            await asyncio.sleep(pause)
            pause = min(2 * pause + 0.01, 0.25)
