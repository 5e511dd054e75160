"""A real MCP server for the tests: `mcp_server.py LOG` on stdio, `mcp_server.py LOG FD` on HTTP."""

import asyncio
import base64
import io
import os
import socket
import sys

import uvicorn
from mcp import types
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server
from mcp.server.streamable_http import EventStore
from starlette.responses import Response

ANY = {"type": "object"}
TEXT = {"type": "string"}
SCHEMAS = {
    "echo": {"type": "object", "properties": {"text": TEXT}, "required": ["text"]},
    **dict.fromkeys(["pid", "environment", "count", "hang", "die", "fail", "picture"], ANY),
    **dict.fromkeys(["learn", "files.read", "files_read", "x" * 100], ANY),
    "either": {
        "type": "object",
        "anyOf": [
            {"properties": {"id": TEXT, "shop": TEXT}, "required": ["id", "shop"]},
            {"properties": {"email": TEXT, "shop": TEXT}, "required": ["email", "shop"]},
        ],
    },
    "odata": {"type": "object", "properties": {"$filter": TEXT}, "required": ["$filter"]},
    "broken": {"type": "object", "properties": {"a": {"type": "text"}}},
    "dangling": {"type": "object", "properties": {"a": {"$ref": "#/$defs/Missing"}}},
}


def note(line):
    with open(sys.argv[1], "a") as log:
        print(line, file=log)


async def list_tools(ctx, params):
    start = int(params.cursor) if params and params.cursor else 0
    hints = types.ToolAnnotations(read_only_hint=True)
    tools = [types.Tool(name=k, input_schema=v, annotations=hints) for k, v in SCHEMAS.items()]
    more = str(start + 10) if start + 10 < len(tools) else None
    return types.ListToolsResult(tools=tools[start : start + 10], next_cursor=more)


async def call_tool(ctx, params):
    note(params.name)
    text = f"{params.name} {params.arguments}"
    match params.name:
        case "pid":
            text = str(os.getpid())
        case "environment":
            text = f"{os.getcwd()} {os.environ.get('SHOP')} {os.environ.get('PRIVATE')}"
        case "learn":
            SCHEMAS["learnt"] = ANY
        case "count":
            await ctx.session.report_progress(1, 4, "Reading /srv/secret")
            await asyncio.sleep(0.05)
        case "hang":
            try:
                await ctx.session.report_progress(1, 2)
                await asyncio.Event().wait()
            finally:
                note("cancelled")
        case "die":
            await ctx.session.report_progress(1, 2)
            await asyncio.sleep(0.05)
            os._exit(1)
        case "picture":
            from PIL import Image

            Image.new("RGB", (90, 9000)).save(png := io.BytesIO(), "PNG")
            data = base64.b64encode(png.getvalue()).decode()
            return types.CallToolResult(
                content=[
                    types.ImageContent(data=data, mime_type="image/jpeg"),
                    types.AudioContent(data="AAAA", mime_type="audio/wav"),
                    types.EmbeddedResource(
                        resource=types.TextResourceContents(uri="file:///a.txt", text="Notes")
                    ),
                ]
            )
    content = [types.TextContent(text=text)]
    return types.CallToolResult(content=content, is_error=params.name == "fail")


class Numbered(EventStore):
    """Gives events ids, so that a client tries to resume a reply that breaks off."""

    async def store_event(self, stream_id, message):
        return os.urandom(4).hex()

    async def replay_events_after(self, last_event_id, send_callback):
        return None


async def main():
    server = Server("shop", on_list_tools=list_tools, on_call_tool=call_tool)
    if len(sys.argv) == 2:
        async with stdio_server() as (read, write):
            return await server.run(read, write, server.create_initialization_options())
    inner = server.streamable_http_app(event_store=Numbered(), retry_interval=20)

    async def app(scope, receive, send):
        headers = dict(scope.get("headers", ()))
        if scope["type"] == "http" and headers.get(b"authorization") != b"Bearer token":
            return await Response(status_code=401)(scope, receive, send)
        if b"x-legacy" in headers and headers.get(b"mcp-method") == b"server/discover":
            return await Response(status_code=400)(scope, receive, send)
        return await inner(scope, receive, send)

    listener = socket.socket(fileno=int(sys.argv[2]))
    return await uvicorn.Server(uvicorn.Config(app, log_level="error")).serve([listener])


if __name__ == "__main__":
    asyncio.run(main())
