"""Choosing the trial for a free slot: a restart, a retry from another device, or a new trial."""

from collections import deque
from collections.abc import Collection, Iterable

from msgspec import Struct

from psboot.coordinator.sweeps.device_health import Device, DeviceHealth
from psboot.plan.trials import Trial


class _Retry(Struct):
    """A trial whose failure may be its device's fault."""

    trial: Trial
    failed_at: float
    was_quick: bool
    has_symptom: bool


class TrialQueue:
    """The trials that have yet to run."""

    def __init__(self, trials: Iterable[Trial], health: DeviceHealth) -> None:
        self._health = health
        self._fresh = deque(trials)
        self._restarts: list[tuple[float, Trial, Collection[str]]] = []
        self._retries: dict[Device, deque[_Retry]] = {}
        self._retried: set[int] = set()
        self._unproven_retries_left = 2 * len(health.devices)

    @property
    def has_work(self) -> bool:
        """Tell whether a trial must still run. Retries on another device are optional."""
        return bool(self._fresh or self._restarts)

    def restart(self, trial: Trial, when: float, nodes: Collection[str] = ()) -> None:
        """Queue a trial for `when`, and for once its tasks on `nodes` are known to be dead."""
        self._restarts.append((when, trial, nodes))

    def cancel_retry(self, trial: Trial) -> None:
        for device, retries in list(self._retries.items()):
            self._retries[device] = deque(retry for retry in retries if retry.trial is not trial)
            if not self._retries[device]:
                del self._retries[device]

    def retry_elsewhere(
        self, trial: Trial, device: Device, *, was_quick: bool, has_symptom: bool
    ) -> None:
        """Keep a failed trial for a retry on another device, in case this one becomes suspect."""
        if trial.number not in self._retried and trial.number in device.strikes:
            self._retries.setdefault(device, deque()).append(
                _Retry(trial, device.failed_at, was_quick, has_symptom)
            )

    def drop_retries(self, device: Device) -> None:
        """Drop the retries from a device that works, unless it may have caused those failures."""
        retries = self._retries.pop(device, ())
        if kept := deque(retry for retry in retries if retry.has_symptom or device.is_aside):
            self._retries[device] = kept

    def take(self, device: Device, now: float, maybe_writing: Collection[str]) -> Trial | None:
        for position, (when, trial, nodes) in enumerate(self._restarts):
            if when <= now and not any(node in maybe_writing for node in nodes):
                del self._restarts[position]
                return trial
        if (
            device.has_succeeded
            and not device.is_suspect
            and (retry := self._take_retry_for(device))
        ):
            return retry
        return self._fresh.popleft() if self._fresh else None

    def take_as_last_resort(self, device: Device) -> Trial | None:
        """Return a retry for a device that has not proved to work, when no other work is left."""
        # Without this bound, a sweep in which every trial fails would run twice.
        if device.has_symptom or not (self._health.successes or self._unproven_retries_left):
            return None
        trial = self._take_retry_for(device, is_last_resort=True)
        self._unproven_retries_left -= bool(trial and self._unproven_retries_left)
        return trial

    def _take_retry_for(self, device: Device, *, is_last_resort: bool = False) -> Trial | None:
        for origin in sorted(self._retries, key=lambda origin: origin.node == device.node):
            retries = self._retries[origin]
            if origin is device or not self._is_worth_retrying(origin, retries[0]):
                continue
            # A full disk fails all slots of its node, unless one has succeeded since.
            may_share_fault = origin.node == device.node and (
                retries[0].has_symptom or (device.succeeded_at or 0) <= retries[0].failed_at
            )
            if may_share_fault and not is_last_resort and self._has_other_node(device):
                continue
            trial = retries.popleft().trial
            if not retries:
                del self._retries[origin]
            self._retried.add(trial.number)
            return trial
        return None

    def _is_worth_retrying(self, origin: Device, retry: _Retry) -> bool:
        # At the end of the grid, no further trial will show whether an unproven device works.
        is_untested = not self._fresh and retry.was_quick and not origin.has_succeeded
        has_chance = is_untested and self._health.successes > 0
        return origin.is_suspect or origin.proofs > 0 or retry.has_symptom or has_chance

    def _has_other_node(self, device: Device) -> bool:
        return any(
            other.node != device.node and not other.is_suspect for other in self._health.devices
        )
