"""Keeps a run that is typed again from starting afresh over what it has saved."""

import shlex

from psboot import reference
from psboot.agent.checkpoint_search import find_checkpoints
from psboot.base.errors import Refused
from psboot.plan.checkpoints import needs_checkpoint, places_checkpoint
from psboot.plan.tasks import Task
from psboot.runs.provenance import typed_command
from psboot.runs.record import RunRecord
from psboot.spec.settings import Settings


def check_goes_on(settings: Settings, run: RunRecord) -> None:
    """Refuse settings under which the trainer of `run` would not get its checkpoint."""
    earlier = run.settings
    if settings.resume and _is_reference(settings) and not _is_reference(earlier):
        command = shlex.join(typed_command(earlier, run.view))
        raise Refused(
            f"--resume without a command would start the reference trainer in {settings.run_name}. "
            f"Type the run's flags again, and end with: -- {command}"
        )
    is_turned_off = "checkpoint" in settings.asked and not settings.checkpoint
    if is_turned_off or not needs_checkpoint(earlier):
        return
    trials = [
        trial.task
        for trial in run.view.all_trials(settings)
        if trial.task.node and trial.state != "succeeded"
    ]
    for trial in trials if settings.trial_count or earlier.trial_count else [None]:
        saved = find_checkpoints(earlier, trial).usable
        if saved and not _hands_over(settings, earlier, trial):
            raise Refused(
                f"{settings.run_name} has saved {saved[0].path}, and with these flags it would "
                f"start afresh. To go on, type it with {_checkpoint_flags(earlier)}. If the "
                "trainer needs none of that, say so with --checkpoint=''."
            )


def _is_reference(settings: Settings) -> bool:
    return settings.command[1:] == ("-m", reference.__name__)


def _hands_over(settings: Settings, earlier: Settings, trial: Task | None) -> bool:
    """Tell whether the trainer would get a checkpoint, as it did under the earlier settings."""
    if earlier.resume_arg and not (settings.resume_arg or places_checkpoint(settings)):
        return False
    # Another command with a glob of its own may save elsewhere, and a snapshot adjusts the glob.
    if settings.checkpoint and (settings.given != earlier.given or settings.snapshot):
        return True
    return bool(find_checkpoints(settings, trial).usable)


def _checkpoint_flags(settings: Settings) -> str:
    flags = [f"--checkpoint={settings.checkpoint}"] if settings.checkpoint else []
    if settings.checkpoint_marker:
        flags.append(f"--checkpoint_marker={settings.checkpoint_marker}")
    flags += [f"--resume_arg={word}" for word in settings.resume_arg]
    return shlex.join(flags) or "{psboot.checkpoint} in its command"
