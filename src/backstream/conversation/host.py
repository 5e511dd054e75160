"""What a turn is given to work with: an agent's settings, and the place where it runs."""

import asyncio
import secrets
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

from backstream.conversation.hooks import Hook, HookName
from backstream.limits import Limits
from backstream.tools.tool import Tool, Toolset

if TYPE_CHECKING:
    from backstream.claude.client import Claude

DepsFunction = Callable[[str, str], Any]
Spawn = Callable[[Coroutine[Any, Any, Any]], asyncio.Task[Any]]


class Slots:
    """Counts what is in use, under several limits at once."""

    def __init__(self) -> None:
        self.used = Counter[Hashable]()

    @staticmethod
    def shares(what: str, user: str | None, total: int, per_user: int) -> dict[Hashable, float]:
        """With no `user` there is only one, and nobody for a per-user limit to protect."""
        return {what: total} if user is None else {what: total, (what, user): per_user}

    def has_room(self, limits: Mapping[Hashable, float]) -> bool:
        return all(self.used[name] < limit for name, limit in limits.items())

    def take(self, limits: Mapping[Hashable, float]) -> Callable[..., None]:
        """Returns the function that gives the slots back."""
        names = list(limits)
        self.used.update(names)

        def give_back(*_: object) -> None:
            for name in names:
                self.used[name] -= 1
                if not self.used[name]:
                    del self.used[name]

        return give_back


@dataclass(eq=False, kw_only=True)
class Setup:
    """An agent's settings, without its interfaces."""

    owner: Callable[[], object]  # A weak reference to the agent.
    name: str
    params: dict[str, Any]
    fallback_model: str | None
    system: Any
    limits: Limits
    show_thinking: bool
    output: Callable[[dict[str, Any]], Any] | None  # Makes the result from its tool's input.
    make_claude: Callable[[], "Claude"]
    tools: list[Tool | Toolset | dict[str, Any]] = field(default_factory=list)
    hooks: dict[HookName, list[Hook]] = field(default_factory=lambda: defaultdict(list))
    token: str = field(default_factory=lambda: secrets.token_hex(4))  # No other agent has it.
    slots: Slots = field(default_factory=Slots)

    def family(self) -> list["Setup"]:
        """This agent, and its sub-agents at any depth."""
        children = (getattr(tool, "setup", None) for tool in self.tools)
        return [
            self,
            *(it for child in children if isinstance(child, Setup) for it in child.family()),
        ]


@dataclass(eq=False, kw_only=True)
class Host:
    """An agent at work: behind one app, in one `agent.stream`, or inside another agent's call."""

    setup: Setup
    deps: DepsFunction | None
    claude: Callable[[], Awaitable["Claude"]]
    spawn: Spawn  # Starts a task that the node owns.
    one_user: bool = False
    own_deps: bool = False  # They belong to one `agent.stream`, and may allow more than an app's.
    parent: "Host | None" = None
    # draining: no new turn begins. leaving: running turns are handed over.
    phase: Literal["serving", "draining", "leaving"] = "serving"

    @property
    def root(self) -> "Host":
        return self.parent.root if self.parent else self

    @property
    def takes_turns(self) -> bool:
        """A sub-agent's turn is part of its parent's, which a drain lets finish."""
        return self.root.phase == "serving" or bool(self.parent and self.root.phase == "draining")

    def for_others(self) -> "Host":
        """Who runs a message that was not sent with this host's own deps."""
        return replace(self, deps=None, own_deps=False) if self.own_deps else self

    def hooks(self, name: HookName) -> list[Hook]:
        """A sub-agent's usage and calls are its parent's too."""
        own = self.setup.hooks[name]
        if self.parent and name in ("on_usage", "on_call"):
            return list(dict.fromkeys([*own, *self.parent.hooks(name)]))
        return own

    def shares(self, what: str, user: str, total: int, per_user: int) -> dict[Hashable, float]:
        return Slots.shares(what, None if self.root.one_user else user, total, per_user)
