"""The requests that the Messages API turns down, with the gist of its messages."""

import base64
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from backstream.testing import prefix
from backstream.testing.replies import Json
from backstream.testing.request import Request, as_blocks

SERVER_CALLS = ("server_tool_use", "mcp_tool_use")
MAX_REQUEST_MB = {"anthropic": 32, "vertex": 30, "bedrock": 20}
_MAX_IMAGE_MB = {"anthropic": 10, "vertex": 5, "bedrock": 5}
_IMAGE_FORMATS = ("JPEG", "PNG", "GIF", "WEBP")
_SAMPLING_ENDED = "2026-10-21"

# Required fields, then optional ones. Other block types may have any fields.
_FIELDS = {
    "message": ("role content", ""),
    "text": ("type text", "cache_control citations"),
    "image": ("type source", "cache_control transformations"),
    "document": ("type source", "cache_control citations context title"),
    "thinking": ("type thinking signature", ""),
    "redacted_thinking": ("type data", ""),
    "tool_use": ("type id name input", "cache_control caller toolset_name"),
    "tool_result": ("type tool_use_id", "cache_control content is_error status toolset_name"),
}
_USER_ONLY = ("tool_result", "image", "document")
_ASSISTANT_ONLY = ("tool_use", *SERVER_CALLS, *prefix.THINKING)


@dataclass
class Memory:
    """What the API would know of its own earlier responses."""

    paused_texts: set[str] = field(default_factory=set)
    tools_at_server_call: dict[str, str] = field(default_factory=dict)
    cached: set[str] = field(default_factory=set)


def broken_rule(request: Request, memory: Memory, window: int | None) -> str | None:
    """The message of the 400 that the API would answer with, if any."""
    try:
        return next(_problems(request, memory, window), None)
    except (KeyError, TypeError, AttributeError) as error:
        return f"A field is missing or has the wrong type: {error!r}"


def _problems(request: Request, memory: Memory, window: int | None) -> Iterator[str]:
    yield from _parameters(request)
    yield from _tools(request.body.get("tools", []))
    yield from _messages(request)
    yield from _calls(request, memory)
    yield from _ending(request, memory)
    yield from _images(request)
    yield from _thinking(request)
    if window and (tokens := prefix.read(request)[1][-1].tokens) > window:
        yield f"prompt is too long: {tokens} tokens > {window} maximum"


def _is_old(model: str) -> bool:
    """Before 4.6, a model takes a prefill, and whitespace beside an assistant's other blocks."""
    version = re.search(r"claude-(?:[a-z]+-)?(\d)(?:-(\d))?(?!\d)", model)
    return bool(version and (int(version[1]), int(version[2] or 0)) < (4, 6))


def _nested(request: Request) -> Iterator[Json]:
    for message in request.messages:
        for block in message["content"]:
            yield block
            if block["type"] == "tool_result":
                yield from as_blocks(block.get("content"))


def _parameters(request: Request) -> Iterator[str]:
    body = request.body
    if not request.model or not body.get("max_tokens") or not body.get("messages"):
        yield "model, max_tokens and at least one message are required"
    version = body.get("anthropic_version") or request.headers.get("anthropic-version")
    banned = ["temperature", "top_p", "top_k"] if version == _SAMPLING_ENDED else []
    if request.platform == "bedrock":
        banned += ["cache_control", "model", "stream"]
    yield from (f"{name}: Extra inputs are not permitted" for name in banned if name in body)
    system = as_blocks(body.get("system") or None)
    if any(not block["text"].strip() for block in system):
        yield "system: text content blocks must contain non-whitespace text"
    markable = [body, *system, *body.get("tools", ()), *_nested(request)]
    if (marks := sum(bool(item.get("cache_control")) for item in markable)) > 4:
        yield f"A maximum of 4 blocks with cache_control may be provided. Found {marks}."


def _tools(tools: list[Json]) -> Iterator[str]:
    names = [tool["name"] for tool in tools if "name" in tool]
    if len(set(names)) < len(names):
        yield "tools: Tool names must be unique."
    for index, tool in enumerate(tools):
        if tool.get("type") not in (None, "custom"):
            continue
        at, schema = f"tools.{index}.custom", tool["input_schema"]
        if not re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", tool["name"]):
            yield f"{at}.name: String should match pattern '^[a-zA-Z0-9_-]{{1,64}}$'"
        if schema.keys() & {"oneOf", "anyOf", "allOf"}:
            yield f"{at}.input_schema: does not support oneOf, allOf, or anyOf at the top level"
        if schema.get("type") != "object":
            yield f"{at}.input_schema.type: Input should be 'object'"
        if tool.get("strict") and schema.get("additionalProperties") is not False:
            yield f"{at}: For 'object' type, 'additionalProperties' must be explicitly set to false"


