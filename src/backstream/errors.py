"""Errors, sorted by who must act."""

from typing import Literal

Code = Literal[
    "bad_request",
    "unauthorized",
    "forbidden",
    "not_found",
    "conflict",
    "too_large",
    "unsupported_file",
    "rate_limited",
    "busy",
    "unavailable",
]


class BackstreamError(Exception):
    """The base of every error that Backstream raises."""


class ConfigError(BackstreamError):
    """The application is set up wrongly. The message is one line that says what to do."""

    @classmethod
    def missing_extra(cls, feature: str, extra: str) -> "ConfigError":
        return cls(f"{feature} needs an optional dependency: pip install 'backstream[{extra}]'")


class Refused(BackstreamError):
    """A client's command was turned down. The message is fit to show a person."""

    def __init__(self, code: Code, message: str, id: str | None = None) -> None:
        super().__init__(message)
        self.code: Code = code
        self.message = message
        self.id = id


class StoreError(BackstreamError):
    """The store failed. A write that raised this may or may not have happened."""


class ToolError(BackstreamError):
    """Raised by a tool: the text goes to Claude as an error result, and to no client."""


class OutcomeUnknown(ToolError):
    """Raised by a tool that cannot tell whether its effect happened."""


class TurnFailed(BackstreamError):
    """`Agent.run` got no result, because the turn did not complete."""
