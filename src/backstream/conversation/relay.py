"""Between nodes: commands go to the node that holds a conversation, and its events come back.

Any message may be lost. A command is resent until it is answered, and a stream of events with a
gap is thrown away and asked for again, so none of this needs to be durable.
"""

import asyncio
import contextlib
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import msgspec

from backstream import events as e
from backstream.commands import Command
from backstream.conversation.feed import Deleted, Feed, Viewer
from backstream.conversation.host import Spawn
from backstream.errors import Code, Refused, StoreError
from backstream.store.base import Key, Store

_RESEND_S = 1
_REMEMBER_S = 120


class _Message(msgspec.Struct, tag=True):
    token: str


class _Forward(_Message):
    sender: str
    key: Key
    command: Command
    own_deps: bool


class _Reply(_Message):
    handled: bool
    refusal: tuple[Code, str] | None = None


class _Watch(_Message):
    sender: str
    key: Key
    after: str | None


class _Events(_Message):
    sender: str
    number: int
    events: list[e.Event] | None  # None ends the stream.


class _Unwatch(_Message):
    pass


_decode = msgspec.json.Decoder(_Forward | _Reply | _Watch | _Events | _Unwatch).decode


class Holder(Protocol):
    """A conversation, as other nodes use it."""

    async def obey(self, command: Command, own_deps: bool) -> bool: ...

    async def lend_viewer(self, after: str | None) -> Viewer | None: ...


@dataclass(eq=False)
class Mirror:
    """Feeds a conversation here with the events of its holder.

    The token is new for each request, so what a former holder still sends is dropped.
    """

    token: str
    holder: str
    feed: Feed
    on_end: Callable[[], None]
    heard: int = 0


class Relay:
    def __init__(
        self,
        store: Store,
        find: Callable[[Key], Holder | None],
        spawn: Spawn,
    ) -> None:
        self._store = store
        self._find = find
        self._spawn = spawn
        self._mirrors: dict[str, Mirror] = {}
        self._awaited: dict[str, asyncio.Future[_Reply]] = {}
        self._obeyed: dict[str, asyncio.Task[_Reply]] = {}
        self._streams: dict[str, asyncio.Task[None]] = {}

    async def forward(
        self, holder: str, key: Key, command: Command, own_deps: bool, token: str
    ) -> bool:
        """Whether the holder obeyed. Use one token for all tries. Raises its `Refused`."""
        answer = self._awaited[token] = asyncio.get_running_loop().create_future()
        self._tell(holder, _Forward(token, self._store.node, key, command, own_deps))
        try:
            await asyncio.wait([answer], timeout=_RESEND_S)
        finally:
            del self._awaited[token]
        if answer.done() and (refusal := answer.result().refusal):
            raise Refused(*refusal)
        return answer.done() and answer.result().handled

    def mirror(self, holder: str, feed: Feed, on_end: Callable[[], None]) -> Mirror:
        mirror = Mirror(secrets.token_hex(8), holder, feed, on_end)
        self._mirrors[mirror.token] = mirror
        self._tell(holder, _Watch(mirror.token, self._store.node, feed.key, feed.cursor))
        return mirror

    def stop(self, mirror: Mirror) -> None:
        if self._mirrors.pop(mirror.token, None):
            self._tell(mirror.holder, _Unwatch(mirror.token))

    def receive(self, payload: bytes) -> None:
        match message := _decode(payload):
            case _Forward():
                self._spawn(self._answer(message))
            case _Reply():
                if (answer := self._awaited.get(message.token)) and not answer.done():
                    answer.set_result(message)
            case _Watch():
                self._streams[message.token] = task = self._spawn(self._stream(message))
                task.add_done_callback(lambda _: self._streams.pop(message.token))
            case _Unwatch():
                if stream := self._streams.get(message.token):
                    stream.cancel()
            case _Events():
                self._hear(message)

    def _hear(self, message: _Events) -> None:
        mirror = self._mirrors.get(message.token)
        if mirror is None:
            self._tell(message.sender, _Unwatch(message.token))
        elif message.events is None or message.number != mirror.heard:
            self.stop(mirror)
            mirror.on_end()
        else:
            mirror.heard += 1
            mirror.feed.publish(*(each for each in message.events if each.type != "synced"))

    async def _stream(self, watch: _Watch) -> None:
        conversation, number = self._find(watch.key), 0
        with contextlib.suppress(Deleted, StoreError):
            if conversation and (viewer := await conversation.lend_viewer(watch.after)):
                with contextlib.closing(viewer):
                    async for events in viewer.batches():
                        self._tell(
                            watch.sender, _Events(watch.token, self._store.node, number, events)
                        )
                        number += 1
        self._tell(watch.sender, _Events(watch.token, self._store.node, number, None))

    async def _answer(self, forward: _Forward) -> None:
        token = forward.token
        if token not in self._obeyed:  # A resent Stop must not stop the next turn too.
            self._obeyed[token] = self._spawn(self._obey(forward))
            asyncio.get_running_loop().call_later(_REMEMBER_S, self._obeyed.pop, token, None)
        reply = await asyncio.shield(self._obeyed[token])
        if not reply.handled:
            self._obeyed.pop(token, None)
        self._tell(forward.sender, reply)

    async def _obey(self, forward: _Forward) -> _Reply:
        conversation = self._find(forward.key)
        try:
            handled = conversation is not None and await conversation.obey(
                forward.command, forward.own_deps
            )
        except Refused as refusal:
            return _Reply(forward.token, True, (refusal.code, refusal.message))
        return _Reply(forward.token, handled)

    def _tell(self, node: str, message: _Message) -> None:
        self._store.tell(node, msgspec.json.encode(message))
