"""Installed outside the checkout, with no Node and no extras, the demo works."""

import asyncio
import contextlib
import importlib.metadata
import re
import shutil
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from support import Server

ROOT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check", "-q"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]


def run(*command, **options):
    ended = subprocess.run(command, capture_output=True, text=True, **options)
    assert ended.returncode == 0, ended.stderr
    return ended.stdout


def needed(requirements, extras=(), found=None):
    """The installed distributions that these requirements bring in, by name and extra."""
    found = {} if found is None else found
    for wanted in map(Requirement, requirements):
        marker = wanted.marker
        if not marker or any(marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            key = (canonicalize_name(wanted.name), *sorted(wanted.extras))
            if key not in found:
                found[key] = importlib.metadata.distribution(wanted.name)
                needed(found[key].requires or (), wanted.extras, found)
    return found


def package_files(folder):
    files = (path for path in (folder / "backstream").rglob("*") if path.is_file())
    return {it.relative_to(folder): it.read_bytes() for it in files if it.suffix != ".pyc"}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository of the sources as they are now, committed or not."""
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(ROOT / "src", folder / "src")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-C", folder, "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    run(*git, "init")
    run(*git, "add", ".")
    run(*git, "commit", "--no-gpg-sign", "--no-verify", "-m", "Sources")
    return folder


@pytest.fixture(scope="module")
def installed(repository, tmp_path_factory):
    """A new virtual environment, with our wheel and only the dependencies that it declares.

    Those are linked from this one, which needs no network and takes no time.
    """
    folder = tmp_path_factory.mktemp("installed")
    run(*PIP, "wheel", *OFFLINE, "--wheel-dir", folder, repository)
    venv.create(folder, symlinks=True)
    [wheel], [site] = folder.glob("*.whl"), folder.glob("lib/*/site-packages")
    run(*PIP[:3], "--python", folder / "bin/python", *PIP[3:], "install", *OFFLINE, wheel)
    [ours] = importlib.metadata.distributions(path=[str(site)])
    for each in needed(ours.requires).values():
        for name in {file.parts[0] for file in each.files} - {"..", "__pycache__"}:
            if not (site / name).exists():
                (site / name).symlink_to(each.locate_file(name))
    return folder


def test_a_wheel_and_a_git_url_install_every_file(repository, installed, tmp_path):
    run(
        *PIP,
        "install",
        *OFFLINE,
        "--no-compile",
        "--target",
        tmp_path,
        f"git+{repository.as_uri()}",
    )
    [site] = installed.glob("lib/*/site-packages")
    assert package_files(tmp_path) == package_files(site) == package_files(repository / "src")
    assert (tmp_path / "bin/backstream").exists()


async def test_the_demo_works_and_uses_no_key(installed, claude, tmp_path):
    env = {"PATH": str(installed / "bin"), "HOME": str(tmp_path), "TMPDIR": str(tmp_path)}
    demo = await asyncio.create_subprocess_exec(
        *("backstream", "demo", "--port", "0"),
        cwd=tmp_path,
        env=env | claude.env,
        stdout=subprocess.PIPE,
    )
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(demo.communicate)
        stack.callback(demo.terminate)
        said = (await demo.stdout.readuntil(b"stops)")).decode()
        assert "scripted" in said
        server = Server(re.search(r"http://[\d.:]+", said)[0], stack)
        page = (await server.http("GET", "/")).data.decode()
        files = re.findall(r'(?:src|href)="([^"]+)"', page)
        assert {(await server.http("GET", f"/{file}")).status for file in files} == {200}
        tab = await server.tab()
        assert (await tab.ask("What is the weather in London?")).reason == "complete"
    assert "[done] Checking the weather in London" in tab.outline
    assert "London" in tab.transcript.answer
    assert claude.requests == []


WITHOUT_EXTRAS = """
import asyncio
from importlib.util import find_spec
import anthropic
from backstream import Agent, BackstreamError, MCPServer

# With these installed, the attempts below would look for credentials and servers.
assert not any(map(find_spec, ["asyncpg", "boto3", "google", "mcp"]))

def turn(client=None, **options):
    asyncio.run(Agent("claude-sonnet-5-6", client=client).run("Hi", **options))

AWS = {"aws_region": "us-east-1", "aws_access_key": "dummy", "aws_secret_key": "dummy"}
GOOGLE = {"region": "global", "project_id": "shop"}
for attempt in (
    lambda: MCPServer(command="notes"),
    lambda: turn(store="postgresql:///chat?host=/nonexistent"),
    lambda: turn(files={"photo.heic": b"\\0\\0\\0\\x18ftypheic" + bytes(64)}),
    lambda: turn(anthropic.AsyncAnthropicBedrock(**AWS, base_url=URL)),
    lambda: turn(anthropic.AsyncAnthropicVertex(**GOOGLE, base_url=URL)),
):
    try:
        attempt()
    except BackstreamError as error:
        print(error)
"""


def test_each_missing_extra_gives_the_install_command(installed, claude, tmp_path):
    script = f"URL = {claude.url!r}{WITHOUT_EXTRAS}"
    said = run(installed / "bin/python", "-c", script, cwd=tmp_path, env=claude.env)
    extras = re.findall(r"pip install 'backstream\[(\w+)\]'", said)
    assert extras == ["mcp", "postgres", "files", "bedrock", "vertex"], said


def test_every_dependency_is_pinned():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pinned = {canonicalize_name(line.split("==")[0]) for line in lines if "==" in line}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lists = [project["dependencies"], *project["optional-dependencies"].values()]
    declared = [line for each in lists for line in each if not line.startswith("backstream")]
    assert {name for name, *_ in needed(declared)} - pinned == set()
