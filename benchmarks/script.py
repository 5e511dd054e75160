"""What Claude says in one turn, encoded ahead of time: some text, a tool call, then the rest."""

import json
import random
from dataclasses import dataclass
from functools import cached_property
from typing import Any

WORDS = (
    "the order left our warehouse on Monday and should reach you within three working days if it"
    ' does not please tell us so that we can ask the carrier about a refund. café "soon" next.\n\n'
)
FRAGMENT_BYTES = 16


def prose(length: int) -> str:
    words = random.Random(length).choices(WORDS.split(" "), k=length // 2 + 1)
    return " ".join(words)[: length - 1] + "."


def cut(text: str, size: int) -> list[str]:
    return [text[start : start + size] for start in range(0, len(text), size)]


def event(type: str, **fields: Any) -> bytes:
    data = json.dumps({"type": type, **fields}, separators=(",", ":"), ensure_ascii=False)
    # The API pads each event with a few spaces before its last brace.
    return f"event: {type}\ndata: {data[:-1]}       }}\n\n".encode()


def text_delta(text: str) -> bytes:
    return event("content_block_delta", index=0, delta={"type": "text_delta", "text": text})


def opening(id: str) -> bytes:
    usage = {"input_tokens": 600, "output_tokens": 1}
    message: dict[str, Any] = {
        "id": f"msg_{id}",
        "type": "message",
        "role": "assistant",
        "content": [],
    }
    message |= {"model": "claude-sonnet-5-6", "stop_reason": None, "usage": usage}
    return event("message_start", message=message) + event(
        "content_block_start", index=0, content_block={"type": "text", "text": ""}
    )


def call_opening(id: str) -> bytes:
    block = {"type": "tool_use", "id": f"toolu_{id}", "name": "save_note", "input": {}}
    return event("content_block_stop", index=0) + event(
        "content_block_start", index=1, content_block=block
    )


def ending(index: int, reason: str) -> bytes:
    delta = {"stop_reason": reason, "stop_sequence": None}
    return (
        event("content_block_stop", index=index)
        + event("message_delta", delta=delta, usage={"output_tokens": 200})
        + event("message_stop")
    )


@dataclass(frozen=True)
class Script:
    deltas: int
    delta_chars: int = 13
    input_chars: int = 60
    pace_s: float = 0  # With 0, each response is written whole.

    @cached_property
    def text(self) -> str:
        return prose(self.deltas * self.delta_chars)

    @cached_property
    def text_events(self) -> list[bytes]:
        return [text_delta(piece) for piece in cut(self.text, self.delta_chars)]

    @cached_property
    def input_events(self) -> bytes:
        arguments = json.dumps({"text": prose(self.input_chars)}, ensure_ascii=False)
        deltas = (
            {"type": "input_json_delta", "partial_json": fragment}
            for fragment in cut(arguments, FRAGMENT_BYTES)
        )
        return b"".join(event("content_block_delta", index=1, delta=delta) for delta in deltas)


PACED = Script(160, pace_s=0.025)
QUICK = Script(20)
