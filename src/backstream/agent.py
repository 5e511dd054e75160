"""What users configure: an agent, its tools and hooks, and the ways to run it."""

import weakref
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Generic, Literal, Unpack, cast, overload

import msgspec
from typing_extensions import TypeVar

from backstream import events as e
from backstream.conversation.hooks import HookName
from backstream.conversation.host import DepsFunction, Setup
from backstream.conversation.output import OutputTool
from backstream.conversation.resources import Resources
from backstream.conversation.subagent import SubAgent
from backstream.errors import ConfigError
from backstream.in_process import Exchange, TurnOptions
from backstream.limits import Limits
from backstream.store import DEFAULT_URL
from backstream.threads import check_arguments
from backstream.tools.context import Context
from backstream.tools.signature import from_function
from backstream.tools.tool import Tool, ToolOptions, Toolset

if TYPE_CHECKING:
    from backstream.claude.client import Claude
    from backstream.server.access import Auth
    from backstream.server.app import App
    from backstream.server.page import Page

Output = TypeVar("Output", default=str)
F = TypeVar("F", bound=Callable[..., Any])
System = str | list[dict[str, Any]] | Callable[[Context[Any]], Any] | None

# Any other keyword is a mistake, and might hold a secret that must not go to the API.
_API_FIELDS = {
    *("cache_control", "compaction", "container", "context_management", "diagnostics", "fallbacks"),
    *("inference_geo", "mcp_servers", "metadata", "output_config", "service_tier", "speed"),
    *("stop_sequences", "temperature", "thinking", "tool_choice", "top_k", "top_p"),
}
_DISPLAYS = {"summaries": "summarized", "updates": "updates"}
_UPDATES_BETA = "thinking-display-updates-2026-08-18"


