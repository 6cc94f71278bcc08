"""Decides which worker gets which call. It does no I/O, and its owner holds a lock around it."""

import itertools
from collections import deque
from typing import NamedTuple

from psboot.executor.batches import Batch
from psboot.protocol.events import CallCounts


class Call(NamedTuple):
    """A call that has been handed out. It gets a new number each time."""

    number: int
    batch: Batch
    position: int


class Dispatcher:
    """The calls that wait, in their order, and those that each worker has."""

    def __init__(self) -> None:
        self.counts = CallCounts()
        self._queue: deque[Batch] = deque()
        self._workers: dict[str, dict[int, Call]] = {}
        # The workers that may have room, in the order in which they got it.
        self._with_room: dict[str, None] = {}
        self._numbers = itertools.count()

    @property
    def unfinished(self) -> int:
        counts = self.counts
        return counts.submitted - counts.succeeded - counts.failed - counts.cancelled

    def batches(self) -> list[Batch]:
        """Return the batches that have unfinished calls."""
        handed_out = (call.batch for calls in self._workers.values() for call in calls.values())
        return list(dict.fromkeys([*handed_out, *self._queue]))

    def add(self, batch: Batch) -> None:
        self.counts.submitted += batch.size
        if batch.waiting:
            self._queue.append(batch)

    def add_worker(self, worker: str) -> None:
        self._workers[worker], self._with_room[worker] = {}, None

    def remove_worker(self, worker: str) -> None:
        """Forget a worker, and queue its calls again."""
        for number in reversed(list(self._workers.get(worker, ()))):
            self.put_back(worker, number)
        self._workers.pop(worker, None)
        self._with_room.pop(worker, None)

    def call_of(self, worker: str, number: int | None) -> Call | None:
        return None if number is None else self._workers.get(worker, {}).get(number)

    def put_back(self, worker: str, number: int) -> None:
        if call := self._workers.get(worker, {}).pop(number, None):
            if not call.batch.waiting:
                self._queue.appendleft(call.batch)
            call.batch.put_back(call.position)

    def end(self, worker: str, number: int, *, has_failed: bool) -> None:
        if self._workers.get(worker, {}).pop(number, None):
            self._with_room[worker] = None
            self.counts.failed += has_failed
            self.counts.succeeded += not has_failed

    def drop_cancelled(self) -> None:
        """Drop all cancelled calls now, rather than when their turn comes."""
        self.counts.cancelled += sum(batch.drop_cancelled() for batch in self._queue)
        self._queue = deque(batch for batch in self._queue if batch.waiting)

    def hand_out(self) -> dict[str, list[Call]]:
        """Give a call to each free worker, and then a few more to those whose calls are short."""
        given: dict[str, list[Call]] = {}
        for worker in self._with_room if self._queue else ():
            while self._queue and not self._workers[worker]:
                self._give(worker, given)
        for worker in list(self._with_room):
            if not self._queue:
                break
            calls, batch = self._workers[worker], self._queue[0]
            # Shares shrink towards the end of a batch, so that all workers finish together.
            ahead = min(batch.calls_ahead(), batch.waiting // (2 * len(self._workers)))
            # Nothing is known of how long the calls of another batch take.
            if next(iter(calls.values())).batch is batch:
                while len(calls) <= ahead and batch.waiting:
                    self._give(worker, given)
            del self._with_room[worker]
        return given

    def _give(self, worker: str, given: dict[str, list[Call]]) -> None:
        batch = self._queue[0]
        cancelled = batch.drop_cancelled()
        position = None if cancelled else batch.take()
        if not batch.waiting:
            self._queue.popleft()
        if position is None:
            self.counts.cancelled += cancelled or 1
            return
        call = Call(next(self._numbers), batch, position)
        self._workers[worker][call.number] = call
        given.setdefault(worker, []).append(call)
