"""Looking for the checkpoint that an attempt resumes from."""

import contextlib
import glob
import os

from psboot.plan.checkpoints import checkpoint_pattern, needs_checkpoint
from psboot.plan.tasks import Task
from psboot.spec.paths import RunPaths
from psboot.spec.settings import Settings


def newest_checkpoint(settings: Settings, trial: Task | None = None) -> str:
    """Return the newest match of --checkpoint, or nothing. Blocks."""
    if not needs_checkpoint(settings):
        return ""
    pattern = checkpoint_pattern(settings, trial)
    # Opening a folder makes NFS forget that a file was not there.
    for folder in glob.iglob(os.path.dirname(pattern), recursive=True):
        with contextlib.suppress(OSError):
            os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
    trial_folder = RunPaths(settings.run_dir).trial(trial.trial_number or 0) if trial else ""
    candidates = []
    for path in glob.iglob(pattern, recursive=True):
        with contextlib.suppress(OSError):
            is_folder_itself = path.endswith("/") and pattern.endswith("**")
            if not is_folder_itself and path != os.path.join(trial_folder, "params.json"):
                # Of two in the same tick, step-10 is newer than step-9.
                candidates.append((os.stat(path).st_mtime_ns, len(path), os.path.normpath(path)))
    return max(candidates)[-1] if candidates else ""
