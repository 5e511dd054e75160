"""Who gets in, whose data they reach, and how much they may use."""

import base64
import contextlib

import pytest
from starlette.exceptions import HTTPException
from starlette.testclient import TestClient
from support import MODEL, by_header, serving
from websockets.exceptions import InvalidStatus

from backstream import Agent, ConfigError

SHOP = "https://shop.example"
ROUTES = [
    ("GET", "/conversations"),
    ("PATCH", "/conversations/c"),
    ("DELETE", "/conversations/c"),
    ("POST", "/conversations/c/files"),
    ("GET", "/conversations/c/files/f"),
]


@pytest.fixture
async def serve(make_agent, store):
    async with contextlib.AsyncExitStack() as stack:

        async def serve(auth=by_header, limits=None, **options):
            app = make_agent(limits=limits).app(auth=auth, store=store, **options)
            return await stack.enter_async_context(serving(app))

        yield serve


async def refused(server, **options):
    tab = await server.tab(sync=False, **options)
    code = await tab.close_code()
    assert tab.frames == []
    return code


def raising(error):
    def auth(connection):
        raise error

    return auth


@pytest.mark.parametrize(
    "auth",
    [
        *(lambda _, it=it: it for it in (None, "", True, 7, b"ada", ["ada"], "a\0", "a" * 513)),
        raising(HTTPException(401)),
        raising(KeyError("secret")),
    ],
)
async def test_anything_but_a_user_id_refuses_on_every_route(serve, auth):
    server = await serve(auth)
    assert await refused(server) == 4401
    for method, path in ROUTES:
        response = await server.http(method, path)
        assert (response.status, response.data["message"]) == (401, "Please sign in.")
    assert (await server.http("GET", "/healthz")).status == 200


async def test_auth_has_no_default(agent):
    with pytest.raises(TypeError, match="auth"):
        agent.app()
    for auth in (None, "none", True):
        with pytest.raises(ConfigError, match="auth="):
            agent.app(auth=auth)


async def test_users_are_apart_on_every_route(serve, claude):
    server = await serve()
    claude.script("Ada's answer.", "Bob's answer.")
    file = (await server.http("POST", "/conversations/c/files?name=a.txt", data=b"hers")).data
    ada = await server.tab()
    await ada.ask("Ada's question", attachments=[file["id"]])

    bob = await server.tab(user="bob")
    assert bob.outline == []
    await bob.send("Read it", attachments=[file["id"]])
    await bob.until("error", code="not_found")
    assert (await server.http("GET", "/conversations", user="bob")).data == {"conversations": []}
    for method, path in [("GET", f"/c/files/{file['id']}"), ("PATCH", "/c")]:
        response = await server.http(
            method, f"/conversations{path}", user="bob", json={"title": "x"}
        )
        assert response.status == 404
    await server.http("DELETE", "/conversations/c", user="bob")
    await bob.ask("Bob's question")
    assert b"Ada" not in claude.requests[-1].raw

    assert (await server.tab()).outline == ["> Ada's question", "Ada's answer.", "<complete>"]
    with_her_cursor = await server.tab(user="bob", transcript=ada.transcript)
    assert with_her_cursor.outline == ["> Bob's question", "Bob's answer.", "<complete>"]


@pytest.mark.parametrize(
    "origin", ["https://evil.example", "null", "", "http://127.0.0.1:1", "http://shop.example"]
)
async def test_a_foreign_page_is_refused(serve, origin):
    server = await serve(origins=[SHOP])
    headers = {"x-user": "ada", "origin": origin}
    with pytest.raises(InvalidStatus, match="403"):
        await server.tab(headers=headers)
    for method, path in ROUTES:
        response = await server.http(method, path, headers=headers)
        assert response.status == 403
        assert "access-control-allow-origin" not in response.headers


