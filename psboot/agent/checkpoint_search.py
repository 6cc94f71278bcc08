"""Finds the checkpoints that an attempt or a trial could resume from."""

import contextlib
import glob
import itertools
import os
import re
from collections.abc import Iterable, Iterator

from psboot.agent.checkpoint_defects import defect_of
from psboot.plan.checkpoint_names import is_never_a_save, is_output, is_temporary, newest_first
from psboot.plan.checkpoints import checkpoint_pattern, needs_checkpoint
from psboot.plan.savers import SAVERS
from psboot.plan.tasks import Checkpoint, Checkpoints, Skips, Task
from psboot.spec.settings import Settings

# psboot goes back by one checkpoint at most, but some that it knows to be broken may come first.
_MAX_REPORTED = 8
# These limit the load on a shared file system.
_MAX_OPENED, _MAX_FILES_IN_EACH = 16, 200
_MAX_MEASURED, _MAX_FILES_MEASURED = 2, 2000


def find_checkpoints(
    settings: Settings, task: Task | None = None, skips: Skips | None = None
) -> Checkpoints:
    """Return the newest matches of --checkpoint, and those that are no checkpoints. Blocks."""
    if not needs_checkpoint(settings):
        return Checkpoints()
    pattern = checkpoint_pattern(settings, task)
    ignored = _unreadable_folders(pattern)
    unopened = iter(newest_first(_saves_among(_matches(pattern)), pattern))
    # A skipped folder is known by the time of its files, so then all are opened.
    most = None if skips else _MAX_OPENED
    opened = itertools.islice(filter(None, map(_with_time_of_its_files, unopened)), most)
    ordered = newest_first([*opened, *unopened], pattern)
    paths = [match.path for match in ordered]
    usable: list[Checkpoint] = []
    skipped = dict.fromkeys(skips.among(ordered) if skips else ())
    for match in (match for match in ordered if match not in skipped):
        defect = "has a temporary name" if is_temporary(match.path, pattern) else None
        defect = defect or defect_of(match.path, paths, settings.checkpoint_marker)
        if not defect:
            usable.append(match)
        elif not usable and len(ignored) < _MAX_REPORTED:
            ignored[match.path] = defect
        if len(usable) == _MAX_REPORTED:
            break
    return Checkpoints(tuple(usable), ignored, tuple(skipped))


def latest_saving(settings: Settings, task: Task | None) -> tuple[int, int]:
    """Return the time of the last write to any save, whole or not, and a save's size. Blocks."""
    matches = _matches(checkpoint_pattern(settings, task)) if needs_checkpoint(settings) else []
    time = largest = 0
    for match in sorted(matches, key=_time_of)[-_MAX_MEASURED:]:
        size = 0
        for path in [match, *itertools.islice(_files_in(match), _MAX_FILES_MEASURED)]:
            with contextlib.suppress(OSError):
                stat = os.stat(path)
                time, size = max(time, stat.st_mtime_ns), size + stat.st_size
        largest = max(largest, size)
    return time, largest


def _files_in(folder: str) -> Iterator[str]:
    return (os.path.join(top, name) for top, _, names in os.walk(folder) for name in names)


def _matches(pattern: str) -> list[str]:
    """Return the glob's matches that could be saves, without the links to other matches."""
    paths = (
        os.path.normpath(path)
        for path in glob.iglob(pattern, recursive=True)
        if not (path.endswith("/") and pattern.endswith("**"))  # That is the folder itself.
    )
    by_target: dict[str, str] = {}
    for path in sorted(paths, key=lambda path: (os.path.islink(path), path)):
        if not is_never_a_save(path, pattern):
            by_target.setdefault(os.path.realpath(path), path)
    return list(by_target.values())


def _saves_among(paths: Iterable[str]) -> Iterator[Checkpoint]:
    """Join the files that are one save under their prefix, and leave out the savers' own files."""
    times: dict[str, int] = {}
    companions: set[str] = set()
    endings = {saver: re.compile(saver.endings) for saver in SAVERS if saver.endings}
    for path in paths:
        save = path
        for saver, ending in endings.items():
            if ending.search(path) and not os.path.isdir(path):
                save = ending.sub("", path)
                companions.update(_beside(path, saver.companions))
        times[save] = max(_time_of(path), times.get(save, 0))
    trackers = [saver.tracker for saver in SAVERS if saver.tracker]
    for folder in filter(os.path.isdir, times):
        companions.update(_beside(folder, trackers))
    for path, time in times.items():
        if not (path in companions and os.path.isfile(path)):
            yield Checkpoint(path, time)


def _beside(path: str, names: Iterable[str]) -> list[str]:
    return [os.path.join(os.path.dirname(path), name) for name in names]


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


def _with_time_of_its_files(match: Checkpoint) -> Checkpoint | None:
    """Give a folder the time of its newest saved file. Returns None if it holds only output.

    The folder's own time stays when a file is saved over, and changes when a score is added.
    """
    files = list(itertools.islice(_files_in(match.path), _MAX_FILES_IN_EACH))
    saved = [path for path in files if not is_output(os.path.basename(path))]
    if saved:
        return Checkpoint(match.path, max(map(_time_of, saved)))
    return None if 0 < len(files) < _MAX_FILES_IN_EACH else match


def _time_of(path: str) -> int:
    """Return a file's time, or 0 if it cannot be read."""
    with contextlib.suppress(OSError):
        return os.stat(path).st_mtime_ns
    return 0