def _fields(at: str, kind: str, value: Json) -> Iterator[str]:
    if kind in _FIELDS:
        required, optional = (set(names.split()) for names in _FIELDS[kind])
        yield from (f"{at}.{name}: Field required" for name in required - value.keys())
        extra = value.keys() - required - optional
        yield from (f"{at}.{name}: Extra inputs are not permitted" for name in extra)


def _messages(request: Request) -> Iterator[str]:
    for index, message in enumerate(request.body["messages"]):
        yield from _fields(f"messages.{index}", "message", message)
        if message["role"] not in ("user", "assistant", "system"):
            yield f"messages.{index}.role: Input should be 'user' or 'assistant'"
        if not message["content"]:
            yield f"messages.{index}: all messages must have non-empty content"
    for index, message in enumerate(request.messages):
        role, blocks = message["role"], message["content"]
        if role == "system" and (not index or request.messages[index - 1]["role"] != "user"):
            yield f"messages.{index}: a system message must follow a user message"
        lenient = role == "assistant" and len(blocks) > 1 and _is_old(request.model)
        for at, block in enumerate(blocks):
            yield from _block(f"messages.{index}.content.{at}", block, role, lenient)
        if blocks[-1]["type"] in prefix.THINKING:
            yield f"messages.{index}: The final block in an assistant message cannot be `thinking`."


def _block(at: str, block: Json, role: str, whitespace_passes: bool = False) -> Iterator[str]:
    kind = block["type"]
    yield from _fields(at, kind, block)
    if kind in (_USER_ONLY if role == "assistant" else _ASSISTANT_ONLY):
        yield f"{at}: `{kind}` blocks are not permitted in `{role}` messages"
    if kind == "text" and not block["text"]:
        yield f"{at}: text content blocks must be non-empty"
    if kind == "text" and block["text"].isspace() and not whitespace_passes:
        yield f"{at}: text content blocks must contain non-whitespace text"
    if kind == "text" and role == "user" and block.get("citations"):
        yield f"{at}.citations: Extra inputs are not permitted"
    if kind == "tool_use" and not re.fullmatch(r"[a-zA-Z0-9_-]+", block["id"]):
        yield f"{at}.tool_use.id: String should match pattern '^[a-zA-Z0-9_-]+$'"
    if kind == "tool_use" and not isinstance(block["input"], dict):
        yield f"{at}.tool_use.input: Input should be a valid dictionary"
    if kind == "tool_result":
        content = block.get("content")
        if block.get("is_error") and not content:
            yield f"{at}.tool_result: content cannot be empty if `is_error` is true"
        if block.get("is_error") and not _only_text(content):
            yield f"{at}.tool_result: all content must be type `text` if `is_error` is true"
        for index, inner in enumerate(content if isinstance(content, list) else ()):
            yield from _block(f"{at}.tool_result.content.{index}", inner, role)


def _only_text(content: Any) -> bool:
    return all(block["type"] == "text" for block in as_blocks(content))


def _calls(request: Request, memory: Memory) -> Iterator[str]:
    ids: set[str] = set()
    waiting: dict[str, Json] = {}  # The previous message's calls.
    on_server: dict[str, Json] = {}
    for index, message in enumerate(request.messages):
        blocks = message["content"]
        results = [block for block in blocks if block["type"] == "tool_result"]
        is_last = index == len(request.messages) - 1
        yield from _results(index, blocks, waiting)
        if message["role"] != "assistant" and len(results) < len(blocks):
            for id, call in on_server.items():
                yield (
                    f"messages.{index - 1}: `{call['name']}` tool use with id `{id}` was found "
                    f"without a corresponding `{call['name']}_tool_result` block"
                )
        for result in results if is_last else ():
            caller = waiting[result["tool_use_id"]].get("caller") or {}
            if caller.get("type", "").startswith("code_execution"):
                if not request.body.get("container"):
                    yield "container_id is required when there are pending tool uses from code"
                if not _only_text(result.get("content")):
                    yield f"messages.{index}: a result for a call from code must be text"
        waiting = {}
        for at, block in enumerate(blocks):
            where = f"messages.{index}.content.{at}"
            if block["type"] in ("tool_use", *SERVER_CALLS):
                if block["id"] in ids:
                    yield f"{where}: `tool_use` ids must be unique"
                ids.add(block["id"])
                (waiting if block["type"] == "tool_use" else on_server)[block["id"]] = block
            is_server_result = block["type"].endswith("_tool_result")
            if is_server_result and not on_server.pop(block["tool_use_id"], None):
                yield f"{where}: unexpected `tool_use_id` found in `{block['type']}` blocks"
    yield from _results(len(request.messages), [], waiting)
    tools = prefix.digest(request.body.get("tools"))
    for id in on_server:
        if memory.tools_at_server_call.get(id, tools) != tools:
            yield f"tools: cannot change while the server tool use `{id}` has no result"