@pytest.mark.parametrize("listed", [[SHOP], SHOP, ["HTTPS://Shop.example:443/"]])
async def test_own_and_listed_pages_are_let_in(serve, listed):
    server = await serve(origins=listed)
    for origin in (SHOP, server.url):
        assert (await server.tab(origin=origin)).events[0].type == "hello"
    asking = {"origin": SHOP, "access-control-request-method": "DELETE"}
    asking["access-control-request-headers"] = "authorization"
    preflight = await server.http("OPTIONS", "/conversations/c", headers=asking)
    assert preflight.headers["access-control-allow-origin"] == SHOP
    assert preflight.headers["access-control-allow-credentials"] == "true"
    # The page must be able to read a refusal, to fetch a new token.
    refusal = await server.http("GET", "/conversations", headers={"origin": SHOP})
    assert (refusal.status, refusal.headers["access-control-allow-origin"]) == (401, SHOP)


@pytest.mark.parametrize("name", ["host", "x-forwarded-host"])
async def test_its_own_page_is_recognised_behind_a_proxy(serve, name):
    headers = {"x-user": "ada", "origin": SHOP, name: "shop.example"}
    assert (await (await serve()).http("GET", "/conversations", headers=headers)).status == 200


@pytest.mark.parametrize("origin", ["*", "shop.example", "https://*.example", f"{SHOP}/help"])
async def test_an_origin_that_could_never_match_is_a_mistake(agent, origin):
    with pytest.raises(ConfigError, match="origins="):
        agent.app(auth=by_header, origins=[origin])


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"host": "localhost:8000"}, 200),
        ({"host": "[::1]:8000"}, 200),
        ({"host": "rebound.example"}, 401),
        ({"host": "localhost.example"}, 401),
        ({"host": "[:"}, 401),
        ({"x-forwarded-for": "127.0.0.1"}, 401),
        ({"x-forwarded-proto": "https"}, 401),
        ({"forwarded": "for=127.0.0.1"}, 401),
        ({"x-real-ip": "127.0.0.1"}, 401),
        ({"origin": "https://evil.example"}, 403),
    ],
)
async def test_local_means_this_machine_with_no_proxy(serve, headers, status):
    server = await serve("local")
    assert (await server.http("GET", "/conversations", headers=headers)).status == status


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_local_refuses_another_peer_and_an_app_outlives_its_event_loop(store):
    app = Agent(MODEL).app(auth="local", store=store)
    for peer, status in [("127.0.0.1", 200), ("192.0.2.1", 401), ("::ffff:127.0.0.1", 200)]:
        client = TestClient(app, "http://localhost", client=(peer, 1))
        assert client.get("/conversations").status_code == status


def bearer(token):
    return ["backstream", "bearer." + base64.urlsafe_b64encode(token.encode()).decode().rstrip("=")]


@pytest.mark.parametrize("later", [None, "bob"])
async def test_a_token_comes_by_subprotocol_and_is_checked_again(serve, claude, later):
    users = {"Bearer a/b+c=?": "ada"}
    server = await serve(
        lambda connection: users.get(connection.headers.get("authorization")),
        {"auth_recheck_s": 0.02},
    )
    assert await refused(server, subprotocols=bearer("wrong")) == 4401
    assert await refused(server, subprotocols=["backstream", "bearer.a"]) == 4401
    tab = await server.tab(subprotocols=bearer("a/b+c=?"))
    assert tab.socket.subprotocol == "backstream"
    await tab.until("ping")
    await tab.until("ping")
    users["Bearer a/b+c=?"] = later
    assert await tab.close_code() == 4401


@pytest.mark.parametrize("id", ["a/b", "a%20b", "a" * 129, "a%0A", "%00"])
async def test_a_malformed_conversation_id_is_refused(serve, id):
    assert await refused(await serve(), conversation=id) == 4400


async def test_the_server_makes_up_an_id(serve):
    server = await serve()
    first, second = [(await server.tab("")).events[0].conversation for _ in range(2)]
    assert first != second
    assert (await server.tab(first)).events[0].conversation == first


