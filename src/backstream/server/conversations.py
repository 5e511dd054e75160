"""`app.conversations`: stored conversations, for the application's own code."""

import secrets
from typing import Any

import msgspec

from backstream import plain
from backstream.commands import Prompt
from backstream.conversation.journal import title_from
from backstream.errors import Refused
from backstream.server.backend import Backend
from backstream.server.visit import replay
from backstream.store.base import Summary
from backstream.transcript import Transcript

_Summaries = list[Summary]  # Inside the class, `list` is a method.


class Conversations:
    """Each method raises `Refused` for bad arguments, and `StoreError` if the store fails."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    async def list(self, user: str, *, before: float | None = None, limit: int = 100) -> _Summaries:
        """Last updated first. For the next page, pass the last one's `updated` as `before`."""
        service = await self._backend.service()
        key = service.key(user, "any")
        return await service.node.store.summaries(key.agent, user, before, limit)

    async def export(
        self, user: str, conversation: str, *, private: bool = False
    ) -> dict[str, Any]:
        """What the person sees, ready for `json.dump`. `private` adds the journal."""
        service = await self._backend.service()
        key, store, transcript = service.key(user, conversation), service.node.store, Transcript()
        if (head := await store.head(key)) is None:
            raise Refused("not_found", "There is no such conversation.")
        with service.conversation(key) as found:
            await replay(found, transcript.apply)
        export = {"id": conversation, "transcript": transcript.items}
        if private:
            records = await store.records(key, head.length)
            export["journal"] = [msgspec.Raw(record) for record in records]  # type: ignore[misc]
        data: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(export))
        return data

    async def rename(self, user: str, conversation: str, title: str) -> None:
        service = await self._backend.service()
        if not (title := title_from(plain.clean(title))):
            raise Refused("bad_request", "The title is empty.")
        if not await service.node.store.rename(service.key(user, conversation), title):
            raise Refused("not_found", "There is no such conversation.")

    async def delete(self, user: str, conversation: str) -> None:
        """Remove it with its files. A turn that is running ends."""
        service = await self._backend.service()
        await service.delete(user, service.key(user, conversation).conversation)

    async def delete_user(self, user: str) -> None:
        """Remove all that this agent keeps of a user."""
        service = await self._backend.service()
        await service.delete(service.key(user, "any").user, None)

    async def send(
        self, user: str, conversation: str, text: str, *, label: str = "", id: object = None
    ) -> None:
        """Start a turn, or queue one. Returns once the message is stored.

        Claude reads `text`, and the person sees only `label`. A repeated `id` has no second effect.
        """
        service = await self._backend.service()
        id = secrets.token_hex(8) if id is None else str(id)
        fields = {"id": plain.clean(id), "text": plain.clean(text), "label": plain.clean(label)}
        prompt = plain.parse(fields, Prompt)
        with service.conversation(service.key(user, conversation)) as found:
            await found.submit(prompt, service)
