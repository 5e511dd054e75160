"""One contract, on SQLite and on PostgreSQL. Then what only PostgreSQL has to get right."""

import asyncio
import contextlib
import socket
import time
import traceback

import asyncpg
import pytest

from backstream.errors import ConfigError, StoreError
from backstream.events import Attachment
from backstream.store import open_store
from backstream.store.base import UNSENT_FILE_S, Append, Conflict, Entry, Head, Key

KEY = Key("shop", "ann", "c1")
FILE = Attachment("f1", "notes.txt", "text/plain", 3)


class Ears:
    def __init__(self):
        self.keys, self.payloads, self.misses = asyncio.Queue(), asyncio.Queue(), asyncio.Queue()
        self.changed, self.received = self.keys.put_nowait, self.payloads.put_nowait

    def missed(self):
        self.misses.put_nowait(True)


@pytest.fixture(params=["sqlite", "postgres"])
def url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/chat.db"
    return request.getfixturevalue("database")


@pytest.fixture
async def join():
    async def join(url):
        store = await open_store(url, ears := Ears())
        store.ears = ears
        stack.push_async_callback(store.close)
        return store

    async with contextlib.AsyncExitStack() as stack:
        yield join


@pytest.fixture
async def store(join, url):
    return await join(url)


@pytest.fixture
async def other(join, url):
    return await join(url)


def adding(start, *entries, key=KEY, life=None, hold=False, due=None, title="Hi", files=()):
    """An entry is a record, or a record and its public events."""
    entries = [Entry(*(each if isinstance(each, tuple) else (each, None))) for each in entries]
    life = life or ascii(tuple(key))[:40] + str(hash(key))
    return Append(key, life, start, entries or [Entry(b"{}", None)], hold, due, title, files)


def named(conversation, user="ann", agent="shop"):
    return Key(agent, user, conversation)


async def ids(store, user="ann"):
    return [summary.id for summary in await store.summaries("shop", user, None, 1000)]


async def until(condition):
    while not await condition():
        await asyncio.sleep(0.02)


async def test_a_journal_reads_back_after_reopening(join, url):
    store = await join(url)
    assert await store.head(KEY) is None
    await store.append(adding(0, (b"1", b"[1]"), b"2", life="x", hold=True, due=0))
    assert await store.head(KEY) == Head("x", 2, 1, store.node, 0)
    await store.append(adding(2, (b"3", b"[3]"), (b"4", b"[4]"), life="x"))
    await store.append(adding(4, b"5", life="x"))
    await store.close()
    with pytest.raises(StoreError):
        await store.head(KEY)

    store = await join(url)
    assert await store.head(KEY) == Head("x", 5, 4, None, None)
    assert await store.records(KEY, 4) == [b"1", b"2", b"3", b"4"]
    assert await store.shown(KEY, 0, 5, 2) == [(1, b"[1]"), (3, b"[3]")]
    assert await store.shown(KEY, 1, 3, 9) == [(3, b"[3]")]
    assert await store.records(named("none"), 9) == await store.shown(named("none"), 0, 9, 9) == []


async def test_an_append_fits_only_the_end_of_its_own_journal(store):
    await store.append(adding(0, b"1", b"2", life="x"))
    for wrong in [
        adding(0, b"9", life="y"),
        adding(2, b"9", life="y"),
        adding(3, b"9", life="x"),
        adding(1, b"9", life="x"),  # It ends where the journal does, but repeats nothing.
        adding(2, b"9", life="x", key=named("none")),
    ]:
        with pytest.raises(Conflict):
            await store.append(wrong)
    assert await store.records(KEY, 9) == [b"1", b"2"]
    assert await ids(store) == ["c1"]


async def test_a_repeated_append_is_stored_once(store):
    for append in [adding(0, b"1"), adding(1, b"2", (b"3", b"[3]"))]:
        await asyncio.gather(store.append(append), store.append(append))
        await store.append(append)
    assert await store.records(KEY, 9) == [b"1", b"2", b"3"]