class Agent(Generic[Output]):
    """A model with a prompt and tools. Other keywords go into each request: see `docs/agent.md`.

    Raises `ConfigError` for a setting that could never work.
    """

    def __init__(
        self,
        model: str,
        *,
        name: str = "default",
        system: System = None,
        tools: Iterable["Tool | Toolset | Agent[Any] | Callable[..., Any] | dict[str, Any]"]
        | None = None,
        deps: DepsFunction | None = None,
        client: Any = None,
        api_key: str | None = None,
        base_url: str | None = None,
        max_tokens: int = 16_384,
        limits: Limits | None = None,
        fallback_model: str | None = None,
        show_thinking: Literal["summaries", "updates"] | None = None,
        output: type[Output] | None = None,
        show_output: bool = False,
        betas: Sequence[str] = (),
        extra_headers: Mapping[str, str] | None = None,
        extra_body: Mapping[str, Any] | None = None,
        **params: Any,
    ) -> None:
        for label, value in (("model", model), ("name", name)):
            if not isinstance(value, str) or not value.strip() or not value.isprintable():
                raise ConfigError(f"An agent's {label} must be a line of text, not {value!r}.")
        if unknown := params.keys() - _API_FIELDS:
            raise ConfigError(
                f"Agent has no setting {min(unknown)}=. The prompt is system=, bounds go in"
                " limits=, store= is for agent.app, and other request fields go in extra_body=."
            )
        if callable(system):
            check_arguments("system=", system, "ctx")
        elif not isinstance(system, str | list | None):
            raise ConfigError("system= must be text, a list of blocks, or a function of (ctx).")
        params = {"model": model, "max_tokens": max_tokens, **params, **(extra_body or {})}
        betas = [betas] if isinstance(betas, str) else list(betas)
        if show_thinking:
            if show_thinking not in _DISPLAYS:
                raise ConfigError('show_thinking= must be "summaries" or "updates".')
            thinking = params.get("thinking", {"type": "adaptive"})
            params["thinking"] = thinking | {"display": _DISPLAYS[show_thinking]}
            betas += [_UPDATES_BETA] if show_thinking == "updates" else []
        _check_params(params)
        given = {"api_key": api_key, "base_url": base_url}
        options = {option: value for option, value in given.items() if value is not None}
        if options and client is not None:
            raise ConfigError("With client=, give api_key= and base_url= to the client instead.")

        def make_claude() -> "Claude":
            from backstream.claude.client import Claude

            return Claude(client, options, betas, extra_headers or {})

        result = OutputTool(output, show_output) if output is not None else None
        self.name = name
        self.limits = limits or Limits()
        self._deps = _chosen(deps, None)
        self._setup = Setup(
            owner=weakref.ref(self),
            name=name,
            params=params,
            fallback_model=fallback_model,
            system=system,
            limits=self.limits,
            show_thinking=bool(show_thinking),
            output=result.result if result else None,
            make_claude=make_claude,
        )
        for entry in [*(tools or ()), *([result] if result else [])]:
            self._add(entry.as_tool() if isinstance(entry, Agent) else entry)

    def __repr__(self) -> str:
        return f"<Agent {self.name}>"

    # Tools

    @overload
    def tool(
        self,
        function: F,
        /,
        *,
        name: str | None = None,
        description: str | None = None,
        **options: Unpack[ToolOptions],
    ) -> F: ...
    @overload
    def tool(
        self,
        /,
        *,
        name: str | None = None,
        description: str | None = None,
        **options: Unpack[ToolOptions],
    ) -> Callable[[F], F]: ...
    def tool(self, function: Any = None, /, **options: Any) -> Any:
        """Let Claude call a function, which stays callable as it was. See `docs/tools.md`."""

        def add(function: F) -> F:
            self._add(from_function(function, **options))
            return function

        return add if function is None else add(function)

    def as_tool(
        self,
        *,
        name: str | None = None,
        description: str | None = None,
        **options: Unpack[ToolOptions],
    ) -> Tool:
        """This agent as a tool of another, which gives it a task and gets its answer."""
        name = name or self.name
        description = description or f"Give a task to the {name} agent, and get its answer."
        return SubAgent(self._setup, name, description, options)

    def _add(self, entry: Any) -> None:
        if not isinstance(entry, Tool | Toolset | dict):
            entry = from_function(entry)
        if isinstance(entry, dict) and entry.get("type", "custom") == "custom":
            raise ConfigError(
                "A dict in tools= must be a server tool. For your own, use Tool(...)."
            )
        if (name := _name(entry)) and name in map(_name, self._setup.tools):
            raise ConfigError(f"Two tools are named {name!r}. Give one another name=.")
        self._setup.tools.append(entry)

    # Hooks

    def before_turn(self, hook: F) -> F:
        """`hook(ctx)` returns a message for the person to refuse the turn, or `None`."""
        return self._hook("before_turn", hook)

    def on_usage(self, hook: F) -> F:
        """`hook(ctx, usage)` hears the tokens of every request, failed ones included."""
        return self._hook("on_usage", hook)

    def on_call(self, hook: F) -> F:
        """`hook(ctx, call)` hears each state of each call, with its private details."""
        return self._hook("on_call", hook)

    def on_turn_end(self, hook: F) -> F:
        """`hook(ctx, end)` hears each turn's end, once it is stored."""
        return self._hook("on_turn_end", hook)

    def _hook(self, name: HookName, hook: F) -> F:
        news = [] if name == "before_turn" else [name.rpartition("_")[2]]
        check_arguments(f"A {name} hook", hook, "ctx", *news)
        self._setup.hooks[name].append(hook)
        return hook

    # Interfaces

    def app(
        self,
        *,
        auth: "Auth",
        store: str = DEFAULT_URL,
        origins: Iterable[str] | None = None,
        deps: DepsFunction | None = None,
        page: "Page | None" = None,
        retention: timedelta | None = None,
        ai_sdk_version: Literal[6, 7] = 7,
    ) -> "App":
        """An ASGI app, to serve or to mount. See `docs/serving.md`."""
        from backstream.server.access import Gate
        from backstream.server.app import App
        from backstream.server.backend import Backend

        deps = _chosen(deps, self._deps)
        backend = Backend(
            self._setup, Gate(auth, origins or (), self.limits), store, deps, retention
        )
        return App(backend, page, ai_sdk_version)

    def stream(self, text: str, **options: Unpack[TurnOptions]) -> AsyncGenerator[e.Event, None]:
        """One turn's public events, ending in `done`. Leaving early stops the turn.

        Raises `Refused`, `ConfigError` or `StoreError`.
        """
        return self._exchange(options).events(text)

    async def run(self, text: str, **options: Unpack[TurnOptions]) -> Output:
        """Like `stream`, but gives only the result: the `output`, or else the final text.

        Also raises `TurnFailed`.
        """
        return cast(Output, await self._exchange(options).result(text))

    def _exchange(self, options: TurnOptions) -> Exchange:
        options["deps"] = _chosen(options.get("deps"), self._deps)
        return Exchange(self._setup, **options)

    async def aclose(self) -> None:
        """Release the stores, connections and MCP servers that nothing on this loop is using.

        The end of `asyncio.run` does the same.
        """
        await Resources.here().close_unused()


def _chosen(deps: DepsFunction | None, default: DepsFunction | None) -> DepsFunction | None:
    if callable(deps):
        check_arguments("deps=", deps, "user", "conversation")
    return default if deps is None else deps


def _name(entry: Tool | Toolset | dict[str, Any]) -> str | None:
    return entry.get("name") if isinstance(entry, dict) else getattr(entry, "name", None)


def _check_params(params: dict[str, Any]) -> None:
    if ours := params.keys() & {"messages", "stream", "system", "tools"}:
        raise ConfigError(f"Backstream sets {min(ours)!r} in each request. Leave it out.")
    try:
        msgspec.json.encode(params)
    except TypeError as error:
        raise ConfigError(f"An agent's other keywords go to the API as JSON: {error}.") from None
