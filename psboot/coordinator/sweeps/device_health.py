"""Telling a bad GPU or node from bad trials, by where trials fail and where they succeed.

A failure alone proves nothing about its place. Failures in a row make the place suspect: it gets
work more slowly, and its failed trials run once more elsewhere. If they succeed there, the place
is set aside. If they fail there too, the fault was theirs.
"""

from collections.abc import Sequence

from msgspec import Struct

from psboot.coordinator.shared.state import backoff_seconds
from psboot.plan.trials import TrialSlot

_MOST_WAIT_SECONDS = 10
# Trials can be flaky, so a place that shows no symptom gets another chance after this many
# successes elsewhere, and after twice as many the next time.
_PROBATION = 16


class Place(Struct, eq=False):
    """A GPU, a group of GPUs, or a node without any. Slots that share it share its fate."""

    node: str
    gpus: tuple[str, ...]
    # The trials that failed here since the last success here, unless they failed elsewhere too.
    strikes: set[int] = set()
    # How many of those have succeeded elsewhere.
    proofs: int = 0
    succeeded_at: float | None = None
    # A failure here read like one of a GPU or a disk.
    has_symptom: bool = False
    last_error: str = ""
    failures_in_a_row: int = 0
    failed_at: float = 0
    is_aside: bool = False
    probation: int = _PROBATION
    returns_at_successes: int | None = None

    @property
    def has_succeeded(self) -> bool:
        return self.succeeded_at is not None

    @property
    def is_suspect(self) -> bool:
        return self.is_aside or self.has_symptom or len(self.strikes) > 1

    @property
    def name(self) -> str:
        return f"GPU {','.join(self.gpus)} of {self.node}" if self.gpus else f"node {self.node}"


class SlotHealth:
    """The record of every place of a sweep."""

    def __init__(self, slots: Sequence[TrialSlot]) -> None:
        self.successes = 0
        self._places: dict[tuple[str, tuple[str, ...]], Place] = {}
        self._failed_at: dict[int, set[Place]] = {}
        self._slot_count = self._starts = 0
        # The count of starts at which each running trial began, oldest first.
        self._running: dict[int, int] = {}
        self.add(slots)

    def add(self, slots: Sequence[TrialSlot]) -> None:
        self._slot_count += len(slots)
        for slot in slots:
            self._places.setdefault((slot.node, slot.gpus), Place(slot.node, slot.gpus))

    def keep_only(self, slots: Sequence[TrialSlot]) -> None:
        """Forget the places that are gone. If all that remain are set aside, they get work again."""
        kept = {(slot.node, slot.gpus) for slot in slots}
        self._places = {key: place for key, place in self._places.items() if key in kept}
        self._slot_count = len(slots)
        if all(place.is_aside for place in self._places.values()):
            for place in self._places.values():
                place.is_aside, place.returns_at_successes = False, None

    def stopped(self, trial: int) -> None:
        self._running.pop(trial, None)

    @property
    def places(self) -> list[Place]:
        return list(self._places.values())

    def place_of(self, slot: TrialSlot) -> Place:
        return self._places[slot.node, slot.gpus]

    def takes_work(self, place: Place, now: float) -> bool:
        if place.is_aside:
            return False
        wait = backoff_seconds(place.failures_in_a_row + place.has_symptom, _MOST_WAIT_SECONDS)
        is_resting = place.is_suspect and now < place.failed_at + wait
        return not is_resting or self._all_fail()

    def _all_fail(self) -> bool:
        """Tell whether trials fail everywhere, so that waiting would only cost time."""
        oldest = next(iter(self._running.values()), self._starts)
        # A trial that has outlasted several rounds of others is doing better than they did.
        is_one_lasting = self._starts - oldest > 2 * self._slot_count
        return not is_one_lasting and all(place.is_suspect for place in self._places.values())

    def started(self, trial: int) -> None:
        self._starts += 1
        self._running[trial] = self._starts

    def failed(self, place: Place, trial: int, now: float, error: str, *, symptom: bool) -> None:
        self._running.pop(trial, None)
        earlier = self._failed_at.setdefault(trial, set())
        # Only a place that works can clear another, and a disk is the same for a whole node.
        works = place.has_succeeded and not place.is_suspect
        cleared = [
            other
            for other in earlier
            if works and other is not place and not (symptom and other.node == place.node)
        ]
        earlier.add(place)
        if not cleared:
            place.strikes.add(trial)
            place.has_symptom |= symptom
            place.failures_in_a_row += 1
            place.failed_at, place.last_error = now, error
        for other in cleared:
            other.strikes.discard(trial)
            other.failures_in_a_row = 0
            other.has_symptom &= bool(other.strikes)

    def succeeded(self, place: Place, trial: int, now: float) -> list[Place]:
        """Note a success, and return the places that it proves to be bad."""
        self.successes += 1
        self._running.pop(trial, None)
        place.strikes.clear()
        place.succeeded_at, place.has_symptom = now, False
        place.proofs = place.failures_in_a_row = 0
        for other in self._places.values():
            if other.returns_at_successes == self.successes:
                other.is_aside, other.returns_at_successes = False, None
        blamed = [other for other in self._failed_at.pop(trial, ()) if trial in other.strikes]
        for other in blamed:
            other.proofs += 1
        return [other for other in blamed if self._is_proven(other) and self.set_aside(other)]

    def set_aside(self, place: Place, *, for_good: bool = False) -> bool:
        """Give a place no more work, unless it is the last. Returns whether that is news."""
        if place.is_aside or sum(not each.is_aside for each in self._places.values()) == 1:
            return False
        place.is_aside = True
        if not (for_good or place.has_symptom):
            place.returns_at_successes = self.successes + place.probation
            place.probation *= 2
        return True

    def _is_proven(self, place: Place) -> bool:
        return place.proofs >= (1 if place.has_symptom else 3 if place.has_succeeded else 2)
