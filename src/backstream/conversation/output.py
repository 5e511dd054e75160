"""Structured output: a hidden tool, whose validated input is the turn's result."""

from typing import Any

from pydantic import ConfigDict, create_model

from backstream.conversation.state import OUTPUT_TOOL
from backstream.tools.context import Context
from backstream.tools.shape import Shape, portable
from backstream.tools.tool import Tool


class OutputTool(Tool):
    def __init__(self, type: Any, show: bool) -> None:
        self._shape = Shape(type)
        self._wrapped = self._shape.schema.get("type") != "object"  # A tool's input must be one.
        if self._wrapped:
            config = ConfigDict(extra="forbid")
            self._shape = Shape(create_model("Result", __config__=config, value=portable(type)))

        async def accept(arguments: dict[str, Any], ctx: Context[Any]) -> str:
            if show:
                ctx.show("output", arguments["result"])
            return "Accepted."

        super().__init__(
            name=OUTPUT_TOOL,
            description="Give the final result. Call this last, and alone: it ends your turn.",
            input_schema=self._shape.schema,
            run=accept,
            status=False,
            read_only=True,
        )

    def result(self, input: dict[str, Any]) -> Any:
        value = self._shape.validate(input)
        return value.value if self._wrapped else value

    def _convert(self, input: dict[str, Any]) -> dict[str, Any]:
        return {"result": self.result(input)}
