"""Chooses the checkpoint that each attempt resumes from, and goes back from one that is cut off."""

import signal
from collections.abc import Iterable

from msgspec.structs import replace

from psboot.base.errors import Refused
from psboot.base.text import listed
from psboot.coordinator.shared.state import SharedState
from psboot.plan.tasks import Checkpoint, Checkpoints, Skips
from psboot.protocol import events

# A large model takes minutes to load, so a failure up to this late may be due to its checkpoint.
LOADING_SECONDS = 300


def any_failed(exit_codes: Iterable[int | None]) -> bool:
    """Tell whether a task died of an error, a signal or with its node, perhaps during a save."""
    return any(code != 0 for code in exit_codes)


class CheckpointChoice:
    """The choices for one cluster, or for the trial with the name `trial`, over all attempts.

    `last` is the choice of the attempt before, from the event log.
    """

    def __init__(
        self,
        state: SharedState,
        trial: str,
        last: events.CheckpointChosen | None,
        *,
        writer_failed: bool,
        skips: Skips | None = None,
    ) -> None:
        self.skips = skips or Skips()
        self._state, self.trial = state, trial
        self._last = last or events.CheckpointChosen(trial, "")
        self._writer_failed = writer_failed
        self._chosen: Checkpoint | None = None
        self._older: Checkpoint | None = None
        self._broken: set[Checkpoint] = set()
        self._has_gone_back = self.follows_a_save = False

    @property
    def is_in_doubt(self) -> bool:
        """Tell whether an early failure of the current attempt would change the next choice."""
        return self._has_gone_back or self._chosen in self._last.doubtful

    def has_saved(self, found: Checkpoints) -> bool:
        """Tell whether any checkpoint was written after the current attempt's was chosen."""
        return any(checkpoint.modified > self._last.latest_time for checkpoint in found.usable)

    def newest(self, found: Checkpoints) -> str:
        """Return the newest checkpoint's path. A broken one is still better than a fresh start."""
        return next((c.path for c in (*self._sound(found), *found.usable)), "")

    def choose(self, found: Checkpoints) -> str:
        """Return the path for a new attempt, or "" for a fresh start. Raises Refused."""
        last, path = self._last, self.newest(found)
        if not path and last.path and found.ignored:
            left = last.path if last.path in found.ignored else next(iter(found.ignored))
            raise Refused(
                f"the checkpoint {left} {found.ignored[left]}, and there is no other. "
                "psboot does not start afresh by itself: restore it, or remove it to start again"
            )
        if not path and last.path and found.skipped:
            raise Refused(
                f"all checkpoints, up to {found.skipped[0].path}, were saved with a NaN loss or "
                "have been gone back from. psboot does not start afresh by itself: name one with "
                "`psboot resume --from`, or remove them to start again"
            )
        self.follows_a_save = self.has_saved(found)
        doubtful = [checkpoint for checkpoint in last.doubtful if checkpoint in found.usable]
        latest = max(found.usable, key=lambda checkpoint: checkpoint.modified, default=None)
        if self._writer_failed and latest and self.has_saved(found):
            doubtful.append(latest)
        self._chosen, self._older = (*self._sound(found), None, None)[:2]
        self._last = events.CheckpointChosen(
            self.trial, path, latest.modified if latest else 0, tuple(doubtful), found.skipped
        )
        if found.skipped and (self.skips.since or self.skips.goes_back_to):
            why = "are later" if self.skips.goes_back_to else "were saved after the loss went NaN"
            paths = listed((checkpoint.path for checkpoint in found.skipped), 2)
            self._state.record(
                events.Note(f"keeping but skipping the checkpoints that {why}: {paths}")
            )
        self.skips = Skips(found.skipped)
        for ignored, defect in found.ignored.items():
            self._state.record(events.Note(f"{ignored} is no checkpoint: it {defect}"))
        if path or last.path or found.skipped or not self.trial:
            self._state.record(self._last)
        return path

    def take_loss(self, bad_since: float | None) -> None:
        """Take since when the loss has been bad. If that is 0, the chosen checkpoint is bad too."""
        since = 0 if bad_since is None else max(1, int(bad_since * 1e9))
        if bad_since == 0 and self._chosen:
            since = self._chosen.modified - 1
        if bool(since) != bool(self.skips.since):
            self.skips = replace(self.skips, since=since)
            self._state.record(events.LossWentBad(self.trial, since))

    def take_end(
        self, failure: events.Failure | None, *, writer_failed: bool, is_at_once: bool
    ) -> bool:
        """Take the end of an attempt. Returns True if it should start again from an older checkpoint."""
        self._writer_failed = writer_failed
        may_be_broken = self._may_be_due_to_checkpoint(failure, is_at_once=is_at_once)
        had_gone_back, self._has_gone_back = self._has_gone_back, False
        if had_gone_back and failure and is_at_once:
            self._broken.clear()  # The older one fails too, so the fault lies elsewhere.
        elif may_be_broken and self._chosen and self._older:
            self._broken.add(self._chosen)
            self._has_gone_back = True
            text = (
                f"warning: {self.trial or 'the attempt'} failed at once on {self._chosen.path}, "
                f"whose writer had not ended cleanly; going back to {self._older.path}"
            )
            self._state.record(events.Note(text, is_warning=True))
        return self._has_gone_back

    def explain(self, failure: events.Failure, *, is_at_once: bool) -> events.Failure:
        """Name a doubtful checkpoint in a failure that it may have caused."""
        if not (self._may_be_due_to_checkpoint(failure, is_at_once=is_at_once) and self._chosen):
            return failure
        hint = (
            f"It resumed from {self._chosen.path}, which may be cut off: "
            "its writer did not end cleanly."
        )
        return replace(failure, hint=f"{hint} {failure.hint or ''}".strip())

    def _may_be_due_to_checkpoint(
        self, failure: events.Failure | None, *, is_at_once: bool
    ) -> bool:
        has_crashed = failure and failure.kind == "task" and failure.exit_code != -signal.SIGKILL
        return bool(has_crashed and is_at_once and self._chosen in self._last.doubtful)

    def _sound(self, found: Checkpoints) -> list[Checkpoint]:
        return [checkpoint for checkpoint in found.usable if checkpoint not in self._broken]
