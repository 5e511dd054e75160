"""A scripted reply as the API's stream events, with its faults left in place."""

import json
import secrets
from collections.abc import Iterator

from backstream.testing import prefix
from backstream.testing.replies import Fault, Json, Reply, Stall, Thinking, ToolUse
from backstream.testing.request import Request
from backstream.testing.rules import SERVER_CALLS, Memory

Steps = Iterator[Json | Fault]


class Renderer:
    def __init__(self, reply: Reply, request: Request, memory: Memory) -> None:
        self._reply, self._request, self._memory = reply, request, memory
        seen, self._prefixes = prefix.read(request)
        # After a pause the reply continues the last message, which is thus not an earlier one.
        self._before = self._prefixes[-2 if request.messages[-1]["role"] == "assistant" else -1]
        thinking = [block for _, blocks in seen for block in blocks if block["type"] == "thinking"]
        self._signature: str = thinking[-1]["signature"] if thinking else ""
        self._index = -1
        self._open = False
        self._in_strings = False  # Whether the open block is made of strings.
        self._texts: list[str] = []
        self._stop_reason = "end_turn"
        self._output_tokens = 1

    def steps(self) -> Steps:
        reply = self._reply
        usage = self._input_usage() | reply.usage
        message: Json = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": self._request.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": usage | {"output_tokens": 1},
        }
        yield {"type": "message_start", "message": message}
        for part in reply.parts:
            if isinstance(part, str):
                yield from self._string(part)
            elif isinstance(part, ToolUse):
                id = part.id or f"toolu_{secrets.token_hex(12)}"
                block = {"type": "tool_use", "id": id, "name": part.name, "input": part.input}
                yield from self._call(block, part.midway)
            elif isinstance(part, Thinking):
                signature = prefix.sign(part.text, self._before.digest, self._signature)
                yield from self._thinking(part.text, signature, part.midway)
            elif isinstance(part, dict):
                yield from self._block(part)
            else:
                yield part
        yield from self._stop()
        stop_reason = reply.stop_reason or self._stop_reason
        if stop_reason in ("pause_turn", "compaction"):
            self._memory.paused_texts.update(text.strip() for text in self._texts)
        delta = {"stop_reason": stop_reason, "stop_sequence": None} | reply.delta
        usage = {"output_tokens": self._output_tokens} | usage
        yield {"type": "message_delta", "delta": delta, "usage": usage}
        yield {"type": "message_stop"}

    def _input_usage(self) -> Json:
        whole, cached = self._prefixes[-1], self._memory.cached
        read = written = 0
        if b'"cache_control"' in self._request.raw:
            read = max((part.tokens for part in self._prefixes if part.digest in cached), default=0)
            written = whole.tokens - read
            cached.add(whole.digest)
        return {
            "input_tokens": whole.tokens - read - written + 3,  # The reply's opening is uncached.
            "cache_creation_input_tokens": written,
            "cache_read_input_tokens": read,
        }

    def _string(self, text: str) -> Steps:
        if not self._in_strings:
            yield from self._start({"type": "text", "text": ""})
            self._in_strings = True
            self._texts.append("")
        self._texts[-1] += text
        yield from self._deltas("text_delta", "text", text)

    def _call(self, block: Json, midway: Fault | None = None) -> Steps:
        if block["type"] == "tool_use":
            self._stop_reason = "tool_use"
        else:
            tools = prefix.digest(self._request.body.get("tools"))
            self._memory.tools_at_server_call[block["id"]] = tools
        text = block.get("input") or ""
        if not isinstance(text, str):
            text = json.dumps(text, ensure_ascii=False)
        yield from self._start(block | {"input": {}})
        yield self._delta({"type": "input_json_delta", "partial_json": ""})
        yield from self._deltas("input_json_delta", "partial_json", text, midway)
        yield from self._stop()

    def _thinking(self, text: str, signature: str, midway: Fault | None = None) -> Steps:
        self._signature = signature
        yield from self._start({"type": "thinking", "thinking": "", "signature": ""})
        yield from self._deltas("thinking_delta", "thinking", text, midway)
        yield self._delta({"type": "signature_delta", "signature": signature})
        yield from self._stop()

    def _block(self, block: Json) -> Steps:
        kind = block["type"]
        if kind in ("tool_use", *SERVER_CALLS):
            yield from self._call(block)
        elif kind == "thinking":
            yield from self._thinking(block["thinking"], block["signature"])
        elif kind == "text":
            self._texts.append(block["text"])
            citations = block.get("citations")
            yield from self._start(block | {"text": ""} | ({"citations": []} if citations else {}))
            for citation in citations or ():
                yield self._delta({"type": "citations_delta", "citation": citation})
            yield from self._deltas("text_delta", "text", block["text"])
        elif prefix.compacts(block):
            self._before = self._prefixes[0]
            yield from self._start({"type": kind, "content": None})
            yield self._delta(block | {"type": "compaction_delta"})
        else:
            yield from self._start(block)
        yield from self._stop()

    def _start(self, block: Json) -> Steps:
        yield from self._stop()
        self._index += 1
        self._open = True
        yield {"type": "content_block_start", "index": self._index, "content_block": block}

    def _stop(self) -> Steps:
        if self._open:
            self._open = self._in_strings = False
            yield {"type": "content_block_stop", "index": self._index}

    def _delta(self, delta: Json) -> Json:
        return {"type": "content_block_delta", "index": self._index, "delta": delta}

    def _deltas(self, kind: str, field: str, text: str, midway: Fault | None = None) -> Steps:
        if midway:
            yield from self._deltas(kind, field, text[: len(text) // 2])
            yield midway
            text = text[len(text) // 2 :]
        self._output_tokens += prefix.count_tokens(text)
        for start in range(0, len(text), self._reply.chunk):
            yield self._delta({"type": kind, field: text[start : start + self._reply.chunk]})
            if self._reply.delay_s:
                yield Stall(self._reply.delay_s)
