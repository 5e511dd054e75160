"""A stand-in for Claude, for testing agents with no key and no network."""

from backstream.testing.fake import FakeClaude
from backstream.testing.replies import (
    EarlyEnd,
    Gate,
    HTTPError,
    Ping,
    Raw,
    Reply,
    Reset,
    Stall,
    StreamError,
    Thinking,
    ToolUse,
    recording,
)
from backstream.testing.request import Request, ToolResult

__all__ = [
    "EarlyEnd",
    "FakeClaude",
    "Gate",
    "HTTPError",
    "Ping",
    "Raw",
    "Reply",
    "Request",
    "Reset",
    "Stall",
    "StreamError",
    "Thinking",
    "ToolResult",
    "ToolUse",
    "recording",
]
