"""A node among others: its heartbeat, and what it hears and tells through NOTIFY."""

import asyncio
import base64
import contextlib
import contextvars
import logging
import time
from collections import defaultdict
from datetime import timedelta
from typing import Any

import asyncpg
import msgspec

from backstream.errors import ConfigError, StoreError
from backstream.store.base import Key, Listener
from backstream.store.postgres_link import FAILURES, Address, Link, failure, prepare

log = logging.getLogger(__name__)

_PIECE = 7900  # A notification holds fewer than 8000 bytes.
_GATHER_S = 0.005  # Each NOTIFY takes a lock on the whole cluster, so text goes in batches.


class Peers:
    _db: asyncpg.Connection
    _channel: str

    def __init__(self, address: Address, node: str, listener: Listener) -> None:
        self._address = address
        self._node = node
        self._listener = listener
        self._sender = Link(address, node)
        self._outbox: dict[str, list[bytes]] = defaultdict(list)
        self._pieces: list[str] = []
        self._sending: asyncio.Task[None] | None = None
        self._beating: asyncio.Task[None] | None = None
        self._dropped = asyncio.Event()
        self._beaten = 0.0

    async def join(self) -> None:
        await self._address.check_sessions()
        await self._connect()
        try:
            await self._beat()
        except BaseException:
            self._db.terminate()
            raise
        self._beating = asyncio.create_task(self._beat_forever(), context=contextvars.Context())

    async def leave(self) -> None:
        beating, self._beating = self._beating, None
        if not beating:
            return
        beating.cancel()
        await asyncio.wait(filter(None, [beating, self._sending]))
        self._db.terminate()
        with contextlib.suppress(*FAILURES):  # Then the lease runs out instead.
            async with asyncio.timeout(self._address.lease_s / 2):
                await self._sender.run(_resign, [self._node])
        self._sender.close()

    def check(self) -> None:
        """The heartbeat is a write, so health checks cost the database nothing."""
        if self._db.is_closed() or time.monotonic() - self._beaten > self._address.lease_s / 2:
            raise StoreError("PostgreSQL is not taking this node's heartbeat.")

    # The heartbeat shares the listening connection, so a node that is alive can also hear.

    async def _connect(self) -> None:
        db = await self._address.connect(self._node)
        try:
            self._channel, self._pieces = await prepare(db, create=True), []
            await db.add_listener(self._channel, self._on_change)
            await db.add_listener(f"{self._channel}_{self._node}", self._on_piece)
        except BaseException:
            db.terminate()
            raise
        self._db = db
        self._dropped = dropped = asyncio.Event()
        db.add_termination_listener(lambda _: dropped.set())

    async def _beat(self) -> bool:
        lease, first = timedelta(seconds=self._address.lease_s), not self._beaten
        alive: bool = await self._db.fetchval("SELECT beat($1, $2, $3)", self._node, lease, first)
        self._beaten = time.monotonic()
        return alive

    async def _beat_forever(self) -> None:
        lease_s, failing = self._address.lease_s, False
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(lease_s / 10):
                    await self._dropped.wait()
            try:
                async with asyncio.timeout(lease_s):
                    if deaf := self._db.is_closed():
                        await self._connect()
                    alive = await self._beat()
            except (*FAILURES, ConfigError) as error:
                self._db.terminate()
                if failing:
                    await asyncio.sleep(lease_s / 40)
                else:
                    log.warning("Lost touch with the store, and trying again. %s", failure(error))
                failing = True
                continue
            if not alive:
                log.warning("This node was silent for too long. Others may have taken its turns.")
            elif failing:
                log.warning("Back in touch with the store.")
            failing = False
            if deaf or not alive:
                self._listener.missed()

    # Notifications

    def _on_change(self, _db: object, _pid: int, _channel: str, payload: Any) -> None:
        node, *key = msgspec.json.decode(payload)
        if node == self._node:
            return
        if None in key:
            self._listener.missed()
        else:
            self._listener.changed(Key(*key))

    def _on_piece(self, _db: object, _pid: int, _channel: str, payload: Any) -> None:
        to_come, _, piece = payload.partition(" ")
        self._pieces.append(piece)
        if to_come == "0":
            whole, self._pieces = "".join(self._pieces), []
            for message in msgspec.msgpack.decode(base64.b64decode(whole)):
                asyncio.get_running_loop().call_soon(self._listener.received, message)

    def tell(self, node: str, payload: bytes) -> None:
        if self._beating:
            self._outbox[node].append(payload)
            if not self._sending or self._sending.done():
                self._sending = asyncio.create_task(self._send(), context=contextvars.Context())

    async def _send(self) -> None:
        while self._outbox:
            outbox, self._outbox = self._outbox, defaultdict(list)
            with contextlib.suppress(*FAILURES):  # A repeat might arrive twice.
                await self._sender.run(self._notify, list(outbox.items()))
            await asyncio.sleep(_GATHER_S)

    async def _notify(self, db: asyncpg.Connection, mail: list[Any]) -> list[Any]:
        """One transaction's notifications arrive together or not at all.

        The countdown marks the last piece, and keeps PostgreSQL from merging equal ones.
        """
        channels, pieces = [], []
        for node, messages in mail:
            whole = base64.b64encode(msgspec.msgpack.encode(messages)).decode()
            starts = range(0, len(whole), _PIECE)
            for done, start in enumerate(starts, 1):
                channels.append(f"{self._channel}_{node}")
                pieces.append(f"{len(starts) - done} {whole[start : start + _PIECE]}")
        query = "SELECT count(pg_notify(c, p)) FROM unnest($1::text[], $2::text[]) AS mail (c, p)"
        return await db.fetch(query, channels, pieces)


async def _resign(db: asyncpg.Connection, nodes: list[Any]) -> list[Any]:
    return await db.fetch("DELETE FROM nodes WHERE id = ANY ($1)", nodes)
