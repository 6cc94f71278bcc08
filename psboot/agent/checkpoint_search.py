"""Finds the checkpoints that an attempt or a trial could resume from."""

import contextlib
import glob
import itertools
import os
import stat

from psboot.plan.checkpoint_names import is_temporary, newest_first
from psboot.plan.checkpoints import checkpoint_pattern, needs_checkpoint
from psboot.plan.tasks import Checkpoint, Checkpoints, Task
from psboot.spec.paths import RunPaths
from psboot.spec.settings import Settings

# psboot goes back by one checkpoint at most, but some that it knows to be broken may come first.
_MAX_REPORTED = 8
# These limit the load on a shared file system.
_MAX_OPENED, _MAX_FILES_IN_EACH = 16, 200


def find_checkpoints(settings: Settings, trial: Task | None = None) -> Checkpoints:
    """Return the newest matches of --checkpoint, and those that are no checkpoints. Blocks."""
    if not needs_checkpoint(settings):
        return Checkpoints()
    pattern = checkpoint_pattern(settings, trial)
    ignored = _unreadable_folders(pattern)
    trial_folder = RunPaths(settings.run_dir).trial(trial.trial_number or 0) if trial else ""
    matches = []
    for path in glob.iglob(pattern, recursive=True):
        is_folder_itself = path.endswith("/") and pattern.endswith("**")
        if not is_folder_itself and path != os.path.join(trial_folder, "params.json"):
            matches.append(Checkpoint(os.path.normpath(path), _time_of(path)))
    usable: list[Checkpoint] = []
    ordered = newest_first(matches, pattern)
    if settings.checkpoint or settings.checkpoint_marker:  # Otherwise a folder may hold only logs.
        ordered[:_MAX_OPENED] = map(_with_time_of_its_files, ordered[:_MAX_OPENED])
    for match in newest_first(ordered, pattern):
        if not (defect := _defect(match.path, pattern, settings.checkpoint_marker)):
            usable.append(match)
        elif not usable and len(ignored) < _MAX_REPORTED:
            ignored[match.path] = defect
        if len(usable) == _MAX_REPORTED:
            break
    return Checkpoints(tuple(usable), ignored)


def _unreadable_folders(pattern: str) -> dict[str, str]:
    """Return what is wrong with each folder that `glob` would take for an empty one.

    Opening the folders also clears NFS's cached "no such file" answers for them.
    """
    problems = {}
    for folder in glob.iglob(os.path.join(os.path.dirname(pattern), ""), recursive=True):
        try:
            with os.scandir(folder) as entries:
                next(entries, None)
        except OSError as error:
            problems[os.path.normpath(folder)] = f"cannot be read ({error.strerror})"
    return dict(itertools.islice(problems.items(), _MAX_REPORTED))


def _with_time_of_its_files(match: Checkpoint) -> Checkpoint:
    """Give a folder the time of its newest file, since saving over a file leaves the folder's."""
    paths = (os.path.join(top, name) for top, _, names in os.walk(match.path) for name in names)
    times = map(_time_of, itertools.islice(paths, _MAX_FILES_IN_EACH))
    return Checkpoint(match.path, max([match.modified, *times]))


def _time_of(path: str) -> int:
    """Return a file's time, or 0 if it cannot be read."""
    with contextlib.suppress(OSError):
        return os.stat(path).st_mtime_ns
    return 0


def _defect(path: str, pattern: str, marker: str) -> str | None:
    """Say why a match is no checkpoint, if it is none."""
    if is_temporary(path, pattern):
        return "has a temporary name"
    try:
        status = os.stat(path)
    except OSError as error:
        return f"cannot be read ({error.strerror})"
    if marker:
        return None if os.path.lexists(os.path.join(path, marker)) else f"has no {marker}"
    if not stat.S_ISDIR(status.st_mode):
        return None if status.st_size else "is empty"
    names = (name for _, _, files in os.walk(path) for name in files)
    return None if any(not is_temporary(name, "") for name in names) else "holds no finished file"
