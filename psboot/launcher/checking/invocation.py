"""Parses a run's arguments into psboot's flags, the trainer's flags and the command."""

import os
from collections.abc import Sequence

from msgspec import Struct

from psboot import reference
from psboot.base.errors import Refused, suggestion
from psboot.plan.command import CLUSTER_FLAGS
from psboot.plan.python_command import parse_python
from psboot.spec.arguments import Assignment, Given, Spelling, match_flags, spellings, winning
from psboot.spec.flag_files import Word, flag_name, last_value, split_command, with_defaults
from psboot.spec.options import options_of
from psboot.spec.run_options import Options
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
    # Every use of a flag that counts, in order.
    assignments: Sequence[Assignment] = ()
    is_executor: bool = False
    callers_script: tuple[str, ...] = ()
    # The checkpoint that `resume --from` has named.
    goes_back_to: str = ""


def load_trainer_flags(words: Sequence[Word], command: Sequence[str], load: Loader) -> TrainerFlags:
    """Load the trainer's flag definitions, which the parser needs to tell flags from values."""
    listed = last_value(words, "flag_modules", "" if command else ",".join(reference.FLAG_MODULES))
    modules = [name.strip() for name in listed.split(",") if name.strip()]
    folders = [] if command else [reference.root()]
    if command and (python := parse_python(command)) and python.kind == "script":
        folders.append(os.path.dirname(os.path.abspath(python.target)))
    return load(tuple(modules), tuple(folders)) if modules else NoFlags()


def read_invocation(
    arguments: Sequence[str], load: Loader, verbs: Sequence[str] = (), words: Sequence[Word] = ()
) -> Invocation:
    """Parse the arguments and the default flag files. `verbs` are suggested for a stray word.

    If `words` are given, they take the place of the arguments' flags and of the default files.
    """
    flag_words, command = split_command(arguments)
    if len(flag_words) < len(arguments) and not command:
        raise Refused("nothing follows `--`. Put the trainer's command there, or leave it out.")
    words = words or with_defaults(flag_words)
    for word in words:
        if flag_name(word.text) == "train_dir":
            raise word.error(
                "--train_dir is set by psboot, to BASE_FOLDER/RUN_NAME/train. "
                "Use --base_folder and --run_name."
            )
    flags, options = load_trainer_flags(words, command, load), options_of(Options)
    trainer_names = own_names(flags)
    names = {n: Spelling(f.name, f.is_switch, is_ours=False) for n, f in flags.by_name.items()}
    names |= {n: Spelling.of(option) for n, option in spellings(options, flags.by_name).items()}
    assignments = []
    for matched in match_flags(words, names, [*options, *trainer_names]):
        if isinstance(matched, Word):
            raise matched.error(_stray_word_message(matched.text, verbs))
        assignments.append(matched)
    assignments = winning(assignments)
    for assignment in assignments:
        _check_owner(
            assignment,
            is_contested=assignment.name in trainer_names and names[assignment.name].is_ours,
        )
    given = Given(options, [item for item in assignments if item.is_ours])
    if SHARED in trainer_names and SHARED not in given.assignments:
        given.values[SHARED] = flags.by_name[SHARED].is_on
    trainer = [
        a for a in assignments if not a.is_ours or (a.name == SHARED and SHARED in trainer_names)
    ]
    return Invocation(tuple(arguments), given, trainer, flags, command, assignments)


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


def _stray_word_message(text: str, verbs: Sequence[str]) -> str:
    if text in verbs:
        return f"put the verb first, as in `psboot {text} ...`."
    advice = suggestion(text, verbs, "psboot ") or " The trainer's command goes after `--`."
    return f"unexpected argument {text!r}.{advice}"
