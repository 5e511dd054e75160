"""One response as it arrives: text goes straight out, and the rest becomes status lines."""

import re
import secrets
import time

from msgspec.structs import replace

from backstream import events as e
from backstream import records as r
from backstream.claude.decoder import CALL_TYPES, Block, Closed, Decoder, Discarded, Opened, Thought
from backstream.claude.history import THINKING
from backstream.conversation import sources
from backstream.conversation.run import Run
from backstream.telemetry import Span
from backstream.tools.tool import WORKING

_SERVER_LABELS = {
    "web_search": "Searching the web",
    "web_fetch": "Reading a web page",
    "code_execution": "Running code",
    "tool_search": "Finding the right tool",
}
_CALL_ID = re.compile(r"[a-zA-Z0-9_-]{1,128}")
_DISCARDED = ("refusal", "schema_enforcement_failed")


class Response:
    def __init__(self, run: Run, span: Span) -> None:
        self.request_id: str | None = None
        self.decoder = Decoder()
        self.began = time.monotonic()
        self._run = run
        self._span = span
        self._feed = run.feed
        self._rows: dict[Block, e.Activity] = {}
        self._server_rows = dict(run.turn.server_rows)
        self._sources = dict(run.state.sources)
        self._marks: dict[Block, int] = {}
        self._needs_break = run.turn.needs_break

    @property
    def model(self) -> str:
        return str(self.decoder.message.get("model") or self._run.model)

    def receive(self, data: bytes) -> bool:
        """This runs for every read."""
        for signal in self.decoder.feed(data):
            if type(signal) is str:
                self._feed.text(signal)
            elif isinstance(signal, Opened):
                self._open(signal.block)
            elif isinstance(signal, Closed):
                self._close(signal.block)
            elif isinstance(signal, Discarded):
                self._discard(signal.block)
            elif isinstance(signal, Thought) and self._run.setup.show_thinking:
                self._feed.publish(e.Thinking(signal.text))
        return self.decoder.finished

    def _open(self, block: Block) -> None:
        self._span.first_chunk()
        self._marks[block] = len(self._feed.tail())
        name, label = block.data.get("name", ""), None
        if block.type == "text" and self._needs_break:
            self._needs_break = False
            self._feed.text("\n\n")
        elif block.type == "tool_use":
            tool = self._run.tools.get(name)
            label = None if tool and tool.hidden else WORKING
        elif block.type in CALL_TYPES:
            label = next((text for key, text in _SERVER_LABELS.items() if key in name), WORKING)
        elif block.type in THINKING:
            label = "Thinking"
        if label:
            self._show(block, e.Activity(secrets.token_hex(6), "running", label))

    def _close(self, block: Block) -> None:
        data, row = block.data, self._rows.get(block)
        if block.type == "text":
            self._feed.publish(*sources.cited(data, self._sources))
        elif row and block.type == "tool_use":
            if (label := self._label(block)) != row.label:
                self._show(block, replace(row, label=label))
        elif row and block.type in CALL_TYPES:
            self._server_rows[data["id"]] = self._rows.pop(block)
        elif row:
            self._feed.publish(replace(self._rows.pop(block), state="done"))
        elif row := self._server_rows.pop(str(data.get("tool_use_id")), None):
            content = data.get("content")
            kind = str(content.get("type")) if isinstance(content, dict) else ""
            failed = data.get("is_error") or kind.endswith("_error")
            self._feed.publish(replace(row, state="failed" if failed else "done"))
            self._sources |= sources.offered([data])

    def _discard(self, block: Block) -> None:
        self._rows.pop(block, None)
        self._feed.rewind(keep=self._marks[block])

    def _show(self, block: Block, row: e.Activity) -> None:
        self._rows[block] = row
        self._feed.publish(row)

    def _label(self, block: Block) -> str:
        tool = self._run.tools.get(block.data["name"])
        if tool is None or block.invalid:
            return WORKING
        try:
            return tool.label(tool.validate(block.data["input"]), self._run.ctx)
        except Exception:  # The call meets the same error when it is about to run.
            return WORKING

    def finish(self) -> r.Responded:
        """Settle the status lines, and keep only what can go back to Claude."""
        message = self.decoder.message
        reason = str(message.get("stop_reason")) if self.decoder.finished else "stopped"
        blocks: list[r.Block] = []
        calls: dict[str, r.Call] = {}
        if reason in _DISCARDED:
            self._feed.rewind()
            self._rows, self._server_rows = {}, self._run.turn.server_rows
        elif reason == "stopped":
            texts = (_text(block) for block in self.decoder.blocks if block.type == "text")
            blocks = [{"type": "text", "text": text} for text in texts if text.strip()]
        else:
            for block in filter(_is_sendable, _after_fallback(self.decoder.blocks)):
                if block.type == "tool_use":
                    call = self._call(block, reason, calls)
                    calls[call.id] = call
                blocks.append(block.data)
            while blocks and blocks[-1]["type"] in THINKING:
                blocks.pop()
        self._feed.publish(*(replace(row, state="stopped") for row in self._rows.values()))
        return r.Responded(
            blocks,
            reason,
            self.model,
            self.request_id,
            self.decoder.usage,
            time.monotonic() - self.began,
            tuple(calls.values()),
            self._server_rows,
            container=_field(message.get("container"), "id"),
            category=_field(message.get("stop_details"), "category"),
        )

    def _call(self, block: Block, reason: str, earlier: dict[str, r.Call]) -> r.Call:
        data, problem = block.data, None
        id = data["id"]
        if not _CALL_ID.fullmatch(id) or id in earlier or id in self._run.state.call_ids:
            id = data["id"] = f"toolu_{secrets.token_hex(12)}"
        if reason != "tool_use" or not block.closed:
            problem = f"The tool did not run: the response was cut off ({reason})."
        elif block.invalid:
            problem = f"The tool did not run: its input is invalid JSON: {block.invalid}"
        elif self._run.turn.unknown:
            problem = "The tool did not run: an earlier outcome is unknown. Answer in words."
        if not block.closed:
            data["input"] = {}
        if row := self._rows.pop(block, None):
            return r.Call(id, row.id, row.label, problem)
        return r.Call(id, secrets.token_hex(6), None, problem)


def _text(block: Block) -> str:
    text: str = block.data["text"] if block.closed else block.content.decode()
    return text


def _is_sendable(block: Block) -> bool:
    if block.type == "text":
        block.data["text"] = text = _text(block)
        return bool(text.strip())
    if block.type == "thinking":
        return block.closed and bool(block.data.get("signature"))
    return block.closed or block.type == "tool_use"


def _after_fallback(blocks: list[Block]) -> list[Block]:
    """Of what a model wrote before another took over, only text and finished server calls stay."""
    last = max((i for i, block in enumerate(blocks) if block.type == "fallback"), default=0)
    answered = {str(block.data.get("tool_use_id")) for block in blocks}
    return [
        block
        for block in blocks[:last]
        if block.type not in (*THINKING, "connector_text")
        and (block.type not in CALL_TYPES or block.data["id"] in answered)
    ] + blocks[last:]


def _field(value: object, name: str) -> str | None:
    return str(value[name]) if isinstance(value, dict) and value.get(name) else None
