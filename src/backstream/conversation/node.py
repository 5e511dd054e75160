"""A node: one event loop's place on one store, and the conversations it has in memory."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

from backstream.conversation.conversation import Conversation
from backstream.conversation.host import Host
from backstream.conversation.relay import Relay
from backstream.store import open_store
from backstream.store.base import Key, Store

T = TypeVar("T")


class Node:
    store: Store
    _relay: Relay

    def __init__(self) -> None:
        self.conversations: dict[Key, Conversation] = {}
        self.apps: dict[str, Host] = {}  # By agent: who serves clients here.
        self.tasks: set[asyncio.Task[Any]] = set()

    @classmethod
    async def open(cls, url: str) -> "Node":
        node = cls()
        node.store = await open_store(url, node)
        node._relay = Relay(node.store, node.conversations.get, node.spawn)
        return node

    def conversation(self, key: Key, host: Host) -> Conversation:
        """Enter its `in_use` at once: an unused conversation is forgotten."""
        if key not in self.conversations:
            self.conversations[key] = Conversation(key, self.store, self._relay, host, self._forget)
        return self.conversations[key]

    def _forget(self, conversation: Conversation) -> None:
        if self.conversations.get(conversation.key) is conversation:
            del self.conversations[conversation.key]

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)
        return task

    async def close(self) -> None:
        """End all work here, as a crash would."""
        for _ in range(3):  # Cancelling one task can start another, and a thread's ignores one.
            if self.tasks:
                for task in self.tasks:
                    task.cancel()
                await asyncio.wait(self.tasks, timeout=0.2)
        await self.store.close()

    def changed(self, key: Key) -> None:
        if conversation := self.conversations.get(key):
            conversation.refresh_soon()

    def received(self, payload: bytes) -> None:
        self._relay.receive(payload)

    def missed(self) -> None:
        for conversation in list(self.conversations.values()):
            conversation.refresh_soon(distrust_mirror=True)
