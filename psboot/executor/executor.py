"""`psboot.Executor`, a `concurrent.futures.Executor` over one allocation."""

import atexit
import concurrent.futures
import operator
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from types import TracebackType
from typing import Any, ParamSpec, TypeVar

from psboot.api import Run
from psboot.base.errors import Refused
from psboot.executor import callers_script, pickling
from psboot.executor.batches import MappedCalls, SingleCall
from psboot.executor.exchange import Exchange
from psboot.executor.keywords import read_executor_keywords
from psboot.launcher.api_calls import submit_invocation
from psboot.runs.folder import RunFolder

T = TypeVar("T")
P = ParamSpec("P")


class Executor(concurrent.futures.Executor):
    """Runs Python functions in one job, which has a worker process for each GPU.

    It takes the keywords of `psboot.submit` that apply to it, and submits the job at once.
    Raises Refused, or Unreachable.
    """

    run: Run
    """The run that holds the workers, for their status and their logs."""

    def __init__(self, **flags: Any) -> None:
        if callers_script.IMPORTING in os.environ:
            raise Refused(
                "a process that a call has spawned is importing the script, which would start "
                'another Executor. Put that part of it under `if __name__ == "__main__":`.'
            )
        with read_executor_keywords(flags) as invocation:
            self.run = Run(submit_invocation(invocation))
        self._exchange = Exchange(RunFolder(self.run.path))
        self._pid = os.getpid()
        atexit.register(self._at_exit)

    def submit(
        self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> "concurrent.futures.Future[T]":
        """Pickle a call, and queue it for the next free worker."""
        call = SingleCall(pickling.dump((fn, args, kwargs), "the call"))
        self._exchange.add(call)
        return call.future

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[T]:
        """Queue a call for each input, and return an iterator over the results in that order.

        With `buffersize`, at most that many inputs are read ahead of the results that were taken.
        `chunksize` has no effect, since short calls travel together anyway.
        """
        if chunksize < 1:
            raise ValueError("chunksize must be >= 1.")
        deadline = None if timeout is None else time.monotonic() + timeout
        if buffersize is not None:
            if operator.index(buffersize) < 1:
                raise ValueError("buffersize must be None or > 0")
            submitted = (self.submit(fn, *row) for row in zip(*iterables, strict=False))
            return _buffered_results(deque(islice(submitted, buffersize)), submitted, deadline)
        calls = MappedCalls(fn, iterables)
        self._exchange.add(calls)
        return self._results(calls, deadline)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:  # noqa: FBT001, FBT002
        """Free the nodes after the last call. Ctrl-C while it waits stops the calls too."""
        self._exchange.refuse_more()
        if cancel_futures:
            self._exchange.cancel()
        if wait:
            try:
                self._exchange.wait()
            except KeyboardInterrupt:
                self._interrupt()
                raise
            atexit.unregister(self._at_exit)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        # Under asyncio.run, Ctrl-C arrives as the cancelling of the main task.
        cancelled = getattr(sys.modules.get("asyncio"), "CancelledError", KeyboardInterrupt)
        if isinstance(error, KeyboardInterrupt | cancelled):
            self._interrupt()
        self.shutdown()

    def _results(self, calls: MappedCalls, deadline: float | None) -> Iterator[Any]:
        try:
            for index in range(calls.size):
                yield calls.result(index, deadline)
        finally:
            calls.cancel()

    def _interrupt(self) -> None:
        self._exchange.cancel()
        self._exchange.abort(f"the run {self.run.name} was cancelled by Ctrl-C")

    def _at_exit(self) -> None:
        """Finish the calls of a program that ends without a shutdown, as Python's executors do."""
        if os.getpid() == self._pid:
            if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
                self._interrupt()
            self.shutdown()


def _buffered_results(
    buffer: deque[concurrent.futures.Future[T]],
    later: Iterator[concurrent.futures.Future[T]],
    deadline: float | None,
) -> Iterator[T]:
    """Yield the results of the futures in `buffer`, and add a `later` one for each."""
    try:
        while buffer:
            buffer[0].result(deadline and deadline - time.monotonic())
            buffer.extend(islice(later, 1))
            yield buffer.popleft().result()
    finally:
        for future in buffer:
            future.cancel()
