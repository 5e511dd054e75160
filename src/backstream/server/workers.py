"""Several processes on one listening socket. Each is a node, and one that dies is replaced."""

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from backstream.errors import ConfigError
from backstream.server.run import backends_in
from backstream.store import is_postgres

_PAUSE_S = 1

Ready = Callable[[], None]


def check_stores(app: Any) -> None:
    if not all(is_postgres(backend.store) for backend in backends_in(app)):
        raise ConfigError(
            "Only one process can write to SQLite. Leave out --workers, or give agent.app"
            " store='postgresql://...'. `backstream copy` moves the conversations there."
        )


def supervise(count: int, work: Callable[[Ready], None], on_ready: Ready) -> None:
    """Run `work`, which must pickle, in `count` processes until a signal comes."""
    # Not a fork: the application may have opened connections or started threads on import.
    context = multiprocessing.get_context("spawn")
    workers: list[BaseProcess] = []
    hear, say = context.Pipe(duplex=False)

    def start() -> None:
        workers.append(worker := context.Process(target=_work, args=(work, say)))
        worker.start()

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    try:
        for _ in range(count):
            start()
        starting = count
        while True:
            woken = wait([hear, *(worker.sentinel for worker in workers)])
            if hear in woken:
                hear.recv()
                if (starting := starting - 1) == 0:
                    on_ready()
                continue
            worker = next(worker for worker in workers if worker.sentinel in woken)
            worker.join()
            workers.remove(worker)
            if starting > 0:  # Later, the cause may be an outage that will pass.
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


def _work(work: Callable[[Ready], None], say: Connection) -> None:
    threading.Thread(target=_leave_with_parent, daemon=True).start()
    with contextlib.suppress(KeyboardInterrupt):
        work(lambda: say.send(True))


def _leave_with_parent() -> None:
    """A supervisor that is killed must not leave workers behind on its port."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)
