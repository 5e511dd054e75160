"""FastAPI on uvicorn at its fastest settings, with the least of our protocol that a chat needs."""

import gc
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import uvicorn
from anthropic import AsyncAnthropic, DefaultAioHttpClient
from fastapi import FastAPI, WebSocket, WebSocketDisconnect

# Answers one message, and adds the turn to the history.
Answer = Callable[[WebSocket, list[Any], str], Awaitable[None]]


def fastest_client() -> AsyncAnthropic:
    return AsyncAnthropic(http_client=DefaultAioHttpClient())


def chat_api(answer: Answer) -> FastAPI:
    api = FastAPI()

    @api.websocket("/ws")
    async def chat(socket: WebSocket) -> None:
        await socket.accept()
        history: list[Any] = []
        with suppress(WebSocketDisconnect):
            while True:
                await answer(socket, history, (await socket.receive_json())["text"])
                await socket.send_json({"type": "done", "reason": "complete"})

    return api


def serve(api: FastAPI) -> None:
    gc.collect()
    gc.freeze()  # As `backstream serve` does.
    uvicorn.run(
        api,
        port=int(sys.argv[1]),
        loop="uvloop",
        http="httptools",
        ws="websockets-sansio",
        ws_per_message_deflate=False,
        backlog=4096,
        access_log=False,
        log_level="warning",
    )
