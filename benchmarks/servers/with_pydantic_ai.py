"""pydantic-ai, through `iter`, its most direct stream, and through its own protocol adapters."""

from typing import Any

from fastapi import Request, Response, WebSocket
from hosting import chat_api, fastest_client, serve
from job import MAX_TOKENS, MODEL, SYSTEM, save_note
from pydantic_ai import Agent, PartDeltaEvent, PartStartEvent, TextPart, TextPartDelta
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.ui.ag_ui import AGUIAdapter
from pydantic_ai.ui.vercel_ai import VercelAIAdapter

agent = Agent(
    AnthropicModel(MODEL, provider=AnthropicProvider(anthropic_client=fastest_client())),
    instructions=SYSTEM,
    tools=[save_note],
    model_settings={"max_tokens": MAX_TOKENS},
)


async def answer(socket: WebSocket, history: list[Any], text: str) -> None:
    async with agent.iter(text, message_history=history) as run:
        async for node in run:
            if not Agent.is_model_request_node(node):
                continue
            async with node.stream(run.ctx) as events:
                async for event in events:
                    match event:
                        case (
                            PartDeltaEvent(delta=TextPartDelta(content_delta=delta))
                            | PartStartEvent(part=TextPart(content=delta))
                        ):
                            await socket.send_json({"type": "text", "text": delta})
        history[:] = run.all_messages()


api = chat_api(answer)


@api.post("/ai-sdk")
async def ai_sdk(request: Request) -> Response:
    return await VercelAIAdapter.dispatch_request(request, agent=agent, sdk_version=7)


@api.post("/ag-ui")
async def ag_ui(request: Request) -> Response:
    return await AGUIAdapter.dispatch_request(request, agent=agent)


serve(api)
