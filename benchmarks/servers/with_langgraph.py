"""LangGraph's prebuilt agent, with no checkpointer."""

from typing import Any

from fastapi import WebSocket
from hosting import chat_api, fastest_client, serve
from job import MAX_TOKENS, MODEL, SYSTEM, save_note
from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_core.messages import AIMessageChunk

model = ChatAnthropic(model=MODEL, max_tokens=MAX_TOKENS, async_client=fastest_client())
graph = create_agent(model, [save_note], system_prompt=SYSTEM)


async def answer(socket: WebSocket, history: list[Any], text: str) -> None:
    state = {"messages": [*history, {"role": "user", "content": text}]}
    async for mode, item in graph.astream(state, stream_mode=["messages", "values"]):
        if mode == "values":
            history[:] = item["messages"]
        elif isinstance(item[0], AIMessageChunk) and (delta := item[0].text):
            await socket.send_json({"type": "text", "text": delta})


serve(chat_api(answer))
