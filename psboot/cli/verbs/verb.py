"""What all verbs share: their flags, and the run that they are about."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from psboot.base.errors import UsageError
from psboot.cli.definitions import FlagSet, add_base_folder
from psboot.cli.help import flag_lines
from psboot.cli.invocation import HELP_FLAGS
from psboot.launcher.checks import absolute
from psboot.launcher.run import Run
from psboot.runs.folder import RunFolder, find_run
from psboot.spec.arguments import Assignment, Given, lookup_in, match_flags, winning
from psboot.spec.flag_files import Word, with_defaults


@dataclass(frozen=True)
class Verb:
    """`act` returns the exit status."""

    name: str
    purpose: str
    act: Callable[[Given], int]
    add_flags: Callable[[FlagSet], None] = lambda _: None
    takes_run: bool = True


def run_verb(verb: Verb, arguments: Sequence[str]) -> int:
    own = FlagSet()
    verb.add_flags(own)
    add_base_folder(own)
    usage = f"psboot {verb.name}{' RUN' if verb.takes_run else ''}"
    if any(word in HELP_FLAGS for word in arguments):
        print("\n".join([f"{usage}: {verb.purpose}", "", *flag_lines(own.values, own.values)]))
        return 0
    # The default files are written for the launcher; a verb takes the flags it has too.
    words = [word for word in with_defaults(arguments) if not word.is_default or _has(own, word)]
    if verb.takes_run:
        own.text("run_name", None, "The run.")
    assignments: list[Assignment] = []
    for found in match_flags(words, lookup_in(own.values), list(own.values)):
        if isinstance(found, Assignment):
            assignments.append(found)
        elif verb.takes_run and all(other.name != "run_name" for other in assignments):
            assignments.append(Assignment("run_name", found.text, found.text, found))
        else:
            raise found.error(f"unexpected argument {found.text!r}. The form is `{usage} [flags]`.")
    given = Given(own.values, winning(assignments))
    if verb.takes_run and not given["run_name"]:
        raise UsageError(f"name the run, as in `{usage}`. `psboot list` shows the runs.")
    return verb.act(given)


def _has(own: FlagSet, word: Word) -> bool:
    name = word.text.lstrip("-").partition("=")[0]
    return name in own.values or name.removeprefix("no") in own.values


def run_folder(given: Given) -> RunFolder:
    return find_run(absolute(given["base_folder"]), given["run_name"])


def open_run(given: Given) -> Run:
    return Run(run_folder(given))
