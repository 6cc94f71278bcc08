"""Defines a verb, parses a verb's arguments, and finds the run that they name."""

import sys
from collections.abc import Callable, Mapping, Sequence

from msgspec import Struct

from psboot.base.errors import Refused
from psboot.base.linked_paths import absolute
from psboot.base.text import printable
from psboot.cli.help import option_lines
from psboot.cli.names import HELP_FLAGS
from psboot.launcher.checking.build_settings import check_choices
from psboot.launcher.checking.invocation import split_command
from psboot.launcher.control.tracking import TrackedRun
from psboot.runs.folder import RunFolder, find_run, latest_run
from psboot.spec.arguments import Assignment, Given, Spelling, match_flags, winning
from psboot.spec.flag_files import Word, flag_name, with_defaults
from psboot.spec.options import Option, options_of
from psboot.spec.settings import Settings


class Verb(Struct, frozen=True):
    """A subcommand, such as `psboot status`. `act` runs it and returns the exit status."""

    name: str
    purpose: str
    act: Callable[[Given], int]
    options: Mapping[str, Option] = {}
    takes_run: bool = True
    # The verb changes nothing, so it defaults to the latest run when none is named.
    only_reads: bool = True
    # For a positional argument that is not a run: the key under which `act` finds it.
    word: str = ""
    # `act` finds what follows `--` as "command".
    takes_command: bool = False


def run_verb(verb: Verb, arguments: Sequence[str]) -> int:
    options = {**verb.options, "base_folder": options_of(Settings)["base_folder"]}
    usage = f"psboot {verb.name}{'' if not verb.takes_run else ' [RUN]' if verb.only_reads else ' RUN'} {verb.word.upper()}".strip()
    arguments, command = split_command(arguments) if verb.takes_command else (arguments, ())
    usage += " [-- COMMAND]" if verb.takes_command else ""
    if any(positional in HELP_FLAGS for positional in arguments):
        print("\n".join([f"{usage}: {verb.purpose}", "", *option_lines(options.values())]))
        return 0
    # The default flag files are written for the launcher, so keep only the flags of this verb.
    words = [
        w for w in with_defaults(arguments) if not w.is_default or _names_an_option(options, w)
    ]
    if verb.takes_run:
        options["run_name"] = options_of(Settings)["run_name"]
    names = {name: Spelling.of(option) for name, option in options.items()}
    names |= {option.short: Spelling.of(option) for option in options.values() if option.short}
    assignments: list[Assignment] = []
    positional = None
    for match in match_flags(words, names, list(options)):
        if isinstance(match, Assignment):
            assignments.append(match)
        elif verb.takes_run and all(other.name != "run_name" for other in assignments):
            assignments.append(Assignment("run_name", match.text, match.text, match))
        elif verb.word and positional is None:
            positional = match.text
        else:
            raise match.error(f"unexpected argument {match.text!r}. The form is `{usage} [flags]`.")
    given = Given(options, winning(assignments))
    given.values |= {verb.word: positional} if verb.word else {}
    given.values |= {"command": command} if verb.takes_command else {}
    check_choices(given)
    if verb.takes_run and verb.only_reads and "run_name" not in given.assignments:
        given.values["run_name"] = latest_run(absolute(given["base_folder"])).name
        print(f"psboot: the latest run is {printable(given['run_name'])}", file=sys.stderr)
    if verb.takes_run and not given["run_name"]:
        raise Refused(f"name the run, as in `{usage}`. `psboot list` shows the runs.")
    return verb.act(given)


def _names_an_option(options: Mapping[str, Option], word: Word) -> bool:
    name = flag_name(word.text)
    return name in options or name.removeprefix("no").removeprefix("_") in options


def run_folder(given: Given) -> RunFolder:
    return find_run(absolute(given["base_folder"]), given["run_name"])


def open_run(given: Given) -> TrackedRun:
    return TrackedRun(run_folder(given))
