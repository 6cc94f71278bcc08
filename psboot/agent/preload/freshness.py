"""Notices when the files that the fork server has read are no longer what a new process would read."""

import contextlib
import os
import sys
import time
from collections.abc import Iterable

# On a slow file system, a look at every module may take this share of the time, and no more.
_QUICK_SECONDS, _MAX_SHARE = 0.1, 0.05


class Freshness:
    """The installed packages as they are now. Make it before the imports, and `add` after them."""

    def __init__(self) -> None:
        self._sites = [entry for entry in sys.path if entry.endswith("-packages")]
        self._packages = self._list_packages()
        self._stamps: dict[str, tuple[int, int, int] | None] = {}
        self._next_full_look = 0.0

    def add(self, paths: Iterable[str]) -> None:
        self._stamps |= {path: _stamp(path) for path in paths if path not in self._stamps}

    def add_installed_modules(self) -> None:
        # Asking a lazy module for an attribute would import more.
        modules = (
            object.__getattribute__(m, "__dict__")
            for m in sys.modules.values()
            if isinstance(m, type(sys))
        )
        paths = (module.get("__file__") for module in modules)
        self.add(path for path in paths if isinstance(path, str) and "-packages/" in path)

    def is_stale(self) -> bool:
        if self._list_packages() != self._packages:
            return True
        if (began := time.monotonic()) < self._next_full_look:
            return False
        is_stale = any(_stamp(path) != stamp for path, stamp in self._stamps.items())
        if (seconds := time.monotonic() - began) > _QUICK_SECONDS:
            self._next_full_look = began + seconds / _MAX_SHARE
        return is_stale

    def _list_packages(self) -> set[tuple[str, str]]:
        entries: set[tuple[str, str]] = set()
        for site in self._sites:
            with contextlib.suppress(OSError):
                entries.update((site, name) for name in os.listdir(site) if name != "__pycache__")
        return entries


def _stamp(path: str) -> tuple[int, int, int] | None:
    try:
        facts = os.stat(path)
    except OSError:
        return None
    return facts.st_ino, facts.st_size, facts.st_mtime_ns
