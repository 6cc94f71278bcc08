"""Work beside the event loop's own, whose errors must not go unseen."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")
# The loop itself holds only weak references.
_running: set["asyncio.Future[Any]"] = set()


def in_background(work: "Coroutine[Any, Any, T] | asyncio.Future[T]") -> "asyncio.Future[T]":
    """Let work go on that nobody may await. Its error reaches the loop, and so ends the agent."""
    future = asyncio.ensure_future(work)
    _running.add(future)
    future.add_done_callback(_running.discard)
    future.add_done_callback(lambda done: done.cancelled() or done.result())
    return future


async def sleep_awake(seconds: float) -> None:
    """Sleep, not counting the time for which the whole job is suspended."""
    loop = asyncio.get_running_loop()
    while seconds > 0:
        began = loop.time()
        await asyncio.sleep(min(seconds, 0.5))
        seconds -= min(loop.time() - began, 1)


async def first_of(*futures: "asyncio.Future[Any]", timeout: float | None = None) -> None:
    await asyncio.wait(futures, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)


def in_thread(function: Callable[..., T], *arguments: object) -> "asyncio.Future[T]":
    """Run in a thread of its own: a pool could fill up with calls stuck on a dead disk."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function(*arguments))
        except Exception as error:  # noqa: BLE001 - raised again where it is awaited
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return asyncio.wrap_future(future)