def _results(index: int, blocks: list[Json], calls: dict[str, Json]) -> Iterator[str]:
    answered: set[str] = set()
    leading: set[str] = set()
    for at, block in enumerate(blocks):
        if block["type"] != "tool_result":
            continue
        id, where = block["tool_use_id"], f"messages.{index}.content.{at}"
        if id not in calls:
            yield (
                f"{where}: unexpected `tool_use_id` found in `tool_result` blocks: {id}. Each "
                "`tool_result` block must have a corresponding `tool_use` block in the previous "
                "message."
            )
        if id in answered:
            yield f"{where}: each tool_use must have a single result. Found several for {id}"
        if at == len(answered):
            leading.add(id)
        answered.add(id)
    if missing := [id for id in calls if id not in leading]:
        yield (
            f"messages.{index - 1}: `tool_use` ids were found without `tool_result` blocks "
            f"immediately after: {', '.join(missing)}."
        )


def _ending(request: Request, memory: Memory) -> Iterator[str]:
    last = request.messages[-1]
    text = last["content"][-1].get("text")
    paused = text is None or text.strip() in memory.paused_texts
    if last["role"] == "assistant" and not paused and not _is_old(request.model):
        yield (
            "This model does not support assistant message prefill. The conversation must end "
            "with a user message."
        )


def _images(request: Request) -> Iterator[str]:
    sources = [block["source"] for block in _nested(request) if block["type"] == "image"]
    max_mb = _MAX_IMAGE_MB[request.platform]
    max_px = 2000 if len(sources) > 20 else 8000
    for source in sources:
        if source["type"] != "base64":
            continue
        from PIL import Image

        if len(source["data"]) > max_mb * 2**20:
            yield f"messages: image exceeds {max_mb} MB maximum: {len(source['data'])} bytes"
        try:
            data = io.BytesIO(base64.b64decode(source["data"], validate=True))
            with Image.open(data, formats=_IMAGE_FORMATS) as image:
                media_type, size = image.get_format_mimetype(), image.size
        except (ValueError, OSError, Image.DecompressionBombError):
            yield "messages: Could not process image"
            continue
        if media_type != source["media_type"]:
            yield f"messages: Image does not match the provided media type {source['media_type']}"
        if max(size) > max_px:
            yield f"messages: image dimensions exceed max allowed size: {max_px} pixels"


def _thinking(request: Request) -> Iterator[str]:
    if not request.blocks("thinking"):
        return
    binding = request.body.get("thinking", {}).get("block_binding", {})
    bound = binding.get("prefix_mismatch_behavior") != "drop_block"
    previous = None
    for (index, blocks), before in zip(*prefix.read(request), strict=False):
        for at, block in enumerate(blocks):
            if block["type"] != "thinking":
                continue
            signature = block["signature"]
            invalid = f"messages.{index}.content.{at}: Invalid `signature` in `thinking` block"
            if not signature:
                yield invalid
            if signature.startswith(prefix.SIGNED):  # Others, as in recordings, cannot be checked.
                got = signature.split(".")
                want = prefix.sign(block["thinking"], before.digest, previous or "").split(".")
                if len(got) != len(want) or got[1] != want[1]:
                    yield f"{invalid}: `thinking` blocks cannot be modified"
                # The first block may have lost those before it; a later one may not.
                if bound and (got[2] != want[2] or (previous and got[3] != want[3])):
                    yield f"{invalid}. The block is bound to a different conversation."
            previous = signature
