"""What a decision about a run's life needs from the file system."""

import contextlib
import hashlib
import time
from collections.abc import Callable

from psboot.agent.checkpoint_search import find_checkpoints
from psboot.backends.registry import backend_of
from psboot.launcher.control import waiters
from psboot.lifecycle.actions import Awaited
from psboot.lifecycle.scheduler import Notice
from psboot.runs.folder import RunFolder
from psboot.runs.record import KnownRun, RunRecord
from psboot.runs.view import RunView
from psboot.spec.settings import Settings

# Beyond two heartbeats, the time in which an agent that is cut off sees that it has been replaced.
_FENCING_SECONDS = 3


class FolderSurroundings:
    """The `Surroundings` of a real run. `track` opens another run, and asks whether it is alive."""

    def __init__(self, run: KnownRun, track: Callable[[RunFolder], RunRecord]) -> None:
        self._run, self._track = run, track

    def now(self) -> float:
        return time.time()

    def last_output(self) -> list[Notice]:
        return backend_of(self._run.settings).final_output(self._run)

    def progress(self, view: RunView) -> str:
        return progress_mark(self._run.settings, view)

    def awaited(self) -> Awaited:
        return waiters.awaited_by(self._run.settings, self._track)

    def pass_on_waiters(self, job: str) -> None:
        waiters.pass_on(self._run.folder, self._run.settings.submission, job)

    def fence(self, view: RunView) -> float:
        return fence(self._run.folder, self._run.settings, view)


def fence(folder: RunFolder, settings: Settings, view: RunView) -> float:
    """Mark the latest launch as replaced. Returns how long tasks on a cut-off node may live on."""
    if not view.last_claim or settings.on_one_host:
        return 0
    with contextlib.suppress(OSError):
        folder.mark_replaced(view.last_claim)
    launch = view.launch if view.launch and view.launch.name == view.last_claim else None
    outcome = launch.outcome if launch and not launch.left else None
    is_clean = outcome and not (outcome.failure and outcome.failure.kind == "node")
    return 0 if is_clean else 2 * settings.heartbeat_interval + _FENCING_SECONDS


def progress_mark(settings: Settings, view: RunView) -> str:
    """Return text that changes when the run saves a checkpoint or finishes a trial, or "" if unknown."""
    if settings.max_jobs == 1 or not (settings.checkpoint or settings.trial_count):
        return ""
    ends = {
        (task.task.index, task.state)
        for task in view.history
        if task.role.is_queued and task.state in ("succeeded", "failed")
    }
    # A trial that has failed may run again, and save or succeed then.
    unfinished = [trial.task for trial in view.trials.values() if trial.state != "succeeded"]
    saved = [
        checkpoint
        for trial in (unfinished if settings.trial_count else [None])
        if settings.checkpoint
        for checkpoint in find_checkpoints(
            settings, trial, view.skips.get(trial.name if trial else "")
        ).usable
    ]
    return hashlib.sha256(repr((len(ends), saved)).encode()).hexdigest()[:16]
