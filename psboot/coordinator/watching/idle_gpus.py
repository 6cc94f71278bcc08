"""Finds the cards of a gang's trainers that stay idle."""

from collections.abc import Collection

from psboot.protocol.events import IDLE_BELOW_PERCENT, GpuReport

# A card is idle after this many idle samples amid steps, and no less than this time.
_SAMPLES, _MIN_SECONDS = 30, 60
# Without steps, it may be waiting for a download or a compiler.
_SECONDS_WITHOUT_STEPS = 3600


class IdleGpus:
    """`idle` has the seconds for which each card, by its name, has been idle for too long."""

    def __init__(self, trainers: Collection[str]) -> None:
        self.idle: dict[str, float] = {}
        self._trainers = trainers
        # Since when a card has been idle, its idle samples amid steps, and the last count of steps.
        self._spells: dict[str, tuple[float, int, int]] = {}

    def take(self, now: float, report: GpuReport, steps_seen: int) -> None:
        for use in report.uses:
            name = f"{use.node}:{use.gpu}"
            if not any(task in self._trainers for task in (use.task or "").split(",")):
                continue
            if use.utilization is None or use.utilization >= IDLE_BELOW_PERCENT:
                self._spells.pop(name, None)
                self.idle.pop(name, None)
                continue
            since, samples, steps_before = self._spells.get(name, (now, 0, steps_seen))
            samples += steps_seen > steps_before
            self._spells[name] = since, samples, steps_seen
            if now - since >= (_MIN_SECONDS if samples >= _SAMPLES else _SECONDS_WITHOUT_STEPS):
                self.idle[name] = now - since
