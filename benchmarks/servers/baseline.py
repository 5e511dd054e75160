"""The fastest server one would write by hand on the official SDK. It stores nothing."""

import json
from typing import Any

from fastapi import WebSocket
from hosting import chat_api, fastest_client, serve
from job import MAX_TOKENS, MODEL, SYSTEM, save_note

client = fastest_client()
SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
TOOLS: Any = [{"name": "save_note", "description": "Save a note.", "input_schema": SCHEMA}]


async def respond(socket: WebSocket, history: list[Any]) -> list[dict[str, Any]]:
    blocks: list[dict[str, Any]] = []
    parts: list[str] = []
    stream = await client.messages.create(
        model=MODEL,
        system=SYSTEM,
        max_tokens=MAX_TOKENS,
        tools=TOOLS,
        messages=history,
        stream=True,
    )
    async for event in stream:
        if event.type == "content_block_delta":
            delta = event.delta
            if delta.type == "text_delta":
                parts.append(delta.text)
                await socket.send_json({"type": "text", "text": delta.text})
            elif delta.type == "input_json_delta":
                parts.append(delta.partial_json)
        elif event.type == "content_block_start":
            blocks.append(event.content_block.to_dict())
            parts = []
        elif event.type == "content_block_stop":
            if blocks[-1]["type"] == "text":
                blocks[-1]["text"] = "".join(parts)
            else:
                blocks[-1]["input"] = json.loads("".join(parts))
    return blocks


async def answer(socket: WebSocket, history: list[Any], text: str) -> None:
    content: Any = text
    while content:
        history.append({"role": "user", "content": content})
        blocks = await respond(socket, history)
        history.append({"role": "assistant", "content": blocks})
        content = [
            {
                "type": "tool_result",
                "tool_use_id": b["id"],
                "content": await save_note(**b["input"]),
            }
            for b in blocks
            if b["type"] == "tool_use"
        ]


serve(chat_api(answer))
