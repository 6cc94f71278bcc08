"""Finds the cluster that `--ssh` names, and the laptop's folder that stands for FOLDER there."""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Sequence
from typing import NamedTuple

from psboot.base import laptop
from psboot.base.errors import Refused
from psboot.spec.flag_files import (
    COMMAND_LINE,
    PROJECT_FILE,
    SSH_FLAGS,
    Word,
    flag_name,
    last_value,
    read_file,
    with_defaults,
)
from psboot.spec.paths import RunPaths

_HOST_AND_FOLDER = re.compile(r"([^\s:/-][^\s:/]*):(?!//)([^\0]+)")


class Target(NamedTuple):
    """A project's folder on a cluster."""

    host: str
    folder: str
    python: str
    # The laptop's folder whose psboot.flags names the cluster, or "" if something else does.
    project: str
    # The flags that chose all this on the command line.
    typed_flags: tuple[str, ...]


def find_target(flags: Sequence[str]) -> Target | None:
    """Return the cluster that the flags or the default files name. Raises Refused."""
    words = with_defaults(_without_missing_files(flags))
    project, uses = os.getcwd(), _ssh_flags(words)
    if not _ssh_flags([word for word in words if word.layer == 1]):
        project, above = _project_above()
        uses |= above | _ssh_flags([word for word in words if not word.is_default])
    word, value = uses.get("ssh", (Word(""), ""))
    if not value:
        return None
    if not (match := _HOST_AND_FOLDER.fullmatch(value)):
        if any(flag_name(other.text) == "flag_modules" for other in words):
            return None  # It may be the trainer's flag.
        raise word.error(
            f"--ssh cannot be {value!r}: it takes HOST:FOLDER, as in --ssh=hpc:/scratch/me/project. "
            "A port or a jump host belongs in ~/.ssh/config."
        )
    if word.is_default and _is_this_cluster(match[1], match[2], words):
        return None
    typed = (f"--{name}={text}" for name, (use, text) in uses.items() if not use.is_default)
    return Target(match[1], match[2], uses.get("ssh_python", (word, ""))[1], project, tuple(typed))


def without_ssh(flags: Sequence[str]) -> list[str]:
    kept, remaining = [], iter(flags)
    for word in remaining:
        if flag_name(word) not in SSH_FLAGS:
            kept.append(word)
        elif "=" not in word:
            next(remaining, None)
    return kept


def files_named_in(flags: Sequence[str]) -> list[str]:
    """Return the paths that --flagfile names and that this machine has."""
    paths = filter(None, map(_flag_file, flags, [*flags[1:], ""]))
    return [path for path in paths if os.path.exists(os.path.expanduser(path))]


def _without_missing_files(flags: Sequence[str]) -> list[str]:
    """Leave out each --flagfile that this machine lacks, since the cluster may have it."""
    found = ("", *files_named_in(flags))
    pairs = zip(flags, [*flags[1:], ""], strict=False)
    return [word for word, following in pairs if _flag_file(word, following) in found]


def _flag_file(word: str, following: str) -> str:
    if flag_name(word) != "flagfile":
        return ""
    return word.partition("=")[2] if "=" in word else following


def _is_this_cluster(host: str, folder: str, words: Sequence[Word]) -> bool:
    """Tell whether a laptop's runs for this target have arrived here.

    psboot.flags is often in git, and so in a clone on the login node too.
    """
    parts = ("~", folder, last_value(words, "base_folder", "runs"))
    base_folder = os.path.join(*map(os.path.expanduser, parts))
    for name in os.listdir(base_folder) if os.access(base_folder, os.R_OK) else ():
        with (
            contextlib.suppress(OSError, ValueError),
            open(RunPaths(os.path.join(base_folder, name)).settings, "rb") as file,
        ):
            if json.load(file).get("ssh_host") == host:
                return bool(shutil.which("sbatch"))  # A laptop may have the folder mounted.
    return False


def _ssh_flags(words: Sequence[Word]) -> dict[str, tuple[Word, str]]:
    """Return the last use of --ssh and of --ssh_python, each with its value."""
    uses = {}
    for word, following in zip(words, [*words[1:], Word("--")], strict=False):
        if (name := flag_name(word.text)) in SSH_FLAGS:
            _, equals, value = word.text.partition("=")
            if not equals and (word.source != COMMAND_LINE or following.text.startswith("--")):
                raise word.error(f"--{name} needs a value.")
            uses[name.removeprefix("psboot_")] = word, value if equals else following.text
    return uses


def _project_above() -> tuple[str, dict[str, tuple[Word, str]]]:
    """Return the nearest folder above whose psboot.flags names a cluster, and those flags."""
    folder = os.getcwd()
    while folder != "/" and laptop.ON_CLUSTER_VARIABLE not in os.environ:
        folder = os.path.dirname(folder)
        path = os.path.join(folder, PROJECT_FILE)
        with contextlib.suppress(OSError, Refused):
            # Another user's file must not choose where this user's code goes.
            if os.stat(path).st_uid == os.geteuid() and (uses := _ssh_flags(read_file(path, 1))):
                return folder, uses
    return "", {}
