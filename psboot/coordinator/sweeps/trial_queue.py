"""Which trial a free slot takes: a restart, a second opinion, or the next of the grid."""

from collections import deque
from collections.abc import Iterable

from msgspec import Struct

from psboot.coordinator.sweeps.device_health import Place, SlotHealth
from psboot.plan.trials import Trial


class _Doubt(Struct):
    """A trial whose failure may be its place's fault."""

    trial: Trial
    failed_at: float
    was_quick: bool
    has_symptom: bool


class TrialQueue:
    """The trials that have yet to run."""

    def __init__(self, trials: Iterable[Trial], health: SlotHealth) -> None:
        self._health = health
        self._fresh = deque(trials)
        self._restarts: list[tuple[float, Trial]] = []
        self._doubts: dict[Place, deque[_Doubt]] = {}
        self._repeated: set[int] = set()
        self._blind_tries_left = 2 * len(health.places)

    @property
    def has_work(self) -> bool:
        """Tell whether a trial must still run. One in doubt need not."""
        return bool(self._fresh or self._restarts)

    def restart(self, trial: Trial, when: float) -> None:
        self._restarts.append((when, trial))

    def withdraw_doubt(self, trial: Trial) -> None:
        for place, doubts in list(self._doubts.items()):
            self._doubts[place] = deque(each for each in doubts if each.trial is not trial)
            if not self._doubts[place]:
                del self._doubts[place]

    def doubt(self, trial: Trial, place: Place, *, was_quick: bool, has_symptom: bool) -> None:
        """Keep a failed trial for one more run elsewhere, should its place come under suspicion."""
        if trial.number not in self._repeated and trial.number in place.strikes:
            self._doubts.setdefault(place, deque()).append(
                _Doubt(trial, place.failed_at, was_quick, has_symptom)
            )

    def acquit(self, place: Place) -> None:
        """Let the failures stand at a place that works, unless it was at fault for a while."""
        doubts = self._doubts.pop(place, ())
        if kept := deque(doubt for doubt in doubts if doubt.has_symptom or place.is_aside):
            self._doubts[place] = kept

    def take(self, place: Place, now: float) -> Trial | None:
        for position, (when, trial) in enumerate(self._restarts):
            if when <= now:
                del self._restarts[position]
                return trial
        if place.has_succeeded and not place.is_suspect and (repeat := self._repeat_at(place)):
            return repeat
        return self._fresh.popleft() if self._fresh else None

    def take_as_last_resort(self, place: Place) -> Trial | None:
        """Return a trial in doubt for a place that is unproven, when nothing else is left to do."""
        # Without this bound, a sweep in which every trial fails would run twice.
        if place.has_symptom or not (self._health.successes or self._blind_tries_left):
            return None
        repeat = self._repeat_at(place, is_last_resort=True)
        self._blind_tries_left -= bool(repeat and self._blind_tries_left)
        return repeat

    def _repeat_at(self, place: Place, *, is_last_resort: bool = False) -> Trial | None:
        for origin in sorted(self._doubts, key=lambda origin: origin.node == place.node):
            doubts = self._doubts[origin]
            if origin is place or not self._is_worth_a_repeat(origin, doubts[0]):
                continue
            # A full disk fails all slots of its node, unless one has succeeded since.
            may_share_fault = origin.node == place.node and (
                doubts[0].has_symptom or (place.succeeded_at or 0) <= doubts[0].failed_at
            )
            if may_share_fault and not is_last_resort and self._has_other_node(place):
                continue
            trial = doubts.popleft().trial
            if not doubts:
                del self._doubts[origin]
            self._repeated.add(trial.number)
            return trial
        return None

    def _is_worth_a_repeat(self, origin: Place, doubt: _Doubt) -> bool:
        # At the end of the grid, no further trial will show whether an unproven place works.
        is_untested = not self._fresh and doubt.was_quick and not origin.has_succeeded
        has_chance = is_untested and self._health.successes > 0
        return origin.is_suspect or origin.proofs > 0 or doubt.has_symptom or has_chance

    def _has_other_node(self, place: Place) -> bool:
        return any(each.node != place.node and not each.is_suspect for each in self._health.places)
