"""Sums up a task's readings in a sample, and sends that to the coordinator now and then."""

import asyncio
import math
import threading
import time
from collections.abc import Callable

from msgspec.structs import replace

from psboot.agent.progress.line_forms import limited
from psboot.agent.progress.training_counter import Reading, Trust
from psboot.protocol.events import as_stored
from psboot.protocol.messages import Sample

# A save and the report of its step may come in either order, and this close together.
_ORDER_SECONDS = 1


class ProgressReporter:
    """The progress of one start of one task. `take` may be called from any thread."""

    def __init__(
        self, task: str, attempt: int, interval: float, send: Callable[[Sample], object]
    ) -> None:
        self._sample, self._interval, self._send = Sample(task, attempt), interval, send
        self._loop, self._lock = asyncio.get_running_loop(), threading.Lock()
        self._trust = 0
        self._metrics: dict[str, float] = {}
        self._is_loss_told = self._is_due = False
        self._next_send = self._finite_at = 0.0
        # The step of the last loss, since a bar repeats its loss whenever it is redrawn.
        self._loss_step: int | None = None

    def take(self, reading: Reading) -> None:
        with self._lock:
            is_told = reading.trust is Trust.TOLD
            if reading.trust >= self._trust:
                self._take_step(reading)
            elif self._is_loss_told:
                return
            self._is_loss_told |= is_told and "loss" in reading.metrics
            self._metrics = limited(self._metrics | reading.metrics)
            if "loss" in reading.metrics:
                self._take_loss(reading.metrics["loss"])
            if not self._is_due:
                self._is_due = True
                self._loop.call_soon_threadsafe(self._loop.call_at, self._next_send, self.flush)

    def flush(self) -> None:
        """Send the sample, if there is anything new in it."""
        with self._lock:
            if not self._is_due:
                return
            self._is_due = False
            metrics = {name: as_stored(value) for name, value in self._metrics.items()}
            sample = replace(self._sample, metrics=metrics)
        self._next_send = self._loop.time() + self._interval
        self._send(sample)

    def _take_step(self, reading: Reading) -> None:
        sample = self._sample
        is_same_counter = reading.total == sample.total and reading.trust is not Trust.TOLD
        if sample.first_step is None or (reading.trust > self._trust and not is_same_counter):
            sample.first_step = reading.step
        if reading.step != sample.step or reading.step is None:
            sample.time = round(time.time(), 3)
            sample.stride = max(0, (reading.step or 0) - (sample.step or 0))
        sample.step, sample.total, self._trust = reading.step, reading.total, reading.trust
        sample.is_guess = reading.trust is Trust.GUESS
        sample.is_told = reading.trust is Trust.TOLD

    def _take_loss(self, loss: float) -> None:
        sample, now = self._sample, time.time()
        is_new, self._loss_step = sample.step is None or sample.step != self._loss_step, sample.step
        sample.losses += is_new
        if math.isfinite(loss):
            sample.first_loss = loss if sample.first_loss is None else sample.first_loss
            sample.bad_losses, self._finite_at = 0, now
        elif is_new or not sample.bad_losses:
            if not sample.bad_losses:
                sample.bad_since = max(self._finite_at, now - _ORDER_SECONDS)
            sample.bad_losses += 1
