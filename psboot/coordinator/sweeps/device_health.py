"""Telling a bad GPU or node from bad trials, by where trials fail and where they succeed.

One failure proves nothing about a device. Several in a row make it suspect: it waits longer between
trials, and its failed trials are retried on another device. If they succeed there, the device is
set aside. If they fail there too, the trials themselves are at fault.
"""

from collections.abc import Sequence

from msgspec import Struct

from psboot.coordinator.shared.state import backoff_seconds
from psboot.plan.trials import TrialSlot

_MAX_WAIT_SECONDS = 10
# Trials can be flaky, so a device that shows no symptom gets another chance after this many
# successes elsewhere, and after twice as many the next time.
_PROBATION = 16


class Device(Struct, eq=False):
    """A GPU, a group of GPUs, or a node without GPUs. Several slots may share one device."""

    node: str
    gpus: tuple[str, ...]
    # The trials that failed here since the last success here, unless they failed elsewhere too.
    strikes: set[int] = set()
    # How many of the `strikes` have succeeded on another device.
    proofs: int = 0
    succeeded_at: float | None = None
    # The output of a failure here pointed to a GPU or a disk.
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


class DeviceHealth:
    """The failures and successes of every device of a sweep."""

    def __init__(self, slots: Sequence[TrialSlot]) -> None:
        self.successes = 0
        self._devices: dict[tuple[str, tuple[str, ...]], Device] = {}
        self._failed_at: dict[int, set[Device]] = {}
        self._slot_count = self._starts = 0
        # The count of starts at which each running trial began, oldest first.
        self._running: dict[int, int] = {}
        self.add(slots)

    def add(self, slots: Sequence[TrialSlot]) -> None:
        self._slot_count += len(slots)
        for slot in slots:
            self._devices.setdefault((slot.node, slot.gpus), Device(slot.node, slot.gpus))

    def keep_only(self, slots: Sequence[TrialSlot]) -> None:
        """Forget the devices that are gone. If all others are set aside, use them again."""
        kept = {(slot.node, slot.gpus) for slot in slots}
        self._devices = {key: device for key, device in self._devices.items() if key in kept}
        self._slot_count = len(slots)
        if all(device.is_aside for device in self._devices.values()):
            for device in self._devices.values():
                device.is_aside, device.returns_at_successes = False, None

    def stopped(self, trial: int) -> None:
        self._running.pop(trial, None)

    @property
    def devices(self) -> list[Device]:
        return list(self._devices.values())

    def device_of(self, slot: TrialSlot) -> Device:
        return self._devices[slot.node, slot.gpus]

    def takes_work(self, device: Device, now: float) -> bool:
        if device.is_aside:
            return False
        wait = backoff_seconds(device.failures_in_a_row + device.has_symptom, _MAX_WAIT_SECONDS)
        is_resting = device.is_suspect and now < device.failed_at + wait
        return not is_resting or self._all_fail()

    def _all_fail(self) -> bool:
        """Tell whether trials fail everywhere, so that waiting would only cost time."""
        oldest = next(iter(self._running.values()), self._starts)
        # A trial that has outlasted several rounds of other trials is probably not failing.
        is_one_lasting = self._starts - oldest > 2 * self._slot_count
        return not is_one_lasting and all(device.is_suspect for device in self._devices.values())

    def started(self, trial: int) -> None:
        self._starts += 1
        self._running[trial] = self._starts

    def failed(self, device: Device, trial: int, now: float, error: str, *, symptom: bool) -> None:
        self._running.pop(trial, None)
        earlier = self._failed_at.setdefault(trial, set())
        # A trial that also fails on a working device clears the devices where it failed before.
        # With a symptom, only another node counts, since the devices of a node share its disks.
        works = device.has_succeeded and not device.is_suspect
        cleared = [
            other
            for other in earlier
            if works and other is not device and not (symptom and other.node == device.node)
        ]
        earlier.add(device)
        if not cleared:
            device.strikes.add(trial)
            device.has_symptom |= symptom
            device.failures_in_a_row += 1
            device.failed_at, device.last_error = now, error
        for other in cleared:
            other.strikes.discard(trial)
            other.failures_in_a_row = 0
            other.has_symptom &= bool(other.strikes)

    def succeeded(self, device: Device, trial: int, now: float) -> list[Device]:
        """Note a success, and return the devices that it proves to be bad."""
        self.successes += 1
        self._running.pop(trial, None)
        device.strikes.clear()
        device.succeeded_at, device.has_symptom = now, False
        device.proofs = device.failures_in_a_row = 0
        for other in self._devices.values():
            if other.returns_at_successes == self.successes:
                other.is_aside, other.returns_at_successes = False, None
        blamed = [other for other in self._failed_at.pop(trial, ()) if trial in other.strikes]
        for other in blamed:
            other.proofs += 1
        return [other for other in blamed if self._is_proven(other) and self.set_aside(other)]

    def set_aside(self, device: Device, *, for_good: bool = False) -> bool:
        """Give a device no more work, unless it is the last. Tell whether anything changed."""
        if device.is_aside or sum(not other.is_aside for other in self._devices.values()) == 1:
            return False
        device.is_aside = True
        if not (for_good or device.has_symptom):
            device.returns_at_successes = self.successes + device.probation
            device.probation *= 2
        return True

    def _is_proven(self, device: Device) -> bool:
        return device.proofs >= (1 if device.has_symptom else 3 if device.has_succeeded else 2)
