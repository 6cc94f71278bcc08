"""Builds the glob that finds a run's checkpoints, from `--checkpoint`."""

import glob
import os

from psboot.base.errors import Refused
from psboot.plan import placeholders
from psboot.plan.command import placed_names
from psboot.plan.frameworks import framework_of
from psboot.plan.tasks import Task
from psboot.plan.trials import trials_of
from psboot.spec.paths import RunPaths
from psboot.spec.settings import Settings


def needs_checkpoint(settings: Settings) -> bool:
    has_flag = settings.checkpoint or settings.checkpoint_marker or settings.resume_arg
    return bool(has_flag) or places_checkpoint(settings)


def places_checkpoint(settings: Settings) -> bool:
    """Tell whether a placeholder stands for the checkpoint or a part of its path."""
    names = {"checkpoint", "checkpoint_dir", "checkpoint_name"}
    roles = (role for role in framework_of(settings).roles if not role.lasts)
    return any(names & placed_names(settings, role) for role in roles)


def checkpoint_pattern(settings: Settings, task: Task | None) -> str:
    """Return the run's glob, or in a sweep that of the task's trial. Raises Refused."""
    trial = task if settings.trial_count else None
    paths, parameters = RunPaths(settings.run_dir), trial.parameters if trial else {}
    values = {
        "run_dir": paths.path,
        "train_dir": paths.trial(trial.trial_number or 0) if trial else paths.train,
        **{
            f"sweep.{name}": settings.passed_to_trial(parameters.get(name, ""))
            for name in settings.swept_names
        },
    }
    pattern = os.path.expanduser(settings.checkpoint) or "{psboot.train_dir}/*"
    if invalid := placeholders.names_in([pattern]) - values.keys():
        raise Refused(
            f"--checkpoint is the same for all tasks, so it cannot hold {{psboot.{min(invalid)}}}. "
            f"It can hold: {', '.join(values)}."
        )
    filled = placeholders.fill(pattern, {name: glob.escape(text) for name, text in values.items()})
    return os.path.join(glob.escape(settings.work_dir), filled)


def check_pattern(settings: Settings) -> None:
    """Refuse a --checkpoint that is invalid, or by which one trial could resume from another."""
    checkpoint_pattern(settings, None)
    placed = placeholders.names_in([settings.checkpoint])
    if not settings.checkpoint or "train_dir" in placed:
        return
    names = [name for name in settings.swept_names if f"sweep.{name}" in placed]
    owners: dict[tuple[str | None, ...], str] = {}
    for trial in trials_of(settings, {}):
        if owners.setdefault(tuple(map(trial.parameters.get, names)), trial.key) != trial.key:
            raise Refused(
                f"--checkpoint {settings.checkpoint} is the same for several trials, so one would "
                "resume from another's. Let each save in {psboot.train_dir}, and begin the glob "
                "with that."
            )