async def test_appends_keep_their_order_and_their_own_outcomes(store):
    keys = [named(f"c{number}") for number in range(200, 0, -1)]
    appends = [adding(n, b"%d" % n, key=key) for n in range(3) for key in keys]
    appends.insert(77, adding(50, key=keys[0]))
    outcomes = await asyncio.gather(*map(store.append, appends), return_exceptions=True)
    assert [index for index, outcome in enumerate(outcomes) if outcome] == [77]
    heads = await asyncio.gather(*map(store.head, [named("none"), *keys]))
    assert heads == [None, *(Head(adding(0, key=k).incarnation, 3, 0, None, None) for k in keys)]
    assert await store.records(keys[5], 3) == [b"0", b"1", b"2"]


async def test_a_cancelled_append_spoils_no_other(store):
    tasks = [asyncio.create_task(store.append(adding(0, key=named(id)))) for id in "abc"]
    await asyncio.sleep(0)
    tasks[1].cancel()
    await asyncio.gather(tasks[0], tasks[2])
    assert {"a", "c"} <= set(await ids(store))


async def test_the_holder_fences_others_until_it_lets_go_or_leaves(store, other):
    await store.append(adding(0, hold=True, due=0))
    assert (await other.head(KEY)).holder == store.node
    assert (await store.due("shop", 1), await other.due("shop", 1)) == ([KEY], [])
    with pytest.raises(Conflict):
        await other.append(adding(1))

    await store.append(adding(1, due=5))
    assert await other.due("shop", 4) == await other.due("bank", 5) == []
    assert await other.due("shop", 5) == [KEY]
    await other.append(adding(2, hold=True, due=0))
    with pytest.raises(Conflict):
        await store.append(adding(3))

    await other.close()
    assert (await store.head(KEY)).holder is None
    assert await store.due("shop", 1) == [KEY]
    await store.append(adding(3))
    assert await store.due("shop", time.time()) == []


async def test_of_two_racing_nodes_exactly_one_wins(store, other):
    keys = [named(f"c{number}") for number in range(100)]
    for start in range(4):
        race = [
            node.append(adding(start, node.node.encode(), key=key))
            for node, order in [(store, keys), (other, keys[::-1])]
            for key in order
        ]
        outcomes = await asyncio.gather(*race, return_exceptions=True)
        for key, first, second in zip(keys, outcomes, outcomes[::-1], strict=False):
            assert {type(first), type(second)} == {Conflict, type(None)}
            winner = other if first else store
            assert (await store.records(key, 9))[start:] == [winner.node.encode()]


async def test_others_hear_of_a_new_holder_and_of_a_deletion(store, other):
    await store.append(adding(0, hold=True))
    await store.append(adding(1, hold=True))
    await store.append(adding(0, key=named("c2")))
    await store.delete("shop", "ann", "c1")
    assert [await other.ears.keys.get() for _ in range(3)] == [KEY, named("c2"), KEY]


async def test_what_is_told_arrives_whole_and_in_order(store, other):
    payloads = [b"same", b"same", b"", b"a" * 50_000, "é\0🙂 \n".encode() * 100_000, b"end"]
    for _ in range(2):
        for payload in payloads:
            store.tell(other.node, payload)
            store.tell("gone", payload)
        assert [await other.ears.payloads.get() for _ in payloads] == payloads
    assert store.ears.payloads.empty()


async def test_odd_users_are_kept_apart_and_odd_text_survives(store, other):
    wide = "".join(chr(0x20000 + n * 7919 % 40_000) for n in range(512))  # It does not compress.
    users = ["ann", "Ann", "ann ", "é", "e\u0301", "%", "a'\";--", "\\x00", "{a,b}", "NULL", wide]
    keys = [named("c" * 128, user) for user in users]
    text = "a\0b\n\\x00 🙂"
    for key in keys:
        await store.put_file(key, Attachment("f", text, "text/plain", 2), b"\0\xff")
        await store.append(adding(0, ascii(key.user).encode(), key=key, title=text))
        assert await other.ears.keys.get() == key
    for key in keys:
        assert await store.records(key, 9) == [ascii(key.user).encode()]
        assert [each.title for each in await store.summaries("shop", key.user, None, 9)] == [text]
        assert (await store.file(key, "f")).name == text
        assert await store.file_data(key, "f") == b"\0\xff"
        assert await store.file(key, "f\0") is await store.file_data(key, "f\0") is None
        assert await store.delete("shop", key.user, None) == [key]


