"""`psboot rerun`: builds a new run's invocation from an old run's record and the user's changes."""

import os
import shlex
from collections.abc import Collection, Sequence

from msgspec import Struct
from msgspec.structs import replace

from psboot.base.errors import Refused
from psboot.base.linked_paths import absolute
from psboot.launcher.checking.invocation import SHARED, Invocation, read_invocation, split_command
from psboot.protocol.events import Submitted
from psboot.runs.folder import DamagedRunError, RunFolder, find_run
from psboot.runs.record import RunRecord
from psboot.runs.snapshots.snapshot import has_snapshot
from psboot.spec.flag_files import Word, flag_name, last_value, with_defaults
from psboot.spec.options import options_of
from psboot.spec.run_options import Options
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
    flags, command = split_command(arguments)
    if len(flags) < len(arguments) and not command:
        raise Refused("nothing follows `--`. Put the new command there, or leave it out.")
    words = with_defaults(flags)
    new_words = [word._replace(layer=_NEW) for word in words if not word.is_default]
    new_names = {flag_name(word.text) for word in new_words}
    if "run_name" not in new_names:
        raise Refused(f"name the new run, as in `psboot rerun {shlex.quote(name)} --run_name NEW`.")
    base_folder = absolute(_base_folder(words))
    old, submitted = _open(base_folder, name)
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
    words += [Word("--noresume", layer=_RESET)] if old.settings.resume else []
    words += new_words
    if absolute(_base_folder(words)) != base_folder:
        words.append(Word(f"--base_folder={base_folder}", layer=_FIXED))
    invocation = _invocation(words, command or old_command, load)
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


def _base_folder(words: Sequence[Word]) -> str:
    return last_value(words, "base_folder", options_of(Options)["base_folder"].default)


def _open(base_folder: str, name: str) -> tuple[RunRecord, Submitted]:
    folder = find_run(base_folder, name)
    # Whoever can write the folder chooses the programs that its flags and its command name.
    folder.require_mine("rerun", "`psboot report` shows its command, for you to read and submit.")
    old = RunRecord(folder)
    old.read()
    if old.view.submitted is None:
        raise DamagedRunError(folder, "events.jsonl holds no submission")
    if any(word.startswith(f"{HYDRA_BATCH_VARIABLE}=") for word in old.settings.command):
        raise Refused(
            f"Hydra launched {folder.name}, and a rerun would write over its jobs' folders. "
            "Run the Hydra app again instead."
        )
    if old.settings.is_executor:
        raise Refused(
            f"{folder.name} is the run of a psboot.Executor, whose calls are not recorded. "
            "Run its program again instead."
        )
    return old, old.view.submitted


def _enter_folder(old: RunRecord, submitted: Submitted) -> list[str]:
    """Change to the folder in which the old run's relative paths hold, and return notes."""
    folder, name = submitted.work_dir, old.folder.name
    if os.path.isdir(folder) and os.path.samefile(folder, "."):
        return []
    if old.moved_from or not os.path.isdir(folder):
        return [f"{name} was submitted in {folder}; the new run works in the current folder"]
    os.chdir(folder)
    os.environ["PWD"] = folder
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
