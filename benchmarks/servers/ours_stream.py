"""`agent.stream` behind the same hand-written endpoint as the peers."""

from typing import Any

from fastapi import WebSocket
from hosting import chat_api, serve
from ours import STORE, agent


async def answer(socket: WebSocket, history: list[Any], text: str) -> None:
    user, conversation = socket.headers["x-user"], socket.query_params["conversation"]
    async for event in agent.stream(text, user=user, conversation=conversation, store=STORE):
        if event.type == "text":
            await socket.send_json({"type": "text", "text": event.text})


serve(chat_api(answer))
