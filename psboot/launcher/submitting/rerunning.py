"""`psboot rerun` and `resume`: build an invocation from a run's record and the user's changes."""

import os
import shlex
from collections.abc import Collection, Sequence

from msgspec import Struct
from msgspec.structs import replace

from psboot.agent.checkpoint_search import find_checkpoints
from psboot.base import laptop
from psboot.base.errors import Refused
from psboot.base.linked_paths import absolute, current_folder, enter
from psboot.launcher.checking.invocation import SHARED, Invocation, read_invocation
from psboot.plan.checkpoints import checkpoint_pattern, needs_checkpoint
from psboot.plan.tasks import Skips
from psboot.protocol.events import Submitted
from psboot.runs.folder import DamagedRunError, RunFolder, find_run
from psboot.runs.record import RunRecord
from psboot.runs.snapshots.snapshot import has_snapshot
from psboot.spec.flag_files import Word, flag_name, last_value, split_command, with_defaults
from psboot.spec.options import options_of
from psboot.spec.run_options import Options
from psboot.spec.settings import Settings
from psboot.spec.trainer_flags import Loader

# The Hydra launcher's trials find their jobs through this variable.
HYDRA_BATCH_VARIABLE = "PSBOOT_HYDRA_BATCH"
# The layers of words above the old run's own, each of which overrides the one before.
_RESET, _NEW, _FIXED = 3, 4, 5
_ALTERNATIVES = ("max_jobs", "max_requeues")


class Rerun(Struct, frozen=True):
    """What to launch. `code_from` is the old run, if the new one takes its snapshot."""

    invocation: Invocation
    code_from: RunRecord | None
    notes: list[str]


def read_rerun(name: str, arguments: Sequence[str], load: Loader) -> Rerun:
    """Read the run `name`, and change to the folder that it was submitted in. Raises Refused."""
    if "run_name" not in map(flag_name, split_command(arguments)[0]):
        raise Refused(f"name the new run, as in `psboot rerun {shlex.quote(name)} --run_name NEW`.")
    old, invocation, notes = _changed("rerun", name, arguments, load)
    base_folder = os.path.dirname(old.folder.path)
    new_path = os.path.join(base_folder, invocation.own["run_name"])
    if os.path.realpath(new_path) == os.path.realpath(old.folder.path):
        raise Refused(f"rerun makes a new run. Give a --run_name other than {old.folder.name}.")
    if RunFolder(new_path).exists() and not invocation.own["resume"]:
        raise Refused(
            f"rerun makes a new run, and there is a run {invocation.own['run_name']} already. "
            "Choose another --run_name, or add --resume to continue that run."
        )
    has_code = has_snapshot(old) and os.path.isdir(old.folder.code)
    if invocation.own["snapshot"] and not has_code:
        notes.append(f"{old.folder.name} has kept no code, so the working tree is copied")
    return Rerun(invocation, old if has_code and invocation.own["snapshot"] else None, notes)


def read_resumption(
    name: str, arguments: Sequence[str], load: Loader, checkpoint: str = ""
) -> Rerun:
    """Like `read_rerun`, for going on with the run itself, from `checkpoint` if one is given."""
    if "run_name" in map(flag_name, split_command(arguments)[0]):
        raise Refused("resume goes on under the same name. For a new run, use `psboot rerun`.")
    checkpoint = checkpoint and absolute(checkpoint)  # Before the folder is changed.
    old, invocation, notes = _changed("resume", name, arguments, load)
    goes_back_to = checkpoint and _checkpoint_called(checkpoint, old.settings)
    return Rerun(replace(invocation, goes_back_to=goes_back_to), None, notes)


def _checkpoint_called(path: str, settings: Settings) -> str:
    """Return a checkpoint's path as the run's own search spells it."""
    if settings.trial_count:
        raise Refused("--from names one checkpoint, and each trial of a sweep has its own.")
    if not needs_checkpoint(settings):
        raise Refused(f"--from needs a run with --checkpoint, and {settings.run_name} has none.")
    # A search that skips everything lists everything.
    for match in find_checkpoints(settings, None, Skips(since=1)).skipped:
        if os.path.realpath(match.path) == os.path.realpath(path):
            found = find_checkpoints(settings, None, Skips(goes_back_to=match.path))
            if match.path in found.ignored:
                raise Refused(f"--from: {path} {found.ignored[match.path]}. Name another.")
            return match.path
    raise Refused(
        f"--from: {path} is no checkpoint of {settings.run_name}. "
        f"Name a match of {checkpoint_pattern(settings, None)}."
    )


