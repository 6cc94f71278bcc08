"""Parses `--sidecar`, a named command that runs beside the training."""

import re
from collections.abc import Sequence

from msgspec import Struct

from psboot.base.errors import Refused
from psboot.spec.value_types import Kind, split_command

# Shell operators. No shell runs the command, so these would arrive as plain arguments.
_SHELL_WORDS = frozenset({"|", "||", "&", "&&", ";", ">", ">>", "<", "2>&1"})


class NamedCommand(Struct, frozen=True):
    """One `--sidecar NAME=COMMAND`."""

    name: str
    command: tuple[str, ...]


def _parse(text: str) -> NamedCommand:
    name, _, line = text.partition("=")
    command = split_command(line)
    if not re.fullmatch(r"[A-Za-z][\w.\-]*", name) or not command:
        raise ValueError("it takes NAME=COMMAND, as in board='tensorboard --port {psboot.port}'")
    if _SHELL_WORDS.intersection(command):
        raise ValueError("no shell runs it, so for a pipe or a redirection use sh -c '...'")
    return NamedCommand(name, command)


def _collect(sidecars: Sequence[NamedCommand]) -> tuple[NamedCommand, ...]:
    names = [sidecar.name for sidecar in sidecars]
    if duplicates := [name for name in names if names.count(name) > 1]:
        raise Refused(f"two sidecars are called {duplicates[0]}. Give each a name of its own.")
    return tuple(sidecars)


SIDECARS = Kind(_parse, list, collect=_collect)
