"""Parses `--sidecar` and `--service`, which each name a command, and a service's options."""

import functools
import re
from collections.abc import Sequence

from msgspec import Struct

from psboot.base.errors import Refused
from psboot.spec.value_types import READINESS, Kind, split_command

# Shell operators. No shell runs the command, so these would arrive as plain arguments.
_SHELL_WORDS = frozenset({"|", "||", "&", "&&", ";", ">", ">>", "<", "2>&1"})


class Sidecar(Struct, frozen=True):
    """One `NAME=COMMAND` of `--sidecar` or `--service`."""

    name: str
    command: tuple[str, ...]


def _parse(text: str) -> Sidecar:
    name, _, line = text.partition("=")
    command = split_command(line)
    if not re.fullmatch(r"[A-Za-z][\w.\-]*", name) or not command:
        raise ValueError("it takes NAME=COMMAND, as in board='tensorboard --port {psboot.port}'")
    if _SHELL_WORDS.intersection(command):
        raise ValueError("no shell runs it, so for a pipe or a redirection use sh -c '...'")
    return Sidecar(name, command)


def _collect(plural: str, commands: Sequence[Sidecar]) -> tuple[Sidecar, ...]:
    names = [command.name for command in commands]
    if duplicates := [name for name in names if names.count(name) > 1]:
        raise Refused(f"two {plural} are called {duplicates[0]}. Give each a name of its own.")
    return tuple(commands)


def _parse_count(text: str) -> tuple[str, int]:
    if not (match := re.fullmatch(r"([^=]+)=([0-9]{1,4})", text)):
        raise ValueError("it takes a service's name and a number, as in model=1")
    return match[1], int(match[2])


def _parse_readiness(text: str) -> tuple[str, str]:
    name, _, how = text.partition("=")
    if name and how.startswith("log:") and how != "log:":
        return name, READINESS.parse(how)
    if not (name and re.fullmatch(r"port|notify|http:/(?!/)[!-~]*", how)):
        raise ValueError("it takes NAME=HOW, where HOW is port, http:/PATH, log:REGEX or notify")
    return name, how


SIDECARS = Kind(_parse, list, collect=functools.partial(_collect, "sidecars"))
SERVICES = Kind(_parse, list, collect=functools.partial(_collect, "services"))
SERVICE_GPUS = Kind(_parse_count, list, collect=tuple)
SERVICE_READINESS = Kind(_parse_readiness, list, collect=tuple)
