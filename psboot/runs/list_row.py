"""A run's row in `psboot list`, which is stored once the run has ended, so that listing is quick."""

import contextlib
import math
import os
import sys
import time

import msgspec

from psboot.base import codec
from psboot.runs.folder import META_MODE, RunFolder, write_atomically
from psboot.runs.provenance import typed_command
from psboot.runs.ranking import ranking_of
from psboot.runs.results import trial_results
from psboot.runs.training import TrainingProgress, training_progress
from psboot.runs.view import RunView
from psboot.spec.settings import Settings
from psboot.spec.submission import Ownership, ownership

# Raise this when a row would come out differently, so that the stored ones are worked out again.
_ROW_VERSION = 2


class BestTrial(msgspec.Struct):
    """A sweep's best trial. `code` names its code if the trials ran different versions."""

    metric: str
    value: float
    parameters: str
    code: str


class ListRow(msgspec.Struct):
    """What `list --json` says of a run, apart from its name and its result."""

    state: str
    job_id: str | None = None
    num_nodes: int | None = None
    submitted: float | None = None
    seconds: float | None = None
    command: tuple[str, ...] | None = None
    progress: TrainingProgress | None = None
    # These two are left out of the JSON.
    best: BestTrial | None = None
    earlier_result_time: int = 0

    @classmethod
    def of(cls, settings: Settings, view: RunView) -> "ListRow":
        seconds = (time.time() if view.live else view.updated_at) - view.submitted_at
        return cls(
            view.state,
            view.job.job_id if view.job else None,
            settings.on_nodes(view.launch.event.nodes).num_nodes
            if view.launch
            else settings.num_nodes,
            view.submitted_at,
            round(seconds, 3),
            tuple(typed_command(settings, view)),
            training_progress(view, view.progress),
            _best_trial(settings, view),
            settings.earlier_result_time,
        )


def _best_trial(settings: Settings, view: RunView) -> BestTrial | None:
    trials = view.all_trials(settings)
    results = trial_results(RunFolder(settings.run_dir), trials)
    if ranking := ranking_of(results):
        best = ranking.order(results)[0]
        value = results[best].numbers.get(ranking.key, math.nan)
        if abs(value) < sys.float_info.max:  # JSON holds no NaN or infinity.
            trial, code = view.trials[best], ""
            if view.ran_earlier_code(trials):
                code = (
                    f"{'earlier code' if view.ran_earlier_code([trial]) else 'code'} {trial.code}"
                )
            return BestTrial(ranking.key, value, trial.task.parameter_words, code)
    return None


class _StoredRow(msgspec.Struct):
    row: ListRow
    # The row holds only while the log and the settings stay as this describes them.
    stamp: tuple[int, ...]


_DECODER = msgspec.json.Decoder(_StoredRow)


def stored_row(folder: RunFolder) -> ListRow | None:
    """Return the row of a run that has ended, unless the run has changed since it was stored."""
    with contextlib.suppress(OSError, msgspec.DecodeError), open(folder.list_row, "rb", 0) as file:
        stored = _DECODER.decode(file.readall())
        if stored.stamp == _stamp(folder, os.stat(folder.events).st_size):
            return stored.row
    return None


def store_row(folder: RunFolder, settings: Settings, view: RunView, log_size: int) -> None:
    """Store the row of a run that has ended. `view` covers the log's first `log_size` bytes."""
    with contextlib.suppress(OSError):
        stamp = _stamp(folder, log_size)
        # A new submission takes the folder before it logs anything, so this must come last.
        is_latest = ownership(folder.path, settings.submission) is not Ownership.TAKEN
        if is_latest and not view.live and folder.is_mine:
            stored = _StoredRow(ListRow.of(settings, view), stamp)
            write_atomically(folder.list_row, codec.encode(stored), META_MODE)


def _stamp(folder: RunFolder, log_size: int) -> tuple[int, ...]:
    settings = os.stat(folder.settings)
    return _ROW_VERSION, log_size, settings.st_size, settings.st_mtime_ns
