"""The two short ways that a delta takes: from Claude's connection, and into the client's."""

import asyncio
import contextlib
import contextvars
import re
import ssl
import subprocess

import pytest
import uvloop
from support import MODEL, serving_process, turn

from backstream import Agent, ConfigError, Limits
from backstream.testing import FakeClaude, Gate, Reply, ToolUse

SSE = (
    b'data: {"type":"message_start","message":{}}\n\n'
    b'data: {"type":"content_block_start","content_block":{"type":"text","text":"Hi."}}\n\n'
    b'data: {"type":"content_block_stop","index":0}\n\n'
    b'data: {"type":"message_delta","delta":{"stop_reason":"end_turn"}}\n\n'
    b'data: {"type":"message_stop"}\n\n'
)
OK = b"HTTP/1.1 200 OK\r\n"
SIZED = OK + b"content-length: %d\r\n\r\n%b" % (len(SSE), SSE)
UNENDED = OK + b"transfer-encoding: chunked\r\n\r\n%x\r\n%b\r\n" % (len(SSE), SSE)
CLOSE = None


@contextlib.asynccontextmanager
async def endpoint(*responses, tls=None):
    """Answers each request with the next bytes. `CLOSE` hangs up after the response before it."""
    script, heads, connections = list(responses), [], []

    async def talk(reader, writer):
        connections.append(asyncio.current_task())
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError):
            while not script or script[0] is not CLOSE:
                heads.append(head := (await reader.readuntil(b"\r\n\r\n")).decode())
                await reader.readexactly(int(re.search(r"(?i)content-length: (\d+)", head)[1]))
                writer.write(script.pop(0))
            script.pop(0)

    async with await asyncio.start_server(talk, "127.0.0.1", 0, ssl=tls) as server:
        url = f"{'https' if tls else 'http'}://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        yield url, heads, connections
        await asyncio.gather(*connections)


async def answers(url, count=1, **settings):
    settings = {"api_key": "dummy", "base_url": url} | settings
    agent = Agent(MODEL, limits=Limits(retry_base_s=0.001, max_attempts=2), **settings)
    try:
        return [(await turn(agent)).text for _ in range(count)]
    finally:
        await agent.aclose()


@pytest.mark.parametrize(
    ("responses", "opened"),
    [
        ([SIZED, SIZED], 1),
        ([UNENDED + b"0\r\n\r\n", SIZED], 1),
        ([b"HTTP/1.1 103 Early Hints\r\n\r\n" + SIZED, SIZED], 1),
        ([UNENDED, SIZED], 2),
        ([SIZED, CLOSE, SIZED], 2),
        ([SIZED.replace(OK, OK + b"connection: close\r\n"), SIZED], 2),
        ([OK + b"\r\n" + SSE, CLOSE, SIZED], 2),
        ([b"", CLOSE, SIZED, SIZED], 2),
        ([b"SSH-2.0\r\n", SIZED, SIZED], 2),
        ([b"HTTP/1.1 502 Bad Gateway\r\n\r\n" + b"<p>\xff" * 20_000, SIZED, SIZED], 2),
    ],
    ids=lambda value: value if isinstance(value, int) else "",
)
async def test_a_connection_is_used_again_only_after_a_clean_response(responses, opened):
    async with endpoint(*responses) as (url, _, connections):
        assert await answers(url, 2) == ["Hi.", "Hi."]
    assert len(connections) == opened


async def test_the_request_has_the_sdks_headers_and_a_pasted_key_is_trimmed():
    async with endpoint(SIZED) as (url, heads, _):
        await answers(f"{url}/gateway", api_key=" dummy\n")
    assert heads[0].startswith("POST /gateway/v1/messages HTTP/1.1\r\n")
    assert re.search(r"\b(Bearer|x-api-key:) +dummy\r\n", heads[0])
    assert "\r\nanthropic-version: " in heads[0]


async def test_a_key_cannot_add_a_header_and_is_not_quoted():
    with pytest.raises(ConfigError) as caught:
        await answers("http://127.0.0.1:1", api_key="secret\r\nx-other: 1")
    assert "secret" not in str(caught.value)


