"""Finds the checkpoint that an attempt or a trial resumes from."""

import contextlib
import glob
import os

from psboot.plan.checkpoints import checkpoint_pattern, needs_checkpoint
from psboot.plan.tasks import Task
from psboot.spec.paths import RunPaths
from psboot.spec.settings import Settings


def newest_checkpoint(settings: Settings, trial: Task | None = None) -> str:
    """Return the newest path that matches --checkpoint, or "" if none does. Blocks."""
    if not needs_checkpoint(settings):
        return ""
    pattern = checkpoint_pattern(settings, trial)
    # Opening a folder clears NFS's cached "no such file" answers for it.
    for folder in glob.iglob(os.path.dirname(pattern), recursive=True):
        with contextlib.suppress(OSError):
            os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
    trial_folder = RunPaths(settings.run_dir).trial(trial.trial_number or 0) if trial else ""
    candidates = []
    for path in glob.iglob(pattern, recursive=True):
        with contextlib.suppress(OSError):
            is_folder_itself = path.endswith("/") and pattern.endswith("**")
            if not is_folder_itself and path != os.path.join(trial_folder, "params.json"):
                # On equal mtimes the longer name wins, so step-10 is newer than step-9.
                candidates.append((os.stat(path).st_mtime_ns, len(path), os.path.normpath(path)))
    return max(candidates)[-1] if candidates else ""
