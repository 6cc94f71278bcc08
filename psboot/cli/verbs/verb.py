"""Defines a verb, parses a verb's arguments, and finds the run that they name."""

import contextlib
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from msgspec import Struct

from psboot.base.errors import Refused
from psboot.base.linked_paths import absolute, current_folder
from psboot.base.text import printable
from psboot.cli.help import option_lines
from psboot.cli.names import HELP_FLAGS
from psboot.launcher.checking.build_settings import check_choices
from psboot.launcher.control.tracking import TrackedRun
from psboot.runs.folder import RunFolder, find_run, latest_run, runs_in
from psboot.spec.arguments import Assignment, Given, Spelling, match_flags, winning
from psboot.spec.flag_files import (
    PROJECT_FILE,
    Word,
    flag_name,
    last_value,
    split_command,
    with_defaults,
)
from psboot.spec.options import Option, options_of
from psboot.spec.run_options import Options

COMMON_FLAGS = ("base_folder", "ssh", "ssh_python")


class Verb(Struct, frozen=True):
    """A subcommand, such as `psboot status`. `act` runs it and returns the exit status."""

    name: str
    purpose: str
    act: Callable[[Given], int]
    options: Mapping[str, Option] = {}
    takes_run: bool = True
    # The verb changes nothing, so it defaults to the latest run when none is named, and looks for
    # the base folder in the folders above.
    only_reads: bool = True
    # For a positional argument that is not a run: the key under which `act` finds it.
    word: str = ""
    # `act` finds the arguments after the run as "paths".
    takes_paths: bool = False
    # `act` finds what follows `--` as "command".
    takes_command: bool = False
    # For a verb that takes several runs: how its usage spells them. `act` finds them as "runs".
    runs: str = ""
    # The verb takes a run and then the launcher's arguments. `act` finds them all as "arguments".
    launches: bool = False

    @property
    def usage(self) -> str:
        run = self.runs or ("[RUN]" if self.only_reads else "RUN")
        words = "[PATH...]" if self.takes_paths else self.word.upper()
        parts = (self.takes_run and run, words, self.takes_command and "[-- COMMAND]")
        return " ".join(["psboot", self.name, *(part for part in parts if part)])


def run_verb(verb: Verb, arguments: Sequence[str]) -> int:
    options = {**verb.options, **{name: options_of(Options)[name] for name in COMMON_FLAGS}}
    flags, command = split_command(arguments) if verb.takes_command else (arguments, ())
    if any(flag in HELP_FLAGS for flag in flags):
        print("\n".join([f"{verb.usage}: {verb.purpose}", "", *option_lines(options.values())]))
        return 0
    if verb.launches:
        given = Given({}, [])
        given.values["arguments"] = arguments
        return verb.act(given)
    if verb.takes_run:
        options["run_name"] = options_of(Options)["run_name"]
    given = _parse(verb, options, flags)
    given.values |= {"command": command} if verb.takes_command else {}
    check_choices(given)
    if verb.only_reads and not given.on_command_line("base_folder"):
        given.values["base_folder"] = _nearest_base_folder(given["base_folder"])
    if verb.takes_run and verb.only_reads and not verb.runs and "run_name" not in given.assignments:
        given.values["run_name"] = latest_run(absolute(given["base_folder"])).name
        print(f"psboot: the latest run is {printable(given['run_name'])}", file=sys.stderr)
    if verb.takes_run and not (given["run_name"] and all(given["runs"])):
        raise Refused(f"name the run, as in `{verb.usage}`. `psboot list` shows the runs.")
    return verb.act(given)


def _parse(verb: Verb, options: Mapping[str, Option], flags: Sequence[str]) -> Given:
    # The default flag files are written for the launcher, so keep only the flags of this verb.
    own = {name: option for name, option in options.items() if name != "run_name"}
    words = [w for w in with_defaults(flags) if not w.is_default or _names_an_option(own, w)]
    names = {name: Spelling.of(option) for name, option in options.items()}
    names |= {option.short: Spelling.of(option) for option in options.values() if option.short}
    assignments: list[Assignment] = []
    positional, paths = None, []
    for match in match_flags(words, names, list(options)):
        if isinstance(match, Assignment):
            assignments.append(match)
        elif verb.takes_run and (verb.runs or all(a.name != "run_name" for a in assignments)):
            assignments.append(Assignment("run_name", match.text, match.text, match))
        elif verb.takes_paths:
            paths.append(match.text)
        elif verb.word and positional is None:
            positional = match.text
        else:
            raise match.error(
                f"unexpected argument {match.text!r}. The form is `{verb.usage} [flags]`."
            )
    given = Given(options, winning(assignments))
    if verb.takes_run:
        given.values["runs"] = [a.value for a in assignments if a.name == "run_name"]
    given.values |= {verb.word: positional} if verb.word else {}
    given.values |= {"paths": paths} if verb.takes_paths else {}
    return given


def _nearest_base_folder(default: str) -> str:
    """Return the base folder, or if there is none here, that of the nearest folder above with runs."""
    if os.path.lexists(absolute(default)):
        return default
    for folder in Path(current_folder()).parents:
        with contextlib.suppress(Refused):
            project_file = folder / PROJECT_FILE
            words = with_defaults([f"--flagfile={project_file}"] if project_file.is_file() else [])
            named = last_value(words, "base_folder", default)
            candidate = os.path.join(folder, os.path.expanduser(named))
            if runs_in(candidate):
                return candidate
    return default


def _names_an_option(options: Mapping[str, Option], word: Word) -> bool:
    name = flag_name(word.text)
    return name in options or name.removeprefix("no").removeprefix("_") in options


def run_folder(given: Given) -> RunFolder:
    return find_run(absolute(given["base_folder"]), given["run_name"])


def run_folders(given: Given) -> list[RunFolder]:
    """Return the folder of each named run. Raises Refused if any is missing."""
    return [find_run(absolute(given["base_folder"]), name) for name in given["runs"]]


def open_run(given: Given) -> TrackedRun:
    return TrackedRun(run_folder(given))
