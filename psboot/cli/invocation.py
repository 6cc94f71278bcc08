"""The launcher's command line, sorted into psboot's flags, the trainer's, and the command."""

import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass

from absl import flags

from psboot import reference
from psboot.base.errors import UsageError, suggestion
from psboot.cli import trainer_flags
from psboot.cli.definitions import launcher_flags
from psboot.plan.command import CLUSTER_FLAGS
from psboot.plan.python_command import parse_python
from psboot.spec.arguments import Assignment, Given, lookup_in, match_flags, winning
from psboot.spec.flag_files import Word, with_defaults

VERBS = ("status", "logs", "cancel", "report", "list", "doctor")
HELP_FLAGS = ("--help", "-h", "-help", "--helpshort", "-?", "--helpfull")


@dataclass(frozen=True)
class Invocation:
    """`command` is empty for the reference trainer."""

    arguments: tuple[str, ...]
    own: Given
    trainer: list[Assignment]
    command: tuple[str, ...]


def split_command(arguments: Sequence[str]) -> tuple[list[str], tuple[str, ...]]:
    own = list(itertools.takewhile(lambda word: word != "--", arguments))
    return own, tuple(arguments[len(own) + 1 :])


def load_flag_modules(words: Sequence[Word], command: Sequence[str]) -> None:
    """Import the trainer's flags first: they decide which words are values."""
    modules: Sequence[str] = () if command else reference.FLAG_MODULES
    for word, following in zip(words, [*words[1:], Word("")], strict=False):
        flag, equals, value = word.text.partition("=")
        if flag in ("--flag_modules", "-flag_modules"):
            listed = (value if equals else following.text).split(",")
            modules = [name.strip() for name in listed if name.strip()]
    folders = [] if command else [reference.root()]
    if command and (python := parse_python(command)) and python.kind == "script":
        folders.append(os.path.dirname(os.path.abspath(python.target)))
    trainer_flags.load(modules, folders)


def read_invocation(arguments: Sequence[str]) -> Invocation:
    before, command = split_command(arguments)
    if len(before) < len(arguments) and not command:
        raise UsageError("nothing follows `--`. Put the trainer's command there, or leave it out.")
    words = with_defaults(before)
    for word in words:
        if word.text.partition("=")[0] in ("--train_dir", "-train_dir"):
            raise word.error(
                "--train_dir is set by psboot, to BASE_FOLDER/RUN_NAME/train. "
                "Use --base_folder and --run_name."
            )
    load_flag_modules(words, command)
    values, theirs = launcher_flags().values, trainer_flags.defined()
    assignments = []
    for found in match_flags(words, lookup_in(values, flags.FLAGS), [*values, *theirs]):
        if isinstance(found, Word):
            raise found.error(_stray(found.text))
        assignments.append(found)
    own: list[Assignment] = []
    trainer: list[Assignment] = []
    for assignment in winning(assignments):
        _check_owner(
            assignment, is_ours=assignment.name in values, is_theirs=assignment.name in theirs
        )
        if assignment.name in values:
            own.append(assignment)
        if assignment.name not in values or (
            assignment.name == "synchronous" and "synchronous" in theirs
        ):
            trainer.append(assignment)
    if "synchronous" in theirs:
        values.set_default("synchronous", flags.FLAGS["synchronous"].default is True)
    return Invocation(tuple(arguments), Given(values, own), trainer, command)


def _check_owner(assignment: Assignment, *, is_ours: bool, is_theirs: bool) -> None:
    name = assignment.name
    if is_ours and is_theirs and name != "synchronous" and not assignment.word.is_default:
        raise assignment.word.error(
            f"--{name} is ambiguous: psboot and the trainer both define it. "
            "Put the trainer's after `--`, and psboot's in ./psboot.flags."
        )
    if name in CLUSTER_FLAGS:
        raise assignment.word.error(
            f"--{name} differs for each task, so psboot sets it. Leave it out."
        )


def _stray(text: str) -> str:
    if text in VERBS:
        return f"put the verb first, as in `psboot {text} ...`."
    advice = suggestion(text, VERBS, "psboot ") or " The trainer's command goes after `--`."
    return f"unexpected argument {text!r}.{advice}"
