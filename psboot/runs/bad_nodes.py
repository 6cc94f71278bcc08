"""The nodes that a user's runs have found faulty, which later runs on that cluster avoid."""

import contextlib
import os
import time
from urllib.parse import quote

from psboot.base.user_state import state_path

DAYS = 3


def folder_of(cluster: str) -> str:
    return state_path("bad_nodes", quote(cluster, safe="") or "default")


def remember(cluster: str, node: str, error: str) -> None:
    """Write a file for the node. Its time says how long the node is avoided."""
    with contextlib.suppress(OSError):
        os.makedirs(folder := folder_of(cluster), exist_ok=True)
        with open(os.path.join(folder, node), "wb") as file:
            file.write(error.encode(errors="replace") + b"\n")


def remembered(cluster: str) -> list[str]:
    oldest = time.time() - DAYS * 24 * 3600
    with contextlib.suppress(OSError), os.scandir(folder_of(cluster)) as entries:
        return sorted(entry.name for entry in entries if entry.stat().st_mtime > oldest)
    return []
