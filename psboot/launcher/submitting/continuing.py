"""Checks whether a new submission may continue the run that is already in its folder."""

import difflib
import os
import shlex

from psboot.backends.registry import find_running
from psboot.base.errors import Refused, SchedulerError
from psboot.base.text import listed
from psboot.launcher.control.tracking import TrackedRun
from psboot.launcher.submitting.saved_work import check_goes_on
from psboot.runs.folder import DamagedRunError, RunFolder
from psboot.spec.settings import Settings


def check_can_continue(settings: Settings, *, holds_lock: bool = False) -> TrackedRun | None:
    """Return the folder's earlier run, if any. Refuse one that is live or had another command."""
    folder = RunFolder(settings.run_dir)
    folder.require_mine("continue", "Choose another --run_name or --base_folder.")
    if not folder.exists():
        _check_is_not_anothers(settings, folder)
        return None
    try:
        run = TrackedRun(folder, holds_lock=holds_lock)
    except DamagedRunError:
        _check_nothing_runs(settings, folder)
        if not settings.resume and (_has_files(folder.train) or _has_files(folder.trials)):
            raise
        return None
    if run.view.live and not run.original:
        raise still_live(settings, f" ({run.doubt or run.view.state})")
    if run.settings.is_executor != settings.is_executor:
        kind = "a psboot.Executor" if run.settings.is_executor else "a command"
        raise Refused(
            f"{folder.name} is the run of {kind}, and only that can use its folder again. "
            "Choose another --run_name."
        )
    has_changed = run.settings.given != settings.given and not settings.is_executor
    if _has_files(folder.train) and has_changed and not settings.resume:
        lines = difflib.ndiff(_quoted_words(run.settings), _quoted_words(settings))
        changes = "\n".join(f"  {line}" for line in lines if line[0] in "+-")
        raise Refused(
            f"{folder.train} holds files from a different command:\n{changes}\n"
            "Add --resume to continue from them, or choose another --run_name."
        )
    if not holds_lock:  # The flags are as typed only at the first check.
        check_goes_on(settings, run)
    return run


def _check_is_not_anothers(settings: Settings, folder: RunFolder) -> None:
    """Refuse a folder that holds no run, but someone's files. --resume takes a prepared one."""
    if not os.path.isdir(folder.path):
        return
    is_prepared = _has_files(folder.train) or _has_files(folder.trials)
    # A launcher has made these by the time that it holds the lock.
    in_use = [
        path
        for path in folder.own_paths
        if _has_files(path) and set(os.listdir(path)) - {"lock", "lock.held"}
    ]
    others = folder.other_paths()
    if others or (in_use and not (settings.resume and is_prepared)):
        names = listed(map(os.path.basename, others or in_use), 4)
        advice = ", or add --resume to go on from its files" if is_prepared and not others else ""
        raise Refused(
            f"{folder.path} is not a run of psboot's, and holds {names}. Choose another "
            f"--run_name or --base_folder{advice}."
        )


def _has_files(path: str) -> bool:
    return os.path.isdir(path) and bool(os.listdir(path))


def _check_nothing_runs(settings: Settings, folder: RunFolder) -> None:
    try:
        if find_running(folder):
            raise still_live(settings)
    except SchedulerError as error:
        raise Refused(f"Slurm does not answer: {error}. Try again later.") from None


def _quoted_words(settings: Settings) -> list[str]:
    return [shlex.quote(word) for word in settings.given]


def still_live(settings: Settings, detail: str = "") -> Refused:
    return Refused(
        f"the run {settings.run_name} is still live{detail}. Choose another --run_name, or stop "
        f"it with `psboot cancel {shlex.quote(settings.run_name)}`."
    )
