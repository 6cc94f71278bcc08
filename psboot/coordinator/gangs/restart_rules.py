"""The rules by which an unattended run restarts for as long as it gains, and no longer."""

from collections.abc import Iterable

from msgspec.structs import replace

from psboot.coordinator.gangs.gang import Gang
from psboot.protocol.events import Failure
from psboot.runs.hints import error_signature

_MAX_FRUITLESS_ATTEMPTS = 3


class RestartRules:
    """Counts the failures since the last new checkpoint, of a cluster or of one trial."""

    def __init__(self, earlier: Iterable[Failure] = ()) -> None:
        self._fruitless = list(earlier)
        self._last_step: int | None = None

    def final(self, gang: Gang, failure: Failure) -> Failure | None:
        """Take a gang's failure. If the run should end, return that with the rule that says so."""
        # A trainer may save on its way out, again and again at the same step.
        is_stuck = gang.last_step is not None and gang.last_step == self._last_step
        self._last_step = gang.last_step
        if (gang.has_saved or gang.follows_a_save) and not is_stuck:
            self._fruitless.clear()
        if gang.has_saved and not is_stuck:
            return None
        signatures = [error_signature(earlier) for earlier in self._fruitless]
        self._fruitless.append(failure)
        # After a hang, the next attempt has a higher limit, and may get past it.
        if failure.kind == "task" and error_signature(failure) in signatures:
            rule = "the same error came twice"
        elif len(self._fruitless) >= _MAX_FRUITLESS_ATTEMPTS:
            rule = "three attempts in a row failed"
        else:
            return None
        hint = (
            f"psboot does not try again, since {rule} with no new checkpoint. {failure.hint or ''}"
        )
        # The failure of a node would be followed by another job.
        kind = "setup" if failure.kind == "node" else failure.kind
        return replace(failure, kind=kind, hint=hint.strip())
