"""The production backend for a streaming Claude agent that uses tools."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from backstream.agent import Agent
    from backstream.conversation.browser_tool import BrowserTool
    from backstream.conversation.feed import Deleted
    from backstream.conversation.hooks import CallUpdate, TurnEnd, Usage
    from backstream.errors import (
        BackstreamError,
        ConfigError,
        OutcomeUnknown,
        Refused,
        StoreError,
        ToolError,
        TurnFailed,
    )
    from backstream.limits import Limits
    from backstream.server.app import App
    from backstream.server.page import Page
    from backstream.tools.context import Context
    from backstream.tools.mcp import MCPServer
    from backstream.tools.results import File, SearchResult
    from backstream.tools.tool import Tool
    from backstream.transcript import Transcript

__all__ = [
    "Agent",
    "App",
    "BackstreamError",
    "BrowserTool",
    "CallUpdate",
    "ConfigError",
    "Context",
    "Deleted",
    "File",
    "Limits",
    "MCPServer",
    "OutcomeUnknown",
    "Page",
    "Refused",
    "SearchResult",
    "StoreError",
    "Tool",
    "ToolError",
    "Transcript",
    "TurnEnd",
    "TurnFailed",
    "Usage",
]

_HOMES = {
    "Agent": "agent",
    "App": "server.app",
    "BrowserTool": "conversation.browser_tool",
    "Context": "tools.context",
    "Deleted": "conversation.feed",
    "Limits": "limits",
    "MCPServer": "tools.mcp",
    "Page": "server.page",
    "Tool": "tools.tool",
    "Transcript": "transcript",
    **dict.fromkeys(["File", "SearchResult"], "tools.results"),
    **dict.fromkeys(["CallUpdate", "TurnEnd", "Usage"], "conversation.hooks"),
}

if not TYPE_CHECKING:  # So that type checkers still catch a misspelt name.

    def __getattr__(name: str) -> Any:
        """Each name is imported when it is first used, so that commands start quickly."""
        if name not in __all__:
            raise AttributeError(f"module 'backstream' has no attribute {name!r}")
        return getattr(importlib.import_module(f"backstream.{_HOMES.get(name, 'errors')}"), name)