async def test_summaries_are_paged_by_last_update(store):
    for key in [*map(named, ["a", "b", "c", "a/call"]), named("d", "bob"), named("e", agent="x")]:
        await store.append(adding(0, key=key))
    await store.append(adding(1, key=named("a"), title="ignored"))
    assert await store.rename(named("c"), "New")
    assert not await store.rename(named("d"), "New")
    page = await store.summaries("shop", "ann", None, 2)
    page += await store.summaries("shop", "ann", page[-1].updated, 2)
    assert [(each.id, each.title) for each in page] == [("a", "Hi"), ("c", "New"), ("b", "Hi")]


async def test_deleting_takes_sub_agents_and_files_and_no_neighbour(store):
    doomed = [named("a"), named("a/call"), named("a/call/inner")]
    spared = [named("a-b"), named("a-b/call"), named("a0"), named("A"), named("a", "bob")]
    for key in doomed + spared:
        await store.append(adding(0, key=key))
        await store.put_file(key, FILE, b"abc")
    assert sorted(await store.delete("shop", "ann", "a")) == doomed
    for key in doomed:
        assert await store.head(key) is await store.file(key, "f1") is None
    for key in spared:
        assert (await store.records(key, 9), await store.file(key, "f1")) == ([b"{}"], FILE)
    for late in [adding(1, key=named("a")), adding(0, key=named("a/late"))]:
        with pytest.raises(Conflict):
            await store.append(late)
    await store.append(adding(0, b"new", key=named("a")))  # No old record is in its way.
    assert await store.records(named("a"), 9) == [b"new"]


async def test_deleting_a_user_leaves_nothing_of_theirs(store):
    keys = [named(f"c{number}") for number in range(250)]
    await asyncio.gather(*(store.append(adding(0, key=key)) for key in [*keys, named("c", "bob")]))
    await store.put_file(named("unsent"), FILE, b"abc")
    assert sorted(await store.delete("shop", "ann", None)) == sorted(keys)
    assert await store.file(named("unsent"), "f1") is None
    assert (await ids(store), await ids(store, "bob")) == ([], ["c"])


async def test_only_old_and_idle_conversations_expire(store):
    old = [named(f"old{number}") for number in range(250)] + [named("old1/call")]
    await asyncio.gather(*(store.append(adding(0, key=key)) for key in old))
    await store.append(adding(0, key=named("waiting"), due=time.time() + 99))
    await store.append(adding(0, key=named("old", agent="bank")))
    await store.append(adding(0, key=named("new")))
    await store.append(adding(0, key=named("new/call")))
    before = time.time()
    await store.append(adding(1, key=named("new")))
    assert await store.expire("shop", None) == []
    assert sorted(await store.expire("shop", before)) == sorted(old)
    assert await ids(store) == ["new", "waiting"]
    assert await store.head(named("new/call")) and await store.head(named("old", agent="bank"))


async def test_an_upload_expires_unless_it_is_sent(store, monkeypatch):
    await store.put_file(KEY, FILE, b"abc")
    await store.put_file(KEY, FILE, b"again")
    await store.put_file(KEY, Attachment("f2", "x", "text/plain", 1), b"x")
    await store.append(adding(0, files=["f1"]))
    await store.expire("shop", None)
    assert await store.file_data(KEY, "f2") == b"x"
    monkeypatch.setattr(f"{type(store).__module__}.UNSENT_FILE_S", -UNSENT_FILE_S)
    await store.expire("shop", None)
    assert (await store.file_data(KEY, "f1"), await store.file(KEY, "f2")) == (b"abc", None)
    assert await store.file(named("c1", "bob"), "f1") is None


# PostgreSQL alone


async def test_nodes_that_start_together_share_one_schema(join, cluster):
    url = cluster.database()
    stores = await asyncio.gather(*(join(url) for _ in range(8)))
    await stores[0].append(adding(0))
    assert [await store.ears.keys.get() for store in stores[1:]] == [KEY] * 7


