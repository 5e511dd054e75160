"""What one client can cost the others: parsing, slow transfers, and files that wait their turn."""

import asyncio
import contextlib
import io
import itertools
import json
import threading
import tracemalloc

import pytest
from support import PATIENCE_S, by_header, eventually, serving
from websockets.asyncio.client import connect

from backstream import files, plain
from backstream.conversation.conversation import Conversation
from backstream.errors import StoreError

BULK = "[" + "[]," * 300_000 + "[]]"  # As objects, 20 MB.
BODIES = {
    "/ai-sdk": '{"id":"c","x":A,"context":B,"messages":[{"role":"assistant","parts":A},'
    '{"id":"m","role":"user","parts":[{"type":"text","text":"\\ud83d!"}]}]}',
    "/ag-ui": '{"threadId":"c","runId":"r","state":A,"forwardedProps":B,"messages":['
    '{"role":"activity","content":A},{"id":"m","role":"user","content":"\\ud83d!"}]}',
}


@pytest.fixture
async def serve(make_agent, store):
    async with contextlib.AsyncExitStack() as stack:

        async def serve(**limits):
            app = make_agent(limits=limits).app(auth=by_header, store=store)
            return await stack.enter_async_context(serving(app))

        yield serve


@contextlib.contextmanager
def building_little():
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < 18_000_000
    finally:
        tracemalloc.stop()


@contextlib.asynccontextmanager
async def begun(server, request, rest=""):
    """A request whose client sends and reads nothing more."""
    reader, writer = await asyncio.open_connection("127.0.0.1", server.url.rpartition(":")[2])
    writer.write(f"{request} HTTP/1.1\r\nhost: x\r\nx-user: ada\r\n{rest}\r\n".encode())
    try:
        async with asyncio.timeout(PATIENCE_S):
            yield reader
    finally:
        writer.transport.abort()


async def until_status(server, status):
    while (await server.http("GET", "/conversations")).status != status:
        await asyncio.sleep(0.005)


@pytest.mark.parametrize("path", BODIES)
async def test_only_what_is_read_of_a_body_is_built_and_that_is_bounded(serve, claude, path):
    claude.script("Hello.")
    server = await serve()

    def post(ignored, read):
        body = BODIES[path].replace(":A", f":{ignored}").replace(":B", f":{read}")
        return server.http("POST", path, data=io.BytesIO(body.encode()))

    with building_little():
        assert "too many values" in (await post("0", BULK)).data["message"]
        assert "nested" in (await post("0", "[" * 101 + "]" * 101)).data["message"]
        assert (await post(BULK, "{}")).status == 200
    assert (await server.tab()).outline == ["> \ufffd!", "Hello.", "<complete>"]


async def test_a_frame_is_bounded_by_its_values_and_not_by_its_text(serve, claude):
    claude.script("Hello.")
    tab = await (await serve()).tab()
    with building_little():
        await tab.socket.send(f'{{"type":"answer","id":"\\ud83d","value":{BULK}}}')
        error = await tab.until("error")
    assert (error.id, "too many values" in error.message) == ("\ufffd", True)
    assert (await tab.ask('"\\' + "[{," * 60_000)).reason == "complete"


def test_every_run_of_escapes_is_read_as_python_would_with_surrogates_replaced():
    for run in itertools.product([r"\ud83d", r"\uDE00", r"\\", "ud83d", r"\""], repeat=4):
        text = f'"{"".join(run)}"'
        assert plain.loads(text.encode()) == plain.clean(json.loads(text))


async def test_what_is_malformed_counts_too(serve):
    server = await serve(max_commands_per_minute=2, max_connects_per_minute=2)
    tab = await server.tab()
    for _ in range(5):  # Over the limit, also if a new minute begins on the way.
        await tab.socket.send("{")
    await tab.until("error", code="rate_limited")
    for path in BODIES:
        posts = [await server.http("POST", path, data="{", user=path) for _ in range(5)]
        assert {response.status for response in posts} == {400, 429}


@pytest.mark.parametrize("path", ["/conversations/c/files/ID", "/ai-sdk/c/messages"])
async def test_a_stalled_download_counts_as_a_connection_until_it_is_dropped(
    make_agent, claude, store, path
):
    agent = make_agent(limits={"max_connections_per_user": 1, "send_timeout_s": 0.3})
    app, sent = agent.app(auth=by_header, store=store), []

    async def stalling(scope, receive, send):
        async def take_two(message):
            sent.append(message)
            await (asyncio.Future() if len(sent) > 2 else send(message))

        await app(scope, receive, take_two if scope.get("query_string") == b"stall" else send)

    claude.script(text := "word " * 40_000)
    async with serving(stalling) as server:
        file = (await server.http("POST", "/conversations/c/files", data=text)).data
        await (tab := await server.tab()).ask("Hi")
        await tab.close()
        await until_status(server, 200)
        path = path.replace("ID", file["id"])
        assert text in str((await server.http("GET", path)).data)
        async with begun(server, f"GET {path}?stall") as reader:
            await eventually(lambda: len(sent) > 2)
            assert (await server.http("GET", "/conversations")).status == 429
            assert len(await reader.read()) < len(text)
            await until_status(server, 200)


@pytest.mark.parametrize("path", ["/conversations/c/files", *BODIES])
async def test_a_body_that_stops_arriving_is_refused(serve, path):
    server = await serve(send_timeout_s=0.05)
    async with begun(server, f"POST {path}", "content-length: 9\r\n") as reader:
        assert b" 400 " in await reader.readuntil(b"stopped arriving")


async def test_a_users_files_hold_up_no_other_user_and_a_slow_upload_nobody(serve, monkeypatch):
    server, finish, entered, prepare = await serve(), threading.Event(), [], files.prepare

    def slowly(name, data):
        if name == "slow":
            entered.append(name)
            finish.wait(2 * PATIENCE_S)
        return prepare(name, data)

    def upload(name, user):
        return server.http("POST", f"/conversations/c/files?name={name}", data="x", user=user)

    monkeypatch.setattr(files, "prepare", slowly)
    async with begun(server, "POST /conversations/c/files", "content-length: 9\r\n"):
        slow = asyncio.gather(*[upload("slow", "ada") for _ in range(4)])
        try:
            await eventually(lambda: entered)
            assert [(await upload("quick", "bob")).status for _ in range(2)] == [200, 200]
        finally:
            finish.set()
        assert {response.status for response in await slow} == {200}


async def test_a_close_reason_fits_its_frame(serve):
    url = f"{(await serve()).url.replace('http', 'ws', 1)}/ai-sdk"
    async with connect(url, additional_headers={"x-user": "ada"}, proxy=None) as socket:
        await socket.send(json.dumps({"type": "é" * 80, "requestId": "1"}))
        await socket.wait_closed()
    assert (socket.close_code, socket.close_reason[-1]) == (4400, "é")


async def test_a_socket_that_the_store_fails_is_logged(serve, monkeypatch, caplog):
    async def fail(*_):
        raise StoreError("secret: disk I/O error")

    server = await serve()
    monkeypatch.setattr(Conversation, "watch", fail)
    tab = await server.tab(sync=False)
    assert await tab.close_code() == 1013
    assert ("secret" in caplog.text, "secret" in tab.socket.close_reason) == (True, False)
