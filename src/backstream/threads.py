"""Calling the application's functions, sync or async, without blocking the event loop."""

import asyncio
import contextvars
import functools
import inspect
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from backstream.errors import ConfigError

_IDLE_S = 60


class _Pool:
    """Unlike the standard pool, it never makes a job wait, nor the interpreter at exit.

    Either would let one hung tool hold up everything else. `Limits` bounds the tools.
    """

    def __init__(self) -> None:
        self._jobs = queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]]]()
        self._idle = threading.Semaphore(0)

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        if not self._idle.acquire(blocking=False):
            threading.Thread(target=self._work, name="backstream", daemon=True).start()
        self._jobs.put((future := Future[Any](), functools.partial(function, *args, **kwargs)))
        return future

    def _work(self) -> None:
        while True:
            try:
                _settle(*self._jobs.get(timeout=_IDLE_S))
            except queue.Empty:
                if self._idle.acquire(blocking=False):
                    return
            else:
                self._idle.release()


def _settle(future: Future[Any], job: Callable[[], Any]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(job())
        except StopIteration as error:  # asyncio cannot carry this one, and would wait for ever.
            future.set_exception(RuntimeError(f"the function raised {error!r}"))
        except BaseException as error:
            future.set_exception(error)


_POOL = _Pool()


def check_arguments(what: str, function: Any, *names: str) -> None:
    """Raise `ConfigError` now for a function that could never be called, not later in a turn."""
    try:
        inspect.signature(function).bind(*names)
    except TypeError:
        raise ConfigError(f"{what} must be a function of ({', '.join(names)}).") from None
    except ValueError:  # A built-in, with no signature to check.
        pass


async def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Await an async function, or run a sync one in a thread. Cancelling leaves the thread."""
    if inspect.iscoroutinefunction(function):
        return await function(*args, **kwargs)
    result = await _start(function, args, kwargs)
    return await result if inspect.isawaitable(result) else result


async def call_to_end(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Like `call`, but a first cancellation waits for the thread, which nothing can stop."""
    if inspect.iscoroutinefunction(function):
        return await function(*args, **kwargs)
    thread = _start(function, args, kwargs)
    try:
        result = await asyncio.shield(thread)
    except asyncio.CancelledError:
        await asyncio.gather(thread, return_exceptions=True)
        raise
    return await result if inspect.isawaitable(result) else result


def _start(function: Callable[..., Any], args: Any, kwargs: Any) -> asyncio.Future[Any]:
    return asyncio.wrap_future(
        _POOL.submit(contextvars.copy_context().run, function, *args, **kwargs)
    )