async def test_two_appends_that_overlap_in_the_database_get_one_win(join, database):
    stores = [await join(database) for _ in range(2)]
    await stores[0].append(adding(0))
    db = await asyncpg.connect(database)
    await db.execute("BEGIN; SELECT FROM backstream.conversations FOR UPDATE")
    race = [asyncio.create_task(each.append(adding(1, each.node.encode()))) for each in stores]
    await until(lambda: db.fetchval("SELECT count(*) = 2 FROM pg_locks WHERE NOT granted"))
    await db.close()
    outcomes = await asyncio.gather(*race, return_exceptions=True)
    assert {type(each) for each in outcomes} == {Conflict, type(None)}


async def test_only_a_node_that_sweeps_for_the_agent_can_succeed_this_one(join, database):
    store, other = await join(database), await join(database)
    await store.due("shop", 0)
    await other.due("bank", 0)
    assert not await store.has_successor("shop")
    await other.due("shop", 0)
    assert await store.has_successor("shop")
    assert not await other.has_successor("shop")


async def test_a_job_that_cannot_be_stored_fails_alone(join, database):
    store = await join(database)
    appends = [adding(0, key=named("c", user)) for user in ["ann", "b\0b", "\ud800", "cy"]]
    outcomes = await asyncio.gather(*map(store.append, appends), return_exceptions=True)
    assert [type(each) for each in outcomes] == [type(None), StoreError, StoreError, type(None)]


async def test_commits_are_synced_whatever_the_database_prefers(join, cluster):
    url = cluster.database()
    name = url.rpartition("/")[2]
    cluster.sql(url, f"ALTER DATABASE {name} SET synchronous_commit = off")
    store = await join(url)
    check = "CHECK (current_setting('synchronous_commit') = 'on')"
    cluster.sql(url, f"ALTER TABLE backstream.records ADD {check}")
    await store.append(adding(0))
    assert await store.records(KEY, 1) == [b"{}"]


async def test_a_silent_node_is_declared_dead_and_its_locks_are_broken(join, cluster, database):
    # All that the manual asks of a role.
    role = "CREATE ROLE shop LOGIN PASSWORD 'a@b/c'; CREATE SCHEMA backstream AUTHORIZATION shop"
    cluster.sql(database, role)
    database = f"postgresql://shop:a%40b%2Fc@{database.partition('@')[2]}"
    store = await join(f"{database}?lease_s=0.5")
    await store.append(adding(0, due=0))
    settings = {"application_name": "backstream frozen", "search_path": "backstream"}
    frozen = await asyncpg.connect(database, server_settings=settings)
    await frozen.execute("SELECT beat('frozen', '0.5 s', true)")
    await frozen.execute("UPDATE conversations SET writer = 'frozen', held = true")
    await frozen.execute(
        "BEGIN; SELECT FROM conversations, nodes WHERE nodes.id = writer FOR UPDATE"
    )
    await until(lambda: store.due("shop", 1))
    await store.append(adding(1))
    assert frozen.is_closed()


async def test_all_look_again_when_a_node_comes_back_from_the_dead(join, cluster, database):
    store, other = await join(f"{database}?lease_s=1"), await join(database)
    await store.append(adding(0, hold=True))
    assert other.ears.misses.empty()
    cluster.sql(database, f"DELETE FROM backstream.nodes WHERE id = '{store.node}'")
    await asyncio.gather(store.ears.misses.get(), other.ears.misses.get())
    assert (await other.head(KEY)).holder == store.node


async def test_the_first_node_back_from_an_outage_gives_the_others_time(join, cluster, database):
    await (await join(database)).close()
    beat = "SELECT beat('first', '10 s', true); SELECT string_agg(id, ' ' ORDER BY id) FROM nodes;"
    script = f"""
        SET search_path = backstream;
        SELECT beat('late', '10 s', true); {beat}
        UPDATE nodes SET since = since - interval '1 h', seen = seen - interval '1 min';
        {beat}{beat}
        UPDATE nodes SET since = since - interval '4 s' WHERE id = 'first'; {beat}
    """
    assert cluster.sql(database, script).splitlines()[2::2] == [*["first late"] * 3, "first"]


