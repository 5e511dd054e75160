"""A conversation in memory: it takes commands, runs their turns, and stays in step with the store.

A turn belongs to the conversation and never to a socket, so viewers come and go as they like.
"""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import Callable, Coroutine, Hashable, Iterator
from typing import Any

from msgspec.structs import replace

from backstream import commands as c
from backstream import events as e
from backstream import records as r
from backstream.conversation import rules, view
from backstream.conversation.feed import Feed, Viewer, parse_cursor
from backstream.conversation.hooks import HookQueue
from backstream.conversation.host import Host
from backstream.conversation.journal import CANNOT_SAVE, Journal
from backstream.conversation.relay import Mirror, Relay
from backstream.conversation.run import Run
from backstream.conversation.state import State
from backstream.conversation.turn import take_turn
from backstream.errors import Refused, StoreError
from backstream.store.base import Conflict, Head, Key, Store

log = logging.getLogger(__name__)

_FORWARD_S = 45  # Longer than a takeover takes.
_IDLE_S = 120
_LINGER_S = 60
_SHORT_JOURNAL = 20
NOW = "now"


class Conversation:
    def __init__(
        self,
        key: Key,
        store: Store,
        relay: Relay,
        host: Host,
        on_unused: Callable[["Conversation"], None],
    ) -> None:
        self.key = key
        self.host = host  # The last to use it.
        self.feed = Feed(store, key)
        self.journal: Journal | None = None  # Loaded for the first command; viewers need none.
        self.worker: asyncio.Task[None] | None = None
        self.hooks = HookQueue(host.setup.limits.hook_timeout_s, self._spawn)
        self._store = store
        self._relay = relay
        self._on_unused = on_unused
        self._users = 0
        self._lingering: asyncio.TimerHandle | None = None
        self._lock = asyncio.Lock()
        self._head: Head | None = None  # As last read. This node's own writes leave it behind.
        self._stale = True
        self._holder: str | None = None  # Another node.
        self._mirror: Mirror | None = None
        self._lent: list[Viewer] = []
        self._hosts: dict[str, Host] = {}  # Who sent each waiting message, and so runs its turn.
        self._run: Run | None = None

    @contextlib.contextmanager
    def in_use(self) -> Iterator["Conversation"]:
        self._users += 1
        try:
            yield self
        finally:
            self._users -= 1
            self._forget_if_unused()

    def linger(self) -> None:
        """Stay loaded for a while, as under an open socket, if loading again would be costly."""
        if self._lingering:
            self._lingering.cancel()
        elif not (self.journal and (self.journal.length > _SHORT_JOURNAL or self.journal.files)):
            return
        self._lingering = asyncio.get_running_loop().call_later(_LINGER_S, self._stop_lingering)

    def _stop_lingering(self) -> None:
        self._lingering = None
        self._forget_if_unused()

    def _forget_if_unused(self) -> None:
        if not (self._users or self.worker or self._lingering):
            self._stop_mirror()
            self._on_unused(self)

    # Viewers

    async def watch(self, after: str | None, max_backlog: float | None = None) -> Viewer:
        """Follow from a cursor, or from `NOW`. Raises `StoreError`.

        Close the viewer before leaving `in_use`.
        """
        incarnation, position = parse_cursor(after)
        # Another node may have given out that cursor before this one heard of it.
        ahead = incarnation and (
            incarnation != self.feed.incarnation or position > self.feed.position
        )
        if ahead or (self._holder and not self._mirror):
            self._stale = True
        await self._freshen()
        after = self.feed.cursor if after == NOW else after
        viewer = Viewer(self.feed, after, max_backlog or self.host.setup.limits.max_viewer_backlog)
        self._start_mirror()
        return viewer

    async def lend_viewer(self, after: str | None) -> Viewer | None:
        """A viewer for another node. It finishes when this one stops working."""
        with self.in_use():
            viewer = await self.watch(after)
        if self.worker and (viewer.resumed or after is None):
            self._lent.append(viewer)
            return viewer
        viewer.close()
        return None

    async def state(self) -> State:
        """The private state, to read and not to keep. Raises `StoreError`."""
        async with self._lock:
            while not self.worker or not self.journal:
                await self._catch_up()
                if journal := self.journal or await self._load():
                    return journal.state
            return self.journal.state

    @property
    def attended(self) -> bool:
        """Whether some node was working on it, when this one last looked."""
        return bool(self.worker or self._holder)

    # Commands

    async def submit(self, command: c.Command | None, host: Host | None = None) -> None:
        """Obey a command, here or on the node that holds the conversation.

        With none, only pick up unfinished work. Returns once the effect is durable. Raises
        `Refused`. If it is cancelled, the command may or may not take effect.
        """
        token, deadline = secrets.token_hex(8), time.monotonic() + _FORWARD_S
        own_deps = bool(host and host.own_deps)
        try:
            while not await self.obey(command, own_deps, host):
                if command is None:
                    return
                if self._holder:
                    if await self._relay.forward(self._holder, self.key, command, own_deps, token):
                        return
                    await asyncio.sleep(0.02)
                if time.monotonic() > deadline:
                    raise Refused("unavailable", CANNOT_SAVE)
        except Refused as refusal:
            refusal.id = getattr(command, "id", None)
            raise

    async def obey(
        self, command: c.Command | None, own_deps: bool, host: Host | None = None
    ) -> bool:
        """Obey a command on this node. False if another holds the conversation or got in first."""
        with self.in_use():
            try:
                if self.journal and self.journal.failing:
                    raise Refused("unavailable", CANNOT_SAVE)
                async with self._lock:
                    files = await self._files(command)
                    # A new message needs no check: if the journal has moved on, its commit fails.
                    known = self.journal or not self.feed.incarnation
                    trusted = self.worker or (known and isinstance(command, c.Send))
                    if self._stale or self._holder or not trusted:
                        await self._catch_up()
                    if self._holder or not (journal := self.journal or await self._load()):
                        return False
                    limits, now = self.host.setup.limits, time.time()
                    records = (
                        rules.records_for(command, journal.state, files, limits, now)
                        if command
                        else []
                    )
                    self._apply(records, journal, own_deps, host)
                await journal.commit()
            except Conflict:
                return False
            except StoreError as error:
                raise Refused("unavailable", CANNOT_SAVE) from error
        return True

    async def file(self, id: str) -> e.Attachment | None:
        return await self._store.file(self.key, id) if id.isalnum() else None

    async def _files(self, command: c.Command | None) -> list[e.Attachment]:
        ids = dict.fromkeys(getattr(command, "attachments", None) or ())
        if len(ids) > (limit := self.host.setup.limits.max_files_per_message):
            raise Refused("too_large", f"A message can have {limit} files at most.")
        files = [file for id in ids if (file := await self.file(id))]
        if len(files) < len(ids):
            raise Refused("not_found", "An attachment is no longer stored. Please attach it again.")
        return files

    def _apply(
        self, records: list[r.Record], journal: Journal, own_deps: bool, sender: Host | None
    ) -> None:
        host = sender or self.host
        state, limits, now = journal.state, host.setup.limits, time.time()
        if not self.worker:
            if not state.has_work:
                if records and not host.setup.slots.has_room(self._shares(host)):
                    raise Refused("busy", "Too many answers are under way. Please try again soon.")
            elif records or (state.paused_until or 0) <= now:
                too_old = not state.paused_until and now - state.updated > limits.max_recovery_age_s
                records.insert(0, r.Resumed(state.paused_until is None, too_old))
        for record in records:
            if isinstance(record, r.Accepted):
                record = replace(record, own_deps=own_deps)
                self._hosts |= {record.id: sender} if sender else {}
            journal.add(record)
        if records and not self.worker:
            self.host = host
            self.worker = host.spawn(self._work(journal))
            self.worker.add_done_callback(host.setup.slots.take(self._shares(host)))
            self.worker.add_done_callback(self._rest)

    def _shares(self, host: Host) -> dict[Hashable, float]:
        limits = host.setup.limits
        if host.parent:  # A sub-agent is counted as its parent's tool.
            return {}
        total, per_user = limits.max_running_turns, limits.max_running_turns_per_user
        return host.shares("turns", self.key.user, total, per_user)

    # Turns

    async def _work(self, journal: Journal) -> None:
        state = journal.state
        try:
            await journal.commit()  # Only now is the conversation ours.
            while state.has_work and state.paused_until is None:
                if not self.host.takes_turns:
                    journal.add(r.Paused(0))
                elif turn := state.running:
                    self._run = Run(self._host_for(turn.message), journal, turn, self.hooks)
                    self._notice_stop()
                    await take_turn(self._run)
                    if turn.ended:
                        self._hosts.pop(turn.message.id, None)
                    self._run.over.set()
                    self._run = None
                else:
                    journal.add(r.Began(next(iter(state.queue))))
                await journal.commit()
        except Exception as error:
            if not journal.error:
                log.exception("Work on %r failed", self.key)
                journal.abandon(StoreError(repr(error)))
                self._settled()
        self._rest(asyncio.current_task())  # At once, so that no command finds it half gone.

    def _host_for(self, message: r.Accepted) -> Host:
        if sender := self._hosts.get(message.id):
            return sender
        return self.host if message.own_deps else self.host.for_others()

    def _rest(self, worker: asyncio.Task[None] | None) -> None:
        if worker is self.worker:
            if self._run:
                self._run.over.set()
            self.worker = self._run = None
            if self.journal and not self.journal.state.has_work:
                self._hosts.clear()
            while self._lent:
                self._lent.pop().finish()
            self._forget_if_unused()

    async def settled(self, turn: str) -> None:
        """Wait until this node has finished with a turn, and its hooks have run."""
        if self._run and self._run.turn.message.id == turn:
            await self._run.over.wait()
        await self.hooks.settled()

    def interrupt(self) -> None:
        """Make the running turn notice that the node is leaving."""
        if self._run:
            self._run.interrupt()

    def _notice_stop(self) -> None:
        if self._run and self._run.turn.stopping:
            self._run.interrupt()

    def _settled(self) -> None:
        """The journal has committed, or has died."""
        if self.journal and self.journal.error:
            if self.journal.holding and isinstance(self.journal.error, StoreError):
                self.feed.rewind()
                self.feed.publish(e.Error("unavailable", CANNOT_SAVE))
            self._unload()
            self.refresh_soon()
        self._notice_stop()

    def _unload(self) -> None:
        if self.journal:
            self.journal.abandon(Conflict())
        self.journal, self._stale = None, True
        if worker := self.worker:
            if worker is not asyncio.current_task():
                worker.cancel()
            self._rest(worker)

    # Keeping in step with the store

    async def refresh(self) -> None:
        """Learn what other nodes have done. Raises `StoreError`."""
        self._stale = True
        await self._freshen()

    async def _freshen(self) -> None:
        """The lock also waits out a read that someone else began."""
        with self.in_use():
            async with self._lock:
                if self._stale:
                    await self._catch_up()

    def refresh_soon(self, *, distrust_mirror: bool = False) -> None:
        async def refresh() -> None:
            with contextlib.suppress(StoreError):  # It stays stale, so `tend` tries again.
                await self.refresh()

        if distrust_mirror:
            self._stop_mirror()
        self._stale = True
        if self._users or self.worker:
            self._spawn(refresh())

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Start a task that keeps this conversation in memory."""
        self._users += 1
        task = self.host.spawn(work)
        task.add_done_callback(self._leave)
        return task

    def _leave(self, _: object) -> None:
        self._users -= 1
        self._forget_if_unused()

    def tend(self) -> None:
        """Called on a timer: make up for lost notices, and let go of an idle history."""
        if self._lock.locked():
            return
        if self._stale or self._holder:
            self.refresh_soon(distrust_mirror=bool(self._mirror and not self._mirror.heard))
        elif (journal := self.journal) and not (self.worker or journal.writing):
            idle = time.time() - journal.state.updated > _IDLE_S
            self.journal = None if idle else journal

    async def _catch_up(self) -> None:
        try:
            self._head = head = await self._quiet_head()
            self._holder = head.holder if head and head.holder != self._store.node else None
            if journal := self.journal:
                stands = (head.incarnation, head.length) if head else (journal.incarnation, 0)
                if stands != (journal.incarnation, journal.length):
                    self._unload()
                    self._stale = False
            if head and head.due is not None and not (self._holder or self.journal):
                await self._load()  # For its queue.
        except BaseException:
            self._stale = True
            raise
        mirror = self._mirror
        mirrored = (
            mirror and mirror.holder == self._holder and head and head.shown <= self.feed.position
        )
        if not (self.worker or mirrored):
            self._stop_mirror()
            queue = self.journal.state.queue.values() if self.journal else ()
            self.feed.reset(head, [view.queued(message) for message in queue])
            self._start_mirror()

    async def _quiet_head(self) -> Head | None:
        """The head, read while this node wrote nothing, so that the two can be compared."""
        while True:
            journal = self.journal
            length = journal and journal.length
            if journal and journal.writing:
                with contextlib.suppress(Conflict):
                    await journal.changed()
                continue
            self._stale = False  # Before the read, so that a notice during it is not lost.
            head = await self._store.head(self.key)
            if journal is self.journal and not (
                journal and (journal.writing or journal.length != length)
            ):
                return head

    async def _load(self) -> Journal | None:
        head = self._head
        records = await self._store.records(self.key, head.length) if head else []
        if head and len(records) != head.length:  # It has just been deleted.
            self._stale = True
            return None
        limits = self.host.setup.limits
        self.journal = Journal(self.feed, head, records, limits, self._spawn, self._settled)
        return self.journal

    def _start_mirror(self) -> None:
        if self._holder and self.feed.viewers and not self._mirror:
            self._mirror = self._relay.mirror(self._holder, self.feed, self._mirror_ended)

    def _mirror_ended(self) -> None:
        heard, self._mirror = self._mirror and self._mirror.heard, None
        # A holder that had nothing to say is about to be replaced. Don't ask it in a tight loop.
        asyncio.get_running_loop().call_later(0 if heard else 0.02, self.refresh_soon)

    def _stop_mirror(self) -> None:
        if self._mirror:
            self._relay.stop(self._mirror)
            self._mirror = None