def _changed(
    verb: str, name: str, arguments: Sequence[str], load: Loader
) -> tuple[RunRecord, Invocation, list[str]]:
    """Return the run `name`, its invocation as the arguments change it, and notes."""
    flags, command = split_command(arguments)
    if len(flags) < len(arguments) and not command:
        raise Refused("nothing follows `--`. Put the new command there, or leave it out.")
    words = with_defaults(flags)
    new_words = [word._replace(layer=_NEW) for word in words if not word.is_default]
    new_names = {flag_name(word.text) for word in new_words}
    base_folder = absolute(_base_folder(words))
    old, submitted = _open(verb, base_folder, name)
    notes = _enter_folder(old, submitted)
    old_flags, old_command = split_command(submitted.argv[1:])
    if submitted.flags or submitted.default_flags:
        source = f"the flags of {old.folder.name}"
        words = [Word(flag, source, 1) for flag in submitted.default_flags]
        words += [Word(flag, source) for flag in submitted.flags]
    else:
        words = with_defaults(old_flags)
        notes.append(f"{old.folder.name} has no record of its flag files, so today's are read")
    if command and not old_command:  # The reference trainer's flags go with it.
        dropped = {flag for flag in old.settings.trainer_flags if SHARED not in flag_name(flag)}
        words = [word for word in words if word.text not in dropped]
    words = [_carried_over(word, old, new_names) for word in words]
    if verb == "resume":
        # It has had its turn after the runs that it waited for, and may have been renamed.
        words = [
            word for word in words if not (flag_name(word.text) == "after" and old.view.launches)
        ]
        words += [
            Word(flag, layer=_RESET) for flag in ("--resume", f"--run_name={old.folder.name}")
        ]
    elif old.settings.resume:
        words.append(Word("--noresume", layer=_RESET))
    if verb == "rerun" and old.settings.ssh_host:  # It had a snapshot without the flag.
        words.append(Word("--snapshot", layer=_RESET))
    words += new_words
    if absolute(_base_folder(words)) != base_folder:
        words.append(Word(f"--base_folder={base_folder}", layer=_FIXED))
    return old, _invocation(words, command or old_command, load), notes


def _base_folder(words: Sequence[Word]) -> str:
    return last_value(words, "base_folder", options_of(Options)["base_folder"].default)


def _open(verb: str, base_folder: str, name: str) -> tuple[RunRecord, Submitted]:
    folder = find_run(base_folder, name)
    # Whoever can write the folder chooses the programs that its flags and its command name.
    folder.require_mine(verb, "`psboot report` shows its command, for you to read and submit.")
    old = RunRecord(folder)
    old.read()
    if old.view.submitted is None:
        raise DamagedRunError(folder, "events.jsonl holds no submission")
    if any(word.startswith(f"{HYDRA_BATCH_VARIABLE}=") for word in old.settings.command):
        raise Refused(
            f"Hydra launched {folder.name}, and `psboot {verb}` would write over its jobs' folders. "
            "Run the Hydra app again instead."
        )
    if old.settings.is_executor:
        raise Refused(
            f"{folder.name} is the run of a psboot.Executor, whose calls are not recorded. "
            "Run its program again instead."
        )
    if old.settings.ssh_host and not laptop.served:
        raise Refused(
            f"the code of {folder.name} came from a laptop, and {old.settings.snapshot_root} may "
            f"not have it. Type `psboot {verb}` on the laptop."
        )
    return old, old.view.submitted


def _enter_folder(old: RunRecord, submitted: Submitted) -> list[str]:
    """Change to the folder in which the old run's relative paths hold, and return notes."""
    folder, name = submitted.work_dir, old.folder.name
    if os.path.realpath(folder) == os.path.realpath(current_folder()):
        return []
    if old.moved_from or not os.path.isdir(folder):
        return [f"{name} was submitted in {folder}; psboot works in the current folder"]
    enter(folder)
    return [f"working in {folder}, as {name} did"]


def _carried_over(word: Word, old: RunRecord, new_names: Collection[str]) -> Word:
    """Return one of the old run's words as it counts in the new run."""
    name = flag_name(word.text)
    if name == "sweep_file":  # The file may have changed since, or be gone.
        return word._replace(parsed=old.settings.sweep_file)
    if name == "sweep":  # A program may have given values that the flag's text does not show.
        axes = (
            axis for axis in old.settings.sweep if word.text.startswith(f"--sweep={axis.name}=")
        )
        return word._replace(parsed=next(axes, None))
    if name in _ALTERNATIVES and any(other in new_names for other in _ALTERNATIVES):
        return word._replace(layer=1)  # As a default, it gives way to the new flag.
    return word


def _invocation(words: Sequence[Word], command: Sequence[str], load: Loader) -> Invocation:
    """Parse the words. The invocation's arguments are what the user would have had to type."""
    command_words = ("--", *command) if command else ()
    invocation = read_invocation(command_words, load, words=words)
    typed = (a.argument for a in invocation.assignments if not a.word.is_default)
    return replace(invocation, arguments=(*typed, *command_words))
