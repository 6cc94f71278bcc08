"""Helpers for asyncio: background tasks whose errors are not lost, threads, and timers."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from psboot.base.clock import Clock

T = TypeVar("T")
_TIMER_STEP_SECONDS = 0.5
# The event loop holds only weak references to its tasks.
_running: set["asyncio.Future[Any]"] = set()


def in_background(work: "Coroutine[Any, Any, T] | asyncio.Future[T]") -> "asyncio.Future[T]":
    """Start work that nobody need await. If it raises, the loop's handler ends the agent."""
    future = asyncio.ensure_future(work)
    _running.add(future)
    future.add_done_callback(_running.discard)
    future.add_done_callback(lambda done: done.cancelled() or done.result())
    return future


async def first_of(*futures: "asyncio.Future[Any]", timeout: float | None = None) -> bool:
    """Wait until one of the futures is done. Returns False if `timeout` passes first.

    The time for which the job is suspended does not count.
    """
    loop = asyncio.get_running_loop()
    clock = Clock(loop.time(), _TIMER_STEP_SECONDS)
    deadline = None if timeout is None else clock.now + timeout
    while True:
        step = None if deadline is None else min(deadline - clock.now, _TIMER_STEP_SECONDS)
        done, _ = await asyncio.wait(futures, timeout=step, return_when=asyncio.FIRST_COMPLETED)
        if done or (deadline is not None and clock.advance(loop.time()) >= deadline):
            return bool(done)


def in_thread(function: Callable[..., T], *arguments: object) -> "asyncio.Future[T]":
    """Call a function in a new thread. A pool could fill up with calls stuck on a dead disk."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function(*arguments))
        except Exception as error:  # noqa: BLE001 - raised again where it is awaited
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return asyncio.wrap_future(future)
