"""The calls of one `submit` or of one `map`, and the places for their outcomes."""

import abc
import contextlib
import heapq
import itertools
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, Future, InvalidStateError
from concurrent.futures import TimeoutError as FutureTimeoutError
from typing import Any, NamedTuple

from psboot.executor import pickling

# A worker gets this much of a map ahead of time, so that it need not wait between short calls.
_AHEAD_SECONDS, _AHEAD_CALLS, _AHEAD_BYTES = 0.2, 1000, 4 * 1024 * 1024


class Batch(abc.ABC):
    """Calls that were submitted together. Each is known by its index."""

    # The pickled function, if the calls share one.
    function = b""

    def __init__(self, size: int) -> None:
        self.size = size
        self._next = 0
        # The calls that were handed out, and have come back unfinished.
        self._returned: list[int] = []

    @property
    def waiting(self) -> int:
        return self.size - self._next + len(self._returned)

    def take(self) -> int | None:
        """Return the next waiting call, or None if it has been cancelled this very moment."""
        if self._returned:
            return heapq.heappop(self._returned)
        self._next += 1
        return self._next - 1

    def put_back(self, index: int) -> None:
        heapq.heappush(self._returned, index)

    def calls_ahead(self) -> int:
        """Return how many calls may wait at a worker that is busy."""
        return 0

    def observe(self, seconds: float = 0, size: int = 0) -> None:  # noqa: B027
        """Learn how long a call has taken, or how large its pickle was."""

    @abc.abstractmethod
    def cancel(self) -> None:
        """Cancel the calls that wait."""

    @abc.abstractmethod
    def drop_cancelled(self) -> int:
        """Stop counting cancelled calls as waiting, and return how many they were."""

    @abc.abstractmethod
    def pickled(self, index: int) -> bytes: ...

    @abc.abstractmethod
    def finish(self, index: int, value: object, error: BaseException | None) -> None: ...

    @abc.abstractmethod
    def fail(self, error: BaseException) -> None:
        """Fail the calls that have no outcome yet."""


class SingleCall(Batch):
    """The call of a `submit`. It goes only to a free worker, and can be cancelled until then."""

    def __init__(self, data: bytes) -> None:
        super().__init__(1)
        self.future: Future[Any] = Future()
        self._data = data

    def take(self) -> int | None:
        index = super().take()
        may_run = self.future.running() or self.future.set_running_or_notify_cancel()
        return index if may_run else None

    def cancel(self) -> None:
        self.future.cancel()

    def drop_cancelled(self) -> int:
        return int(self.future.cancelled() and self.take() is None)

    def pickled(self, _index: int) -> bytes:
        return self._data

    def finish(self, _index: int, value: object, error: BaseException | None) -> None:
        with contextlib.suppress(InvalidStateError):  # The end of the run has come first.
            if error is None:
                self.future.set_result(value)
            else:
                self.future.set_exception(error)

    def fail(self, error: BaseException) -> None:
        if not self.waiting or self.take() is not None:
            self.finish(0, None, error)


class _Raised(NamedTuple):
    error: BaseException


_NO_OUTCOME = object()


class MappedCalls(Batch):
    """The calls of a `map`. It keeps no future for each, and pickles an input when it is sent."""

    def __init__(self, function: Callable[..., Any], iterables: tuple[Iterable[Any], ...]) -> None:
        self.function = pickling.dump(function, "the function")
        self._has_one_argument = len(iterables) == 1
        rows = iterables[0] if self._has_one_argument else zip(*iterables, strict=False)
        self._inputs: list[Any] = list(rows)
        super().__init__(len(self._inputs))
        if self._inputs:  # Most inputs are alike, so this shows a mistake at once.
            self.pickled(0)
        self._outcomes: list[Any] = [_NO_OUTCOME] * self.size
        self._has_changed = threading.Condition()
        self._awaited = 0
        self._error: BaseException | None = None
        self._is_cancelled = False
        self._seconds, self._bytes = _AHEAD_SECONDS, 1

    def calls_ahead(self) -> int:
        return int(min(_AHEAD_CALLS, _AHEAD_SECONDS / self._seconds, _AHEAD_BYTES / self._bytes))

    def observe(self, seconds: float = 0, size: int = 0) -> None:
        if seconds:
            self._seconds = (self._seconds + seconds) / 2
        self._bytes = max(self._bytes, size)

    def cancel(self) -> None:
        # This takes no lock, since the garbage collector may call it in any thread.
        self._is_cancelled = True

    def drop_cancelled(self) -> int:
        if not self._is_cancelled:
            return 0
        count, cancelled = self.waiting, _Raised(CancelledError())
        with self._has_changed:
            for index in itertools.chain(self._returned, range(self._next, self.size)):
                self._outcomes[index] = cancelled
            self._next, self._returned = self.size, []
            self._has_changed.notify_all()
        return count

    def pickled(self, index: int) -> bytes:
        row = self._inputs[index]
        return pickling.dump(((row,) if self._has_one_argument else row,), "an input")

    def finish(self, index: int, value: object, error: BaseException | None) -> None:
        with self._has_changed:
            if error is None:
                self._inputs[index] = None
            self._outcomes[index] = value if error is None else _Raised(error)
            if index == self._awaited:
                self._has_changed.notify_all()

    def fail(self, error: BaseException) -> None:
        with self._has_changed:
            self._error = error
            self._has_changed.notify_all()

    def result(self, index: int, deadline: float | None) -> Any:
        """Wait for a call's result, and forget it. Raises what the call raised."""
        with self._has_changed:
            self._awaited = index
            while self._outcomes[index] is _NO_OUTCOME:
                if self._error:
                    raise self._error
                if not self._has_changed.wait(deadline and deadline - time.monotonic()):
                    raise FutureTimeoutError
            outcome, self._outcomes[index] = self._outcomes[index], None
        if isinstance(outcome, _Raised):
            raise outcome.error
        return outcome
