import os

import pytest
from postgres import Cluster
from support import MODEL, by_header, serving

from backstream import Agent, Limits
from backstream.testing import FakeClaude

# Before any test or child process can pick up a real key or address.
for name in [name for name in os.environ if name.startswith("ANTHROPIC_")]:
    del os.environ[name]


@pytest.fixture
def claude():
    """A test that means to send a bad request clears `claude.requests` afterwards."""
    with FakeClaude() as claude:
        yield claude
    assert [request.why for request in claude.rejected] == []


@pytest.fixture
def store(tmp_path):
    return f"sqlite:///{tmp_path / 'chat.db'}"


@pytest.fixture
async def make_agent(claude, monkeypatch):
    """Agents on the default client, which the environment points at the stand-in."""
    for name, value in claude.env.items():
        monkeypatch.setenv(name, value)
    made = []

    def make(model=MODEL, *, limits=None, **settings):
        quick = {"retry_base_s": 0.001, "sweep_s": 0.05} | (limits or {})
        made.append(Agent(model, limits=Limits(**quick), **settings))
        return made[-1]

    yield make
    for agent in made:
        await agent.aclose()


@pytest.fixture
def agent(make_agent):
    return make_agent()


@pytest.fixture
def app(agent, store):
    return agent.app(auth=by_header, store=store)


@pytest.fixture
async def server(app):
    async with serving(app) as server:
        yield server


@pytest.fixture(scope="module")
def cluster():
    with Cluster() as cluster:
        yield cluster


@pytest.fixture
def database(cluster):
    cluster.sql(cluster.url(), "DROP SCHEMA IF EXISTS backstream CASCADE")
    return cluster.url()
