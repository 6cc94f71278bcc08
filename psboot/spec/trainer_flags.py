"""The interface through which the launcher lists and checks the trainer's flags."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from msgspec import Struct

from psboot.spec.arguments import Assignment


class TrainerFlag(Struct, frozen=True):
    """One flag that the trainer takes."""

    name: str
    is_switch: bool
    is_on: bool
    repeats: bool
    # absl itself defines the flag, as it does --verbosity.
    is_builtin: bool
    help: str


class Usage(Struct, frozen=True):
    """How a run would use the trainer's flags."""

    assignments: Sequence[Assignment]
    # Each flag and value of a sweep.
    swept: Sequence[tuple[str, str]]
    # Flags that are set only when a task starts. Validators that need them are skipped.
    set_later: Sequence[str]


class TrainerFlags(Protocol):
    """The flags of `--flag_modules`."""

    @property
    def by_name(self) -> Mapping[str, TrainerFlag]:
        """Return the flags under each of their names."""

    def check(self, usage: Usage) -> None:
        """Raise Refused for what the trainer would refuse."""


class NoFlags:
    """The flags of a trainer that has no `--flag_modules`."""

    @property
    def by_name(self) -> Mapping[str, TrainerFlag]:
        return {}

    def check(self, usage: Usage) -> None:
        """There is nothing to check."""


# Takes the modules to import, and folders to search for them before the current folder.
Loader = Callable[[tuple[str, ...], tuple[str, ...]], TrainerFlags]


def own_names(flags: TrainerFlags) -> list[str]:
    """Return the names that the trainer's modules define themselves."""
    return list(dict.fromkeys(flag.name for flag in flags.by_name.values() if not flag.is_builtin))
