"""A throwaway PostgreSQL cluster on loopback, with its default durability."""

import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path


def _binaries():
    packaged = Path("/usr/lib/postgresql").glob("*/bin/initdb")
    found = shutil.which("initdb") or max(packaged, default=None)
    if not found:
        raise FileNotFoundError("PostgreSQL is not installed. `./run test` installs it.")
    return Path(found).resolve().parent


class Cluster:
    """Runs inside `with`."""

    def __enter__(self):
        self._user = "postgres" if os.geteuid() == 0 else None  # It refuses to run as root.
        if self._user and subprocess.run(["id", self._user], capture_output=True).returncode:
            self._user = "nobody"  # Only the system's packages add that user.
        # /var/tmp is on disk, and that user can reach it.
        self.folder = Path(tempfile.mkdtemp(prefix="backstream-", dir="/var/tmp"))
        if self._user:
            shutil.chown(self.folder, self._user)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self._password = secrets.token_hex(8)  # Others on this machine can reach loopback too.
        data = ("-D", self.folder / "data", "--encoding=UTF8", "--locale=C", "--no-sync")
        (self.folder / "password").write_text(self._password)
        self._run("initdb", *data, "--username=test", "--auth=md5", "--pwfile=password")
        self.start()
        return self

    def __exit__(self, *_):
        if self.running:
            self.stop("immediate")
        shutil.rmtree(self.folder)

    def start(self):
        options = f"-h 127.0.0.1 -p {self.port} -k '' -N 200"
        self._run("pg_ctl", "start", "-D", "data", "-l", "log", "-o", options)

    def stop(self, mode="fast"):
        """With `immediate` it is a crash."""
        self._run("pg_ctl", "stop", "-D", "data", "-m", mode)

    @property
    def running(self):
        return (self.folder / "data/postmaster.pid").exists()

    @property
    def pid(self):
        return int((self.folder / "data/postmaster.pid").read_text().split()[0])

    def url(self, database="postgres"):
        return f"postgresql://test:{self._password}@127.0.0.1:{self.port}/{database}"

    def database(self, options=""):
        """The URL of a new, empty database."""
        name = f"d{secrets.token_hex(6)}"
        self.sql(self.url(), f"CREATE DATABASE {name} {options}")
        return self.url(name)

    def sql(self, url, script):
        options = ("-XAtq", "-v", "ON_ERROR_STOP=1")
        return self._run("psql", *options, url.partition("?")[0], input=script).strip()

    def dump(self, url):
        return self._run("pg_dump", "--no-owner", "--schema=backstream", url.partition("?")[0])

    def _run(self, program, *arguments, input=""):
        env = {name: value for name, value in os.environ.items() if not name.startswith("PG")}
        done = subprocess.run(
            [_binaries() / program, *arguments],
            user=self._user,
            cwd=self.folder,
            env=env | {"PGCLIENTENCODING": "UTF8"},
            input=input,
            capture_output=True,
            encoding="utf-8",
        )
        if done.returncode:
            raise RuntimeError(f"{program} failed: {done.stdout}{done.stderr}")
        return done.stdout
