"""The official SDK's streaming tool runner."""

from typing import Any

from anthropic import beta_async_tool
from fastapi import WebSocket
from hosting import chat_api, fastest_client, serve
from job import MAX_TOKENS, MODEL, SYSTEM, save_note

client = fastest_client()
TOOLS = [beta_async_tool(save_note)]


async def answer(socket: WebSocket, history: list[Any], text: str) -> None:
    history.append({"role": "user", "content": text})
    runner = client.beta.messages.tool_runner(
        model=MODEL,
        system=SYSTEM,
        max_tokens=MAX_TOKENS,
        tools=TOOLS,
        messages=list(history),
        stream=True,
        thread=False,  # Like the others, it holds the history itself and sends it whole.
    )
    async for stream in runner:
        async for delta in stream.text_stream:
            await socket.send_json({"type": "text", "text": delta})
        message = await stream.get_final_message()
        history.append({"role": "assistant", "content": message.content})
        if results := await runner.generate_tool_call_response():
            history.append(results)


serve(chat_api(answer))
