"""Several processes on one listening socket. Each is a node, and one that dies is replaced."""

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import Any

from backstream.errors import ConfigError
from backstream.server.run import backends_in
from backstream.store import is_postgres

_PAUSE_S = 1


def check_stores(app: Any) -> None:
    if not all(is_postgres(backend.store) for backend in backends_in(app)):
        raise ConfigError(
            "Only one process can write to SQLite. Leave out --workers, or give agent.app"
            " store='postgresql://...'. `backstream copy` moves the conversations there."
        )


def supervise(count: int, work: Callable[[], None]) -> None:
    """Run `work`, which must pickle, in `count` processes until a signal comes."""
    # Not a fork: the application may have opened connections or started threads on import.
    context = multiprocessing.get_context("spawn")
    workers: list[BaseProcess] = []

    def start() -> None:
        workers.append(worker := context.Process(target=_work, args=(work,)))
        worker.start()

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    try:
        for _ in range(count):
            start()
        first = list(workers)
        while True:
            ended = wait([worker.sentinel for worker in workers])
            worker = next(worker for worker in workers if worker.sentinel in ended)
            worker.join()
            workers.remove(worker)
            # Without a signal, it could not start. Later that may be an outage, which will pass.
            if worker in first and (worker.exitcode or 0) > 0:
                raise ConfigError("A worker could not start. Its reason is above.")
            print(f"Replacing worker {worker.pid}, which ended.", file=sys.stderr, flush=True)
            time.sleep(_PAUSE_S)
            start()
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        running = [worker for worker in workers if worker.pid]
        for worker in running:
            worker.terminate()
        for worker in running:
            worker.join()


def _work(work: Callable[[], None]) -> None:
    threading.Thread(target=_leave_with_parent, daemon=True).start()
    with contextlib.suppress(KeyboardInterrupt):
        work()


def _leave_with_parent() -> None:
    """A supervisor that is killed must not leave workers behind on its port."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)
