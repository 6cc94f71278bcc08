"""Matches arguments to flags in absl's syntax, and remembers where each came from.

absl's parser keeps neither the source nor the text as given, and a value that it has parsed does
not survive being written out again.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from msgspec import Struct

from psboot.base.errors import Refused, suggestion
from psboot.spec.flag_files import COMMAND_LINE, Word
from psboot.spec.options import Option

PREFIX = "psboot_"
# These names belong to psboot even if the trainer defines them. Add none: any other option leaves
# its name to the trainer's flag, and stays available with PREFIX.
_RESERVED_NAMES = frozenset(
    """
    account append_flags backend base_folder base_seed bind constraint cpus_per_node detach
    dry_run exclusive flag_modules framework gpu_log_interval gpus_per_worker grace gres
    hang_timeout host_suffix jemalloc jobs_per_gpu max_requeues max_restarts mem network_interface
    node_timeout num_nodes num_ps partition preload ps_port qos ready ready_timeout resume role
    run_name seed_stride slurm_arg snapshot stage stage_dir stop_signal sweep synchronous time
    warn_before worker_port_min workers_per_node
    """.split()  # noqa: SIM905
)


def spellings(options: Mapping[str, Option], trainer_names: Collection[str]) -> dict[str, Option]:
    """Map each accepted name to its option, given the names that the trainer's flags take."""
    unreserved = {name: option for name, option in options.items() if name not in _RESERVED_NAMES}
    aliases = {f"{PREFIX}{name}": option for name, option in unreserved.items()}
    aliases |= {option.short: option for option in options.values() if option.short}
    aliases = {name: option for name, option in aliases.items() if name not in trainer_names}
    return aliases | {
        n: o for n, o in options.items() if n not in unreserved or n not in trainer_names
    }


# These options accumulate over flag files and the command line. The command line still wins,
# because the last of two equal options or variables counts.
_ACCUMULATING = ("slurm_arg", "srun_arg", "env", "setup", "container_mount")


class Spelling(NamedTuple):
    """What a flag's name on the command line stands for."""

    name: str
    is_switch: bool
    is_ours: bool = True

    @classmethod
    def of(cls, option: Option) -> "Spelling":
        return cls(option.name, option.kind.is_switch)


class Assignment(Struct, frozen=True):
    """One use of a flag. `argument` is that use as a single word, such as `--name=value`."""

    name: str
    value: str
    argument: str
    word: Word
    is_ours: bool = True

    def refusal(self, problem: str) -> Refused:
        return self.word.error(f"--{self.name} cannot be {self.value!r}: {problem}.")


def match_flags(
    words: Sequence[Word], spellings: Mapping[str, Spelling], known: Sequence[str]
) -> Iterator[Assignment | Word]:
    """Yield an assignment for each flag, and the word itself for each positional argument."""
    remaining = iter(words)
    for word in remaining:
        if not word.text.startswith("-") or word.text == "-":
            yield word
            continue
        name, equals, value = word.text.removeprefix("-").removeprefix("-").partition("=")
        if name not in spellings:
            name, equals, value = _respelled(word.text, name, equals, value, spellings)
        if (flag := spellings.get(name)) is not None:
            if flag.is_switch and not equals:
                yield Assignment(flag.name, "true", f"--{name}", word, flag.is_ours)
                continue
            if not equals:
                following = next(remaining, None)
                if following is None or word.source != COMMAND_LINE:
                    raise word.error(f"--{name} needs a value.")
                value = following.text
            name = flag.name if flag.is_ours and len(name) == 1 else name
            yield Assignment(flag.name, value, f"--{name}={value}", word, flag.is_ours)
        elif (
            name[:2] == "no" and (flag := spellings.get(name[2:])) and flag.is_switch and not equals
        ):
            yield Assignment(flag.name, "false", f"--{name}", word, flag.is_ours)
        else:
            hint = (
                suggestion(name.replace("-", "_"), known, "--")
                or " A trainer's own flags go after `--`."
            )
            raise word.error(f"unknown flag --{name}.{hint}")


def _respelled(
    text: str, name: str, equals: str, value: str, spellings: Mapping[str, Spelling]
) -> tuple[str, str, str]:
    """Read dashes as underscores, `--no-bind` as `--nobind`, and `-N2` as `-N 2`."""
    underscored = name.replace("-", "_")
    if underscored in spellings or underscored.removeprefix("no") in spellings:
        return underscored, equals, value
    if underscored.startswith("no_") and underscored[3:] in spellings:
        return f"no{underscored[3:]}", equals, value
    short = spellings.get(text[1:2])
    is_typo = equals or suggestion(underscored, spellings)
    if short and short.is_ours and not short.is_switch and not is_typo:
        return text[1], "=", text[2:]
    return name, equals, value


def winning(assignments: Sequence[Assignment]) -> list[Assignment]:
    """Drop the assignments that a later file or the command line overrules."""
    top_layer = {(a.name, a.is_ours): a.word.layer for a in assignments}
    return [
        assignment
        for assignment in assignments
        if assignment.word.layer == top_layer[assignment.name, assignment.is_ours]
        or (assignment.is_ours and assignment.name in _ACCUMULATING)
    ]


class Given:
    """The values of some options, and the assignments that set them. Raises Refused."""

    def __init__(self, options: Mapping[str, Option], assignments: Sequence[Assignment]) -> None:
        self.assignments = {assignment.name: assignment for assignment in assignments}
        self.values = {name: option.default for name, option in options.items()}
        for name in self.assignments:
            kind = options[name].kind
            parsed = [_parse(options[name], use) for use in assignments if use.name == name]
            self.values[name] = kind.collect(parsed) if kind.collect else parsed[-1]

    def __getitem__(self, name: str) -> Any:
        return self.values[name]

    def on_command_line(self, name: str) -> bool:
        return name in self.assignments and not self.assignments[name].word.is_default

    def error(self, name: str, problem: str) -> Refused:
        """Return the error for a bad value, naming the flag file line if it came from one."""
        word = self.assignments[name].word if name in self.assignments else Word("")
        return word.error(problem)


def _parse(option: Option, assignment: Assignment) -> Any:
    if assignment.word.parsed is not None:
        return assignment.word.parsed
    if assignment.value.startswith("--") and not option.kind.takes_options:
        raise assignment.word.error(f"--{option.name} needs a value.")
    try:
        return option.kind.parse(assignment.value)
    except ValueError as error:
        raise assignment.refusal(str(error)) from None