async def test_a_dropped_listener_comes_back_and_says_so(join, cluster, database):
    store, other = await join(database), await join(database)
    await store.append(adding(0, hold=True))
    cluster.sql(database, "SELECT pg_terminate_backend(pid) FROM backstream.nodes")
    await asyncio.gather(store.ears.misses.get(), other.ears.misses.get())
    store.tell(other.node, b"hello")
    assert await other.ears.payloads.get() == b"hello"
    assert (await other.head(KEY)).holder == store.node


async def test_a_node_whose_appends_fail_is_unhealthy(join, cluster, database):
    store = await join(f"{database}?lease_s=1")
    cluster.sql(database, "ALTER TABLE backstream.records ADD CONSTRAINT broken CHECK (false)")
    with pytest.raises(StoreError) as caught:
        await store.append(adding(0))
    assert "ann" not in str(caught.value)  # PostgreSQL's own message quotes the row.
    with pytest.raises(StoreError, match="failing"):
        await store.check()
    cluster.sql(database, "ALTER TABLE backstream.records DROP CONSTRAINT broken")
    await store.append(adding(0))
    assert await store.records(KEY, 9) == [b"{}"]


async def test_work_waits_out_a_restart(join, cluster, database):
    store = await join(f"{database}?lease_s=60")
    await store.check()
    await asyncio.to_thread(cluster.stop)
    with pytest.raises(StoreError):
        await store.check()
    await asyncio.gather(store.append(adding(0)), asyncio.to_thread(cluster.start))
    assert await store.records(KEY, 9) == [b"{}"]


@pytest.mark.parametrize(
    ("url", "kind", "advice"),
    [
        ("test:hunter2@{host}/postgres", ConfigError, "password authentication failed"),
        ("test:hunter2@127.0.0.1:{closed}/postgres", StoreError, "PostgreSQL failed"),
        ("test:hunter2/x@{host}/postgres", ConfigError, "percent-encode"),
        ("test:x@hunter2@{host}/postgres", ConfigError, "percent-encode"),
        ("test:x#hunter2@{host}/postgres", ConfigError, "percent-encode"),
        ("test:hunter2?x@{host}/postgres", ConfigError, "percent-encode"),
        ("test:hunter2@{host}/postgres?lease_s=soon", ConfigError, "lease_s"),
        ("test:hunter2@{host}/postgres?sslmode=yes", ConfigError, "sslmode"),
    ],
)
async def test_a_bad_url_is_explained_without_its_password(cluster, url, kind, advice):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = url.format(host=f"127.0.0.1:{cluster.port}", closed=closed.getsockname()[1])
        with pytest.raises(kind, match=advice) as caught:
            await open_store(f"postgresql://{url}", Ears())
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


async def test_a_pooler_that_drops_notifications_is_refused_untouched(join, cluster, database):
    sent = bytearray()

    async def pool(client, to_client):
        async def forward():
            while data := await client.read(65536):
                sent.extend(data)
                to_server.write(data)
            to_server.close()

        server, to_server = await asyncio.open_connection("127.0.0.1", cluster.port)
        tasks.create_task(forward())
        with contextlib.closing(to_client), contextlib.suppress(EOFError, OSError):
            while head := await server.readexactly(5):
                body = await server.readexactly(int.from_bytes(head[1:]) - 4)
                if head[:1] != b"A":
                    to_client.write(head + body)

    async with asyncio.TaskGroup() as tasks:
        pooler = await asyncio.start_server(
            lambda *ends: tasks.create_task(pool(*ends)), "127.0.0.1"
        )
        url = database.replace(f":{cluster.port}/", f":{pooler.sockets[0].getsockname()[1]}/")
        with contextlib.closing(pooler), pytest.raises(ConfigError, match="session mode"):
            await join(f"{url}?sslmode=disable&lease_s=0.4")
    assert b"NOTIFY" in sent and b"SET " not in sent


async def test_a_database_that_cannot_be_used_is_refused(join, cluster, database):
    with pytest.raises(ConfigError, match='"nowhere" does not exist'):
        await join(cluster.url("nowhere"))
    with pytest.raises(ConfigError, match="UTF8"):
        await join(cluster.database("ENCODING 'LATIN1' TEMPLATE template0"))
    await (await join(database)).close()
    cluster.sql(database, "UPDATE backstream.format SET version = 99")
    with pytest.raises(ConfigError, match="newer Backstream"):
        await join(database)
