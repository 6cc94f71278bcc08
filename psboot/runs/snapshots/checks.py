"""Finds the ways in which a command may escape its `--snapshot` copy, or be surprised by it."""

import os
import re
from collections.abc import Iterator

from psboot.base.errors import Refused
from psboot.runs.snapshots.snapshot import Snapshot
from psboot.spec.settings import Settings


def check_copy(snapshot: Snapshot, typed: Settings, adjusted: Settings) -> list[str]:
    """Return warnings, given the settings before and after their adjustment. Raises Refused."""
    _check_scripts_are_copied(snapshot, typed)
    scripts = snapshot.shell_scripts(typed.command)
    command = {"the command": "\n".join(adjusted.command)}
    warnings = [
        *_live_paths(snapshot, {**command, "--setup": "\n".join(adjusted.setup), **scripts}),
        *_lost_hooks({**command, **scripts}),
        *_moved_folders(snapshot, typed),
    ]
    return list(dict.fromkeys(warnings))


def _check_scripts_are_copied(snapshot: Snapshot, typed: Settings) -> None:
    for word in typed.command if snapshot.source else ():
        name = snapshot.name_of(os.path.abspath(word))
        if name and word.endswith((".py", ".sh")) and snapshot.is_newer_than_source(name):
            raise Refused(
                f"{word} is not in the old run's code, which the new run would get. "
                "Add --nosnapshot to run the working tree, or submit a new run with --snapshot."
            )


def _live_paths(snapshot: Snapshot, texts: dict[str, str]) -> Iterator[str]:
    """Warn of absolute paths within a line of shell, which psboot does not rewrite."""
    for where, text in texts.items():
        paths = re.findall(rf"{re.escape(snapshot.root)}(?![\w.-])[\w./-]*", text)
        if live := next((p for p in paths if snapshot.is_copied(snapshot.name_of(p) or "")), None):
            yield f"warning: {where} names {live}, which is not frozen; use a relative path"


def _lost_hooks(texts: dict[str, str]) -> Iterator[str]:
    for where, text in texts.items():
        if any("PYTHONPATH" not in value for value in re.findall(r"\bPYTHONPATH=(\S*)", text)):
            yield (
                f"warning: {where} replaces PYTHONPATH, so an editable install is not frozen; "
                "end its value with :$PYTHONPATH"
            )


def _moved_folders(snapshot: Snapshot, typed: Settings) -> Iterator[str]:
    for word in (*typed.command, *typed.trainer_flags):
        path = word.rpartition("=")[2]
        name = snapshot.name_of(path) if os.path.isabs(path) and os.path.isdir(path) else None
        if name and snapshot.is_copied(name):
            yield f"{path} holds code, so the run reads and writes its copy, {snapshot.in_copy(name)}"
