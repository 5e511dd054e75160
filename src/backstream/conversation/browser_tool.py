"""A tool that the server declares and the person's browser runs."""

import time
from typing import Any, Unpack

from backstream.conversation.channel import CallChannel, Unanswered
from backstream.errors import OutcomeUnknown, ToolError
from backstream.events import Ask
from backstream.tools.context import Context
from backstream.tools.shape import Shape
from backstream.tools.tool import WORKING, Tool, ToolOptions, check_options

_CLAIM = {"type": "string", "minLength": 1, "maxLength": 200}


class BrowserTool(Tool):
    """Its name and arguments are public. What the browser returns must be of type `result`."""

    def __init__(
        self,
        *,
        name: str,
        description: str,
        input_schema: dict[str, Any] | None = None,
        result: Any = Any,
        **options: Unpack[ToolOptions],
    ) -> None:
        check_options(f"Tool {name!r}", options)
        schema = input_schema or {"type": "object", "properties": {}}
        super().__init__(
            name=name, description=description, input_schema=schema, run=self._ask, **options
        )
        self._result = Shape(result)
        self._once = not (self.read_only or self.idempotent)
        self.idempotent = True  # The server's part only waits, and finds its questions again.

    async def _ask(self, arguments: dict[str, Any], ctx: Context[Any]) -> Any:
        channel = ctx.channel
        assert isinstance(channel, CallChannel)
        label = channel.call.label or WORKING
        wait_s = self.timeout or channel.run.limits.tool_timeout_s
        runner = None
        if self._once:  # Every open tab hears of the call, so one must claim it first.
            ask, expires = Ask("", tool=self.name), time.time() + wait_s
            claim = await channel.question("claim", "browser", label, ask, _CLAIM, expires=expires)
            if claim.declined is not None:
                raise ToolError(claim.declined)
            runner = claim.value
        ask, schema = Ask("", None, self.name, arguments, runner), self._result.schema
        expires = time.time() + wait_s
        try:
            answer = await channel.question(
                "run", "browser", label, ask, schema, expires=expires, stoppable=self.read_only
            )
        except Unanswered:
            raise OutcomeUnknown("The browser did not answer in time.") from None
        if answer.declined is not None:
            raise ToolError(answer.declined)
        try:
            return self._result.validate(answer.value)
        except ValueError as error:
            raise OutcomeUnknown(f"The browser's result is invalid. {error}") from None
