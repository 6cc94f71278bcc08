"""What the launcher needs to know of the trainer's own flags, however they are defined."""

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
    # It comes with absl, as --verbosity does.
    is_builtin: bool
    help: str


class Usage(Struct, frozen=True):
    """How a run would use the trainer's flags."""

    assignments: Sequence[Assignment]
    # Each flag and value of a sweep.
    swept: Sequence[tuple[str, str]]
    # Flags that only the tasks will have, so that no validator may miss them yet.
    set_later: Sequence[str]


class TrainerFlags(Protocol):
    """The flags of `--flag_modules`."""

    @property
    def by_name(self) -> Mapping[str, TrainerFlag]:
        """Return them by each of their names."""

    def check(self, usage: Usage) -> None:
        """Raise Refused for what the trainer would refuse."""


class NoFlags:
    """A trainer that has told us of none."""

    @property
    def by_name(self) -> Mapping[str, TrainerFlag]:
        return {}

    def check(self, usage: Usage) -> None:
        """There is nothing to check."""


# Imports modules, from the current folder and from the further ones, which are searched first.
Loader = Callable[[tuple[str, ...], tuple[str, ...]], TrainerFlags]


def own_names(flags: TrainerFlags) -> list[str]:
    """Return the names that the trainer's modules define themselves."""
    return list(dict.fromkeys(flag.name for flag in flags.by_name.values() if not flag.is_builtin))
