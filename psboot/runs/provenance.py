"""Collects a submission's provenance: its command, git commit and package versions."""

import os
import subprocess
import sys
from collections.abc import Sequence

from psboot.base.version import VERSION
from psboot.protocol.events import Process, Submitted
from psboot.spec.settings import Settings


def describe_submission(settings: Settings, arguments: Sequence[str]) -> Submitted:
    commit = _git("rev-parse", "HEAD")
    changes = _git("status", "--porcelain", "--untracked-files=no") if commit else None
    return Submitted(
        settings.submission,
        Process.current(),
        ("psboot", *arguments),
        settings.work_dir,
        commit,
        None if changes is None else bool(changes),
        installed_packages(),
        settings.run_dir,
        uid=os.geteuid(),
    )


def _git(*arguments: str) -> str | None:
    try:
        command = ["git", "--no-optional-locks", *arguments]
        result = subprocess.run(command, capture_output=True, timeout=2, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return os.fsdecode(result.stdout).strip()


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
