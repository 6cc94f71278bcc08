"""Matching arguments to absl flags, remembering where each came from.

absl's own parser would do the matching, but it keeps neither the source nor the text as given,
and a parsed value does not survive being written out again.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from absl import flags

from psboot.base.errors import suggestion
from psboot.spec.flag_files import COMMAND_LINE, Word

Lookup = Callable[[str], "flags.Flag[Any] | None"]
# Slurm takes the last of two equal options, so the command line wins although these add up.
_ADDS_UP = ("slurm_arg",)


@dataclass(frozen=True)
class Assignment:
    """One use of a flag. `argument` is the single word that repeats it exactly."""

    name: str
    value: str
    argument: str
    word: Word


def lookup_in(*sets: flags.FlagValues) -> Lookup:
    return lambda name: next((values[name] for values in sets if name in values), None)


def match_flags(
    words: Sequence[Word], lookup: Lookup, known: Sequence[str]
) -> Iterator[Assignment | Word]:
    """Yield an assignment for each flag, and the words that are none."""
    remaining = iter(words)
    for word in remaining:
        if not word.text.startswith("-") or word.text == "-":
            yield word
            continue
        name, equals, value = word.text.removeprefix("-").removeprefix("-").partition("=")
        if (flag := lookup(name)) is not None:
            if flag.boolean and not equals:
                yield Assignment(flag.name, "true", f"--{name}", word)
                continue
            if not equals:
                following = next(remaining, None)
                if following is None or word.source != COMMAND_LINE:
                    raise word.error(f"--{name} needs a value.")
                value = following.text
            yield Assignment(flag.name, value, f"--{name}={value}", word)
        elif name[:2] == "no" and getattr(lookup(name[2:]), "boolean", False) and not equals:
            yield Assignment(name[2:], "false", f"--{name}", word)
        else:
            near = suggestion(name, known, "--") or " A trainer's own flags go after `--`."
            raise word.error(f"unknown flag --{name}.{near}")


def winning(assignments: Sequence[Assignment]) -> list[Assignment]:
    """Drop the assignments that a later file or the command line overrules."""
    top = {assignment.name: assignment.word.layer for assignment in assignments}
    return [a for a in assignments if a.word.layer == top[a.name] or a.name in _ADDS_UP]


def parse_into(values: flags.FlagValues, assignment: Assignment) -> None:
    try:
        values[assignment.name].parse(assignment.value)
    except (flags.Error, ValueError, TypeError) as error:
        problem = str(error).rpartition(f"{assignment.value}: ")[2]
        if problem.startswith(("invalid literal", "could not convert")):
            problem = "it takes a " + ("whole number" if "int()" in problem else "number")
        elif "Non-boolean" in problem:
            problem = "it takes true or false"
        raise assignment.word.error(
            f"--{assignment.name} cannot be {assignment.value!r}: {problem}."
        ) from None


class Given:
    """Parsed flags, and the assignments that set them."""

    def __init__(self, values: flags.FlagValues, assignments: Sequence[Assignment]) -> None:
        self.values = values
        self.assignments = {assignment.name: assignment for assignment in assignments}
        for assignment in assignments:
            if assignment.value.startswith("--") and assignment.name not in _ADDS_UP:
                raise assignment.word.error(f"--{assignment.name} needs a value.")
            parse_into(values, assignment)

    def __getitem__(self, name: str) -> Any:
        return self.values[name].value

    def on_command_line(self, name: str) -> bool:
        return name in self.assignments and not self.assignments[name].word.is_default

    def error(self, name: str, problem: str) -> Exception:
        """Return the error for a bad value, naming the flag file line if it came from one."""
        word = self.assignments[name].word if name in self.assignments else Word("")
        return word.error(problem)