async def test_a_proxy_from_the_environment_is_used(monkeypatch):
    async with endpoint(SIZED) as (proxy, heads, _):
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("http_proxy", proxy)
        assert await answers(f"{proxy}/behind") == ["Hi."]
    assert heads[0].startswith(f"POST {proxy}/behind/v1/messages ")


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
@pytest.mark.parametrize(
    ("name", "trusted", "text"),
    [("IP:127.0.0.1", True, "Hi."), ("IP:127.0.0.1", False, ""), ("DNS:other.test", True, "")],
)
def test_tls_needs_a_trusted_certificate_for_that_host(
    tmp_path, monkeypatch, run, name, trusted, text
):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    files = ["-addext", f"subjectAltName={name}", "-keyout", key, "-out", certificate]
    subprocess.run([*command.split(), *files], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    if trusted:
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))

    async def main():
        async with endpoint(SIZED, SIZED, CLOSE, SIZED, tls=tls) as (url, heads, _):
            assert await answers(url, 3) == [text] * 3
        assert bool(heads) == bool(text)

    run(main())


async def test_a_reused_connection_carries_no_context_variable():
    tenant = contextvars.ContextVar("tenant")
    async with FakeClaude(*[ToolUse("work", {}), "Done."] * 2, keep_alive=True) as claude:
        agent = Agent(MODEL, api_key="dummy", base_url=claude.url)
        agent.tool(lambda: "", name="work", status=lambda: f"For {tenant.get()}")
        for name in ("one", "two"):
            tenant.set(name)
            assert (await turn(agent)).items[1].label == f"For {name}"
        await agent.aclose()


async def test_a_request_of_many_pieces_arrives_whole(agent, claude):
    files = {f"{number}.txt": f"line {number}\n".encode() * 50_000 for number in range(3)}
    claude.script("Read.")
    await turn(agent, files=files)
    sent = [block["source"]["data"].encode() for block in claude.requests[0].blocks("document")]
    assert sent == list(files.values())


async def test_serve_frames_text_of_any_size_in_order_also_for_a_slow_reader(claude, tmp_path):
    (tmp_path / "bare.py").write_text(f"import backstream\nagent = backstream.Agent({MODEL!r})")
    overhead = len('{"type":"text","text":""}')
    sizes = [125, 126, 2**16 - 1, 2**16]
    texts = ["x" * (size - overhead) for size in sizes]
    gates = [Gate() for _ in texts]
    parts = [part for pair in zip(texts, gates, strict=True) for part in pair]
    rest = "".join(f"{number:é>999} " for number in range(8000))
    claude.script(Reply(*parts, rest, chunk=2**16))
    async with serving_process(tmp_path, "bare:agent", claude.env) as server:
        tab, slow = await server.tab(), await server.tab(max_queue=1)
        await tab.send("Hi")
        for text, gate in zip(texts, gates, strict=True):
            await tab.until("text", text=text)
            gate.open()
        await tab.done()
        await slow.done()
    assert tab.transcript.text == slow.transcript.text == "".join(texts) + rest


MASKED = """
import backstream, fastapi

def masking(app):
    async def masked(scope, receive, send):
        async def mask(message):
            if "text" in message:
                message["text"] = message["text"].replace("1234", "****")
            await send(message)
        await app(scope, receive, mask)
    return masked

chat = backstream.Agent("claude-sonnet-5-6").app(auth="local")
api = fastapi.FastAPI()
"""


@pytest.mark.parametrize(
    "last", ["api.mount('/', masking(chat))", "api.mount('/', chat); api.add_middleware(masking)"]
)
async def test_serve_takes_no_frame_past_an_applications_middleware(claude, tmp_path, last):
    (tmp_path / "masked.py").write_text(MASKED + last)
    claude.script(Reply("PIN 1234", chunk=50))
    async with serving_process(tmp_path, "masked:api", claude.env) as server:
        tab = await server.tab()
        await tab.ask("Hi")
    assert tab.transcript.text == "PIN ****"
