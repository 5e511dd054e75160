"""What tools and hooks know of the turn that they run in."""

from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, overload

from typing_extensions import TypeVar

from backstream.errors import ConfigError
from backstream.events import Attachment

Deps = TypeVar("Deps", default=Any)
T = TypeVar("T")


@dataclass(frozen=True)
class Message:
    """The message that began a turn. All of it comes from the client, and is untrusted."""

    id: str = ""
    text: str = ""
    context: dict[str, Any] = field(default_factory=dict)
    attachments: tuple[Attachment, ...] = ()


class Channel(Protocol):
    """A running call's way to the person."""

    @property
    def stopping(self) -> bool: ...

    def progress(self, text: str) -> None: ...

    def show(self, name: str, data: Any) -> None: ...

    async def ask(self, question: str, answer_type: Any) -> Any: ...


@dataclass(frozen=True)
class Context(Generic[Deps]):
    """It holds no connection, since a turn that is recovered after a crash has none.

    To test a tool on its own, make one: `Context(user="ada", conversation="c", deps=deps)`.
    """

    user: str
    conversation: str
    deps: Deps
    message: Message = field(default_factory=Message)
    call_id: str = ""  # The same when a call runs again. Empty outside a call.
    channel: Channel | None = field(default=None, repr=False)

    @property
    def stopping(self) -> bool:
        """Whether the turn is being stopped, so that a long tool can end early."""
        return self.channel is not None and self.channel.stopping

    def progress(self, text: str) -> None:
        """Publish a note under the call's status line. Safe to call from any thread."""
        if self.channel:
            self.channel.progress(text)

    def show(self, name: str, data: Any) -> None:
        """Publish a card. Safe to call from any thread."""
        if self.channel:
            self.channel.show(name, data)

    @overload
    async def ask(self, question: str) -> str: ...
    @overload
    async def ask(self, question: str, answer_type: type[T]) -> T: ...
    @overload
    async def ask(self, question: str, answer_type: Any) -> Any: ...
    async def ask(self, question: str, answer_type: Any = str) -> Any:
        """Ask the person, and wait for an answer of that type. The tool's timeout is paused.

        Raises `ToolError` if the person declines or stops the turn, or the question expires.
        """
        if self.channel is None:
            raise ConfigError("ctx.ask works only inside a tool that an agent runs.")
        return await self.channel.ask(question, answer_type)
