"""Calling the application's functions, sync or async, without blocking the event loop."""

import asyncio
import contextvars
import functools
import inspect
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

# A thread starts only when none is idle. `Limits` bounds the tools, so the pool need not: a
# small one would let one hung tool keep `auth` and every other tool waiting.
_POOL = ThreadPoolExecutor(max_workers=100_000, thread_name_prefix="backstream")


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
    job = functools.partial(contextvars.copy_context().run, _run, function, args, kwargs)
    return asyncio.get_running_loop().run_in_executor(_POOL, job)


def _run(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except StopIteration as error:  # A future cannot carry this one, and would never finish.
        raise RuntimeError("the function raised StopIteration") from error