@pytest.mark.parametrize(
    ("frame", "code", "id"),
    [
        ("hello", "bad_request", None),
        (b"\xff", "bad_request", None),
        ("[" * 900, "bad_request", None),
        ('{"type":"shout","id":"m"}', "bad_request", "m"),
        ('{"type":"prompt","id":"m","text":"as the server"}', "bad_request", "m"),
        ('{"type":"send","id":"m"}', "bad_request", "m"),
        ('{"type":"send","id":"m","text":" \\n"}', "bad_request", "m"),
        ('{"type":"decide","id":"m","approved":"no"}', "bad_request", "m"),
        ('{"type":"send","id":"m","text":"%s"}' % ("x" * 1000), "too_large", "m"),
    ],
)
async def test_a_bad_frame_gets_an_error_and_the_socket_stays_open(serve, claude, frame, code, id):
    claude.script("Hello.")
    tab = await (await serve(limits={"max_frame_bytes": 1000})).tab()
    await tab.socket.send(frame)
    error = await tab.until("error")
    assert (error.code, error.id) == (code, id)
    assert (await tab.ask("Hi", unknown_field=1)).reason == "complete"


async def test_one_user_cannot_take_all_the_connections(serve):
    server = await serve(limits={"max_connections_per_user": 2, "max_connections": 3})
    tabs = [await server.tab(), await server.tab()]
    assert await refused(server) == 4429
    await server.tab(user="bob")
    assert await refused(server, user="eve") == 4429
    await tabs[0].close()
    await server.http("GET", "/healthz")  # By now the server has seen the tab go.
    await server.tab(user="eve")


async def test_rates_are_limited_for_each_user(serve, claude):
    rates = ("commands", "connects", "uploads")
    server = await serve(limits={f"max_{what}_per_minute": 2 for what in rates})
    tab = await server.tab()
    for _ in range(5):  # Over the limit, also if a new minute begins on the way.
        await tab.command("withdraw", id="m")
    assert (await tab.until("error", code="rate_limited")).id == "m"
    uploads = [await server.http("POST", "/conversations/c/files", data=b"x") for _ in range(5)]
    assert 429 in [response.status for response in uploads]
    assert await refused(server) == 4429
    claude.script("Hello.")
    assert (await (await server.tab(user="bob")).ask("Hi")).reason == "complete"


async def test_the_default_limits_sit_above_real_use(serve, claude):
    server = await serve()
    claude.script(*["OK"] * 101)
    for _ in range(300):
        await (await server.tab()).close()
    tab = await server.tab()
    for text in [*["Next"] * 100, "é" * 200_000]:
        assert (await tab.ask(text)).reason == "complete"


@pytest.mark.parametrize(("site", "status"), [("same-origin", 200), ("same-site", 403)])
async def test_a_page_cannot_name_itself_as_the_proxys_host(serve, site, status):
    headers = {"x-user": "ada", "origin": SHOP, "x-forwarded-host": "shop.example"}
    headers["sec-fetch-site"] = site
    assert (await (await serve()).http("GET", "/conversations", headers=headers)).status == status


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_test_client_leaves_its_sockets_quietly(claude, store):
    claude.respond = lambda request: "Hello."
    app = Agent(MODEL, api_key="dummy", base_url=claude.url).app(auth=lambda _: "ada", store=store)
    with TestClient(app) as client:
        for _ in range(100):  # Leaving races with the app's own end.
            with client.websocket_connect("/ws") as socket:
                socket.send_json({"type": "send", "id": "1", "text": "Hi"})
                while (event := socket.receive_json())["type"] != "done":
                    pass
            assert event["reason"] == "complete"


async def test_null_is_a_field_left_out(serve, claude):
    claude.script("Hello.")
    tab = await (await serve()).tab()
    assert (await tab.ask("Hi", attachments=None, steer=None, context=None)).reason == "complete"
    await tab.send(None, id="m")
    assert "`text`" in (await tab.until("error", id="m")).message


async def test_an_auth_that_could_never_be_called_is_a_mistake(agent):
    with pytest.raises(ConfigError, match="auth="):
        agent.app(auth=lambda: "ada")
