"""An agent on a store: what every interface talks to."""

import asyncio
import contextlib
import contextvars
import functools
import logging
import re
import time
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakValueDictionary

from backstream import files, threads
from backstream.conversation.conversation import Conversation
from backstream.conversation.host import DepsFunction, Host, Setup
from backstream.conversation.node import Node
from backstream.conversation.resources import Resources, Seat
from backstream.errors import Refused, StoreError
from backstream.events import Attachment
from backstream.store import canonical
from backstream.store.base import Key

log = logging.getLogger(__name__)

_ID = re.compile(r"[A-Za-z0-9_-]{1,128}")
_USER = re.compile(r"[^\0\ud800-\udfff]{1,512}")
_EXPIRE_EVERY_S = 600
_TOGETHER_S = 0.3


def is_user(user: object) -> bool:
    """Whether every store can keep this id, and keep it apart from all others."""
    return isinstance(user, str) and _USER.fullmatch(user) is not None


@dataclass(eq=False, kw_only=True)
class Service(Host):
    seat: Seat
    node: Node
    resources: Resources
    sweeper: asyncio.Task[None] | None = None
    preparing: WeakValueDictionary[str, asyncio.Semaphore] = field(
        default_factory=WeakValueDictionary
    )

    @classmethod
    async def open(
        cls,
        setup: Setup,
        url: str,
        deps: DepsFunction | None,
        *,
        one_user: bool,
        own_deps: bool = False,
        name: str | None = None,
    ) -> "Service":
        """Raises `ConfigError` or `StoreError`."""
        resources, seat = Resources.here(), Seat(canonical(url), name or setup.name, setup)
        node = await resources.join(seat)
        return cls(
            setup=setup,
            deps=deps,
            claude=functools.partial(resources.claude, setup),
            spawn=node.spawn,
            one_user=one_user,
            own_deps=own_deps,
            seat=seat,
            node=node,
            resources=resources,
        )

    def child(self, setup: Setup, deps: Any) -> "Service":
        """A sub-agent's service. Its conversations are kept, and deleted, with its parent's."""

        async def inherited(user: str, conversation: str) -> Any:
            return deps

        claude = functools.partial(self.resources.claude, setup)
        return replace(self, setup=setup, deps=inherited, claude=claude, parent=self)

    def for_others(self) -> Host:
        app = None if self.parent else self.node.apps.get(self.seat.name)
        return app if app and self.own_deps else super().for_others()

    def key(self, user: str, conversation: str) -> Key:
        """Raises `Refused` for an id that no conversation can have."""
        if not isinstance(conversation, str) or not _ID.fullmatch(conversation):
            message = "A conversation id is 1 to 128 letters, digits, hyphens or underscores."
            raise Refused("bad_request", message)
        if not is_user(user):
            raise Refused("bad_request", "A user id is a string of 1 to 512 characters.")
        return Key(self.seat.name, user, conversation)

    def conversation(self, key: Key) -> AbstractContextManager[Conversation]:
        return self.node.conversation(key, self).in_use()

    async def attach(self, key: Key, name: str, data: bytes) -> Attachment:
        """Store a file for a message to come. Raises `Refused` if Claude could not read it."""
        if len(data) > (limit := self.setup.limits.max_file_bytes):
            raise Refused("too_large", f"The file is too large: the limit is {limit:,} bytes.")
        # A user's files wait for each other first, so that they never fill the shared queue.
        turn = self.preparing.setdefault(key.user, asyncio.Semaphore(2 if self.one_user else 1))
        async with turn, self.resources.preparing_files:
            prepared: tuple[Attachment, bytes] = await threads.call_to_end(
                files.prepare, name, data
            )
        await self.node.store.put_file(key, *prepared)
        return prepared[0]

    async def delete(self, user: str, conversation: str | None) -> None:
        """Remove one conversation, or all of a user's. A turn that is running ends."""
        await self._forget(await self.node.store.delete(self.seat.name, user, conversation))

    async def _forget(self, keys: list[Key]) -> None:
        for key in keys:
            if conversation := self.node.conversations.get(key):
                await conversation.refresh()

    def start_sweeping(self, retention_s: float | None) -> None:
        """Pick up unfinished turns, now and from now on, with nobody connected."""
        self.node.apps[self.seat.name] = self
        # Without the context variables of whoever happened to connect first.
        self.sweeper = contextvars.Context().run(self.spawn, self._sweep_forever(retention_s))

    async def _sweep_forever(self, retention_s: float | None) -> None:
        store, name, expired = self.node.store, self.seat.name, 0.0
        while True:
            try:
                self._tend()
                await self._resume(await store.due(name, time.time()))
                if time.time() - expired > min(_EXPIRE_EVERY_S, retention_s or _EXPIRE_EVERY_S):
                    expired = time.time()
                    before = expired - retention_s if retention_s else None
                    await self._forget(await store.expire(name, before))
            except StoreError as error:
                log.warning("The store failed: %s", error)
            except Exception:  # Without the sweep, nothing would recover or expire again.
                log.exception("A sweep failed")
            await asyncio.sleep(self.setup.limits.sweep_s)

    def _tend(self) -> None:
        """A function of its own, so that the endless sweep holds on to no conversation."""
        for conversation in self._mine():
            conversation.tend()

    async def _resume(self, due: list[Key]) -> None:
        async def resume(key: Key) -> None:
            try:
                with self.conversation(key) as conversation, contextlib.suppress(Refused):
                    await conversation.submit(None, self)
            except Exception:  # One journal that cannot be read must not stop the others.
                log.exception("Could not pick up %r", key)

        busy = {each.key for each in self.node.conversations.values() if each.worker}
        room = self.setup.limits.max_running_turns - self.setup.slots.used["turns"]
        await asyncio.gather(*map(resume, [key for key in due if key not in busy][: max(room, 0)]))

    def _mine(self) -> list[Conversation]:
        conversations = self.node.conversations.values()
        return [each for each in conversations if each.key.agent == self.seat.name]

    async def drain(self) -> None:
        """Let turns finish, or hand them over: to another node at once, or to the next start."""
        limits = self.setup.limits
        if self.phase != "serving":
            return
        self.phase = "draining"
        if self.sweeper:
            self.sweeper.cancel()
            await asyncio.wait([self.sweeper])
        with contextlib.suppress(StoreError):
            if not await self._has_successor():
                await self._wait_for_turns(limits.drain_s)
        self.phase = "leaving"
        for conversation in self._mine():
            if conversation.host.root is self:
                conversation.interrupt()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(limits.drain_tools_s):
                await self._wait_for_turns(None)
                for conversation in self._mine():
                    await conversation.hooks.settled()

    async def _has_successor(self) -> bool:
        """Asking also retires this node. It asks twice, since nodes are often stopped together."""
        if not await self.node.store.has_successor(self.seat.name):
            return False
        await self._wait_for_turns(_TOGETHER_S)
        return await self.node.store.has_successor(self.seat.name)

    async def _wait_for_turns(self, timeout_s: float | None) -> None:
        workers = [each.worker for each in self._mine() if each.worker and each.host.root is self]
        if workers:
            await asyncio.wait(workers, timeout=timeout_s)

    def leave(self) -> None:
        if self.node.apps.get(self.seat.name) is self:
            del self.node.apps[self.seat.name]
        self.resources.leave(self.seat)
