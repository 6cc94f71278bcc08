"""Parses a run's arguments into psboot's flags, the trainer's flags and the command."""

import itertools
import os
from collections.abc import Sequence

from msgspec import Struct

from psboot import reference
from psboot.base.errors import Refused, suggestion
from psboot.plan.command import CLUSTER_FLAGS
from psboot.plan.python_command import parse_python
from psboot.spec.arguments import Assignment, Given, Spelling, match_flags, spellings, winning
from psboot.spec.flag_files import Word, flag_name, with_defaults
from psboot.spec.options import options_of
from psboot.spec.settings import Settings
from psboot.spec.trainer_flags import Loader, NoFlags, TrainerFlags, own_names

# The only flag that psboot and the trainer may both define; both get its value.
SHARED = "synchronous"


class Invocation(Struct, frozen=True):
    """A parsed command line. `command` is empty for the reference trainer."""

    arguments: tuple[str, ...]
    # The values of psboot's flags.
    own: Given
    # The values given for the trainer's flags, and then the definitions of those flags.
    trainer: list[Assignment]
    trainer_flags: TrainerFlags
    command: tuple[str, ...]


def split_command(arguments: Sequence[str]) -> tuple[list[str], tuple[str, ...]]:
    """Split the arguments at the first `--`, into the flags and the trainer's command."""
    own = list(itertools.takewhile(lambda word: word != "--", arguments))
    return own, tuple(arguments[len(own) + 1 :])


def load_trainer_flags(words: Sequence[Word], command: Sequence[str], load: Loader) -> TrainerFlags:
    """Load the trainer's flag definitions, which the parser needs to tell flags from values."""
    modules: Sequence[str] = () if command else reference.FLAG_MODULES
    for word, following in zip(words, [*words[1:], Word("")], strict=False):
        _, equals, value = word.text.partition("=")
        if flag_name(word.text) == "flag_modules":
            listed = (value if equals else following.text).split(",")
            modules = [name.strip() for name in listed if name.strip()]
    folders = [] if command else [reference.root()]
    if command and (python := parse_python(command)) and python.kind == "script":
        folders.append(os.path.dirname(os.path.abspath(python.target)))
    return load(tuple(modules), tuple(folders)) if modules else NoFlags()


def read_invocation(
    arguments: Sequence[str], load: Loader, verbs: Sequence[str] = ()
) -> Invocation:
    """Parse the arguments and the default flag files. `verbs` are suggested for a stray word."""
    before, command = split_command(arguments)
    if len(before) < len(arguments) and not command:
        raise Refused("nothing follows `--`. Put the trainer's command there, or leave it out.")
    words = with_defaults(before)
    for word in words:
        if flag_name(word.text) == "train_dir":
            raise word.error(
                "--train_dir is set by psboot, to BASE_FOLDER/RUN_NAME/train. "
                "Use --base_folder and --run_name."
            )
    flags, options = load_trainer_flags(words, command, load), options_of(Settings)
    theirs = own_names(flags)
    names = {n: Spelling(f.name, f.is_switch, is_ours=False) for n, f in flags.by_name.items()}
    names |= {n: Spelling.of(option) for n, option in spellings(options, flags.by_name).items()}
    assignments = []
    for found in match_flags(words, names, [*options, *theirs]):
        if isinstance(found, Word):
            raise found.error(_stray(found.text, verbs))
        assignments.append(found)
    assignments = winning(assignments)
    for assignment in assignments:
        _check_owner(
            assignment, is_contested=assignment.name in theirs and names[assignment.name].is_ours
        )
    own = Given(options, [each for each in assignments if each.is_ours])
    if SHARED in theirs and SHARED not in own.assignments:
        own.values[SHARED] = flags.by_name[SHARED].is_on
    trainer = [a for a in assignments if not a.is_ours or (a.name == SHARED and SHARED in theirs)]
    return Invocation(tuple(arguments), own, trainer, flags, command)


def _check_owner(assignment: Assignment, *, is_contested: bool) -> None:
    """Refuse a flag that both psboot and the trainer define, or that psboot sets for each task."""
    name = assignment.name
    if is_contested and name != SHARED and not assignment.word.is_default:
        raise assignment.word.error(
            f"--{name} is ambiguous: psboot and the trainer both define it. "
            "Put the trainer's after `--`, and psboot's in ./psboot.flags."
        )
    if name in CLUSTER_FLAGS:
        raise assignment.word.error(
            f"--{name} differs for each task, so psboot sets it. Leave it out."
        )


def _stray(text: str, verbs: Sequence[str]) -> str:
    if text in verbs:
        return f"put the verb first, as in `psboot {text} ...`."
    advice = suggestion(text, verbs, "psboot ") or " The trainer's command goes after `--`."
    return f"unexpected argument {text!r}.{advice}"
