"""A request as the stand-in received it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from backstream.testing.replies import Json

Platform = Literal["anthropic", "bedrock", "vertex"]


def as_blocks(content: Any) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(content or ())


def text_of(content: Any) -> str:
    return "\n".join(block["text"] for block in as_blocks(content) if block["type"] == "text")


@dataclass(frozen=True)
class ToolResult:
    """A `tool_result` block, with the call that it answers."""

    id: str
    name: str
    input: Json
    text: str
    is_error: bool
    block: Json = field(repr=False)


@dataclass
class Request:
    body: Json
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)  # Names in any case.
    path: str = "/v1/messages"
    platform: Platform = "anthropic"
    model: str = ""
    raw: bytes = field(default=b"", repr=False)
    why: str | None = None  # The rule that it broke, if any.

    @cached_property
    def messages(self) -> list[Json]:
        """The history as the API reads it: same-role neighbours merged, content as blocks."""
        merged: list[Json] = []
        for message in self.body["messages"]:
            if not merged or merged[-1]["role"] != message["role"]:
                merged.append({"role": message["role"], "content": []})
            merged[-1]["content"] += as_blocks(message["content"])
        return merged

    @property
    def system(self) -> str:
        return text_of(self.body.get("system"))

    @property
    def tool_names(self) -> list[str]:
        return [tool["name"] for tool in self.body.get("tools", ()) if "name" in tool]

    def blocks(self, type: str, role: str | None = None) -> list[Json]:
        """Every block of that type in the history."""
        return [
            block
            for message in self.messages
            for block in message["content"]
            if block["type"] == type and role in (None, message["role"])
        ]

    @property
    def last_user_text(self) -> str:
        """The newest text block from the user, even if tool rounds have followed it."""
        return next((block["text"] for block in reversed(self.blocks("text", "user"))), "")

    @property
    def tool_results(self) -> list[ToolResult]:
        """The results in the last message."""
        calls = {call["id"]: call for call in self.blocks("tool_use")}
        return [
            ToolResult(
                id=block["tool_use_id"],
                name=calls[block["tool_use_id"]]["name"],
                input=calls[block["tool_use_id"]]["input"],
                text=text_of(block.get("content")),
                is_error=bool(block.get("is_error")),
                block=block,
            )
            for block in self.messages[-1]["content"]
            if block["type"] == "tool_result"
        ]
