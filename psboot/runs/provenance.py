"""Collects a submission's provenance: its command, git commit and package versions."""

import os
import sys
from collections.abc import Sequence

from psboot.base import git, laptop
from psboot.base.version import VERSION
from psboot.protocol.events import Process, Submitted
from psboot.runs.record import RunRecord
from psboot.runs.view import RunView
from psboot.spec.arguments import Assignment
from psboot.spec.settings import Settings


def describe_submission(
    settings: Settings,
    arguments: Sequence[str],
    assignments: Sequence[Assignment] = (),
    code_from: RunRecord | None = None,
) -> Submitted:
    if code_from and (source := code_from.view.submitted):
        commit, has_changes, edits = source.commit, source.uncommitted_changes, source.edits
    elif laptop.served:
        commit, has_changes, edits = laptop.served.code_version
    else:
        commit, has_changes, edits = git.code_version(settings.command)
    return Submitted(
        settings.submission,
        Process.current(),
        ("psboot", *arguments),
        settings.work_dir,
        commit,
        has_changes,
        installed_packages(),
        settings.run_dir,
        uid=os.geteuid(),
        flags=tuple(a.argument for a in assignments if not a.word.is_default),
        default_flags=tuple(a.argument for a in assignments if a.word.is_default),
        edits=edits,
    )


def typed_command(settings: Settings, view: RunView) -> list[str]:
    """Return the trainer's command as the user gave it, with the trainer's flags."""
    argv = view.submitted.argv if view.submitted else ()
    command = argv[argv.index("--") + 1 :] if "--" in argv else settings.command
    return [*command, *settings.trainer_flags]


def commit_words(submitted: Submitted) -> str:
    changes = ", with uncommitted changes" if submitted.uncommitted_changes else ""
    return submitted.commit[:12] + changes if submitted.commit else "unknown"


def installed_packages() -> dict[str, str]:
    """Return versions, read from folder names: importlib.metadata opens a file per package."""
    packages = {}
    for folder in filter(os.path.isdir, reversed(sys.path)):
        for entry in os.listdir(folder) if os.access(folder, os.R_OK) else ():
            stem, _, kind = entry.rpartition(".")
            if kind in ("dist-info", "egg-info") and "-" in stem:
                name, version = stem.split("-")[:2]
                packages[name.lower().replace("_", "-")] = version
    return {
        **dict(sorted(packages.items())),
        "python": sys.version.split()[0],
        "psboot": VERSION,
    }
