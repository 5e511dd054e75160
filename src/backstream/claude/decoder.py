"""Claude's event stream, from bytes to blocks. No I/O, linear, and blind to where reads end."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from backstream import plain
from backstream.claude.failure import Failure

CALL_TYPES = ("tool_use", "server_tool_use", "mcp_tool_use")
# The delta that carries each type of block's content.
_CONTENT_DELTA = {"text": "text_delta", "thinking": "thinking_delta"} | dict.fromkeys(
    CALL_TYPES, "input_json_delta"
)


@dataclass(eq=False, slots=True)
class Block:
    type: str
    data: dict[str, Any]  # As the API sent it, unknown fields included. Whole once closed.
    content: bytearray = field(default_factory=bytearray)
    closed: bool = False
    invalid: str | None = None  # For a call: why its input is not a JSON object.


class Opened(NamedTuple):
    block: Block


class Closed(NamedTuple):
    block: Block


class Discarded(NamedTuple):
    block: Block


class Thought(NamedTuple):
    text: str


Signal = str | Opened | Closed | Discarded | Thought  # A `str` is text for the person.


class _Delta(msgspec.Struct, gc=False):
    type: str = ""
    text: str = ""
    partial_json: str = ""
    thinking: str = ""


class _Event(msgspec.Struct, gc=False):
    """Just enough of any event to route it. Only the rare ones are read in full."""

    type: str = ""
    index: int = 0
    delta: _Delta = msgspec.field(default_factory=_Delta)


_decode = msgspec.json.Decoder(_Event).decode


class Decoder:
    def __init__(self) -> None:
        self.message: dict[str, Any] = {}
        self.usage: dict[str, Any] = {}
        self.blocks: list[Block] = []
        self.finished = False
        self._open: dict[int, Block] = {}  # Some servers open a block before the last one closes.
        self._rest = bytearray()

    def feed(self, data: bytes) -> list[Signal]:
        """Take the next read. Raises `Failure` at an error event or a malformed one."""
        data = data.replace(b"\r", b"")
        if self._rest:
            seam = len(self._rest) - 1
            self._rest += data
            if self._rest.find(b"\n\n", seam) < 0:
                return []
            data, self._rest = bytes(self._rest), bytearray()
        events = data.split(b"\n\n")
        self._rest += events.pop()

        signals: list[Signal] = []
        run: list[str] = []  # Consecutive deltas of one block, which become one signal.
        index, kind = 0, ""
        try:
            for raw in events:
                payload = raw.partition(b"\ndata:")[2]
                try:
                    event = _decode(payload)
                except ValueError:
                    payload = _payload(raw)
                    event = _route(payload)
                delta = event.delta
                piece = delta.text or delta.partial_json or delta.thinking
                if piece and event.type == "content_block_delta":
                    if event.index != index or delta.type != kind:
                        if run:
                            self._extend(index, kind, run, signals)
                        index, kind = event.index, delta.type
                    run.append(piece)
                else:
                    if run:
                        self._extend(index, kind, run, signals)
                    self._handle(event, payload, signals)
            if run:
                self._extend(index, kind, run, signals)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            if not self.finished:
                raise Failure("transient", "malformed_stream", repr(error)) from error
        return signals

    def _extend(self, index: int, kind: str, run: list[str], signals: list[Signal]) -> None:
        text = "".join(run)
        run.clear()
        if self.finished:
            return
        block = self._open[index]
        if _CONTENT_DELTA.get(block.type, kind) == kind:
            block.content += text.encode()
            if block.type == "text":
                signals.append(text)
            elif block.type == "thinking":
                signals.append(Thought(text))

    def _handle(self, event: _Event, payload: bytes, signals: list[Signal]) -> None:
        if self.finished or event.type not in _HANDLED:
            return
        data = plain.loads(payload)
        match event.type:
            case "message_start":
                if self.blocks:
                    raise ValueError("a second message began")
                self.message = dict(data["message"])
                self._count(self.message.get("usage"))
                for index, whole in enumerate(self.message.pop("content", None) or ()):
                    self._start(index, whole, signals)
                    self._stop(index, signals)
            case "content_block_start":
                self._start(event.index, data["content_block"], signals)
            case "content_block_delta":
                _amend(self._open[event.index], data["delta"])
            case "content_block_stop" if data.get("incomplete"):
                self.blocks.remove(block := self._open.pop(event.index))
                signals.append(Discarded(block))
            case "content_block_stop":
                self._stop(event.index, signals)
            case "message_delta":
                self.message |= {k: v for k, v in data["delta"].items() if v is not None}
                self._count(data.get("usage"))
            case "message_stop":
                self.finished = True
            case "error":
                raise Failure.from_api(data)

    def _count(self, usage: dict[str, Any] | None) -> None:
        self.usage |= _counts(usage or {})

    def _start(self, index: int, data: dict[str, Any], signals: list[Signal]) -> None:
        if not isinstance(data["type"], str):
            raise TypeError("a block has no type")
        block = self._open[index] = Block(data["type"], data)
        if block.type in CALL_TYPES:
            data["id"], data["name"] = str(data.get("id", "")), str(data["name"])
        self.blocks.append(block)
        signals.append(Opened(block))
        if block.type in ("text", "thinking") and data.get(block.type):
            self._extend(index, _CONTENT_DELTA[block.type], [data[block.type]], signals)

    def _stop(self, index: int, signals: list[Signal]) -> None:
        if (block := self._open.pop(index, None)) is None:
            return
        if block.type in ("text", "thinking"):
            block.data[block.type] = block.content.decode()
        elif block.type in CALL_TYPES or "input" in block.data:
            _parse_input(block)
        elif block.content:
            block.data["text"] = f"{block.data.get('text') or ''}{block.content.decode()}"
        block.closed, block.content = True, bytearray()
        signals.append(Closed(block))


_HANDLED = (
    *("message_start", "message_delta", "message_stop", "error"),
    *("content_block_start", "content_block_delta", "content_block_stop"),
)


def _payload(raw: bytes) -> bytes:
    """The data of an event in any form that SSE allows: comments, other fields, several lines."""
    lines = [line[5:] for line in raw.split(b"\n") if line.startswith(b"data:")]
    payload = plain.clean_json(b"\n".join(lines)).strip()
    return b"{}" if payload in (b"", b"[DONE]") else payload


def _route(payload: bytes) -> _Event:
    """An unknown event may give the fields of `_Event` other types, and is still skipped."""
    try:
        return _decode(payload)
    except msgspec.ValidationError:
        if msgspec.json.decode(payload)["type"] in _HANDLED:
            raise
        return _Event()


def _counts(usage: dict[str, Any]) -> dict[str, Any]:
    """Without what can't be added up: a gateway's odd figures must not cost the answer."""
    kept = {
        name: value
        for name, value in usage.items()
        if (type(value) is int and value >= 0 if name.endswith("_tokens") else value is not None)
    }
    if isinstance(steps := kept.pop("iterations", None), list):
        kept["iterations"] = [_counts(step) for step in steps if isinstance(step, dict)]
    return kept


def _amend(block: Block, delta: dict[str, Any]) -> None:
    kind = delta.pop("type")
    if kind == "citations_delta":
        block.data["citations"] = block.data.get("citations") or []
        block.data["citations"].append(delta["citation"])
    elif kind in ("signature_delta", "compaction_delta"):
        block.data |= {name: value for name, value in delta.items() if value is not None}
    elif block.type not in _CONTENT_DELTA:  # An unknown block: its strings grow, as known ones do.
        for name, value in delta.items():
            before = block.data.get(name)
            block.data[name] = before + value if isinstance(before, str) else value


def _parse_input(block: Block) -> None:
    """The one parse of a call's input. Without deltas, it came whole in the block's start."""
    try:
        value = plain.loads(block.content) if block.content.strip() else block.data.get("input")
        if not isinstance(value, dict | None):
            raise ValueError("it is not an object")
    except ValueError as error:
        block.invalid = f"{error}. It began: {block.content[:500].decode(errors='replace')}"
        value = None
    block.data["input"] = value or {}
