"""Lays out a laptop's project in a temporary folder on the login node, for the checks to read.

It looks as the run's snapshot will: the laptop's files, among links to the rest of FOLDER. A file
that an earlier run or FOLDER has already is taken from there, so psboot keeps no cache.
"""

import contextlib
import itertools
import os
import re
import shutil
from collections.abc import Iterable, Mapping, Sequence

from psboot.base.digests import LINK, digest_of
from psboot.runs.folder import RunFolder
from psboot.runs.snapshots.copy import CodeFolder, with_parents
from psboot.ssh.link import Channel
from psboot.ssh.transfer import path_below, receive_files

_MAX_EARLIER_RUNS = 4
# A folder of data may hold millions of files, of which the checks read only those that are named.
_MAX_LINKS_IN_FOLDER = 1000


def fill(
    channel: Channel, tree: str, folder: str, digests: Mapping[str, str], runs: Sequence[RunFolder]
) -> list[str]:
    """Put the laptop's files in `tree`, and return their names. `runs` are the newest first."""
    with_code = (run for run in runs if os.path.exists(run.snapshot_list))
    known = {
        digest: os.path.join(run.code, name)
        for run in reversed(list(itertools.islice(with_code, _MAX_EARLIER_RUNS)))
        for name, digest in CodeFolder(run).manifest.items()
    }
    names, missing = [], []
    for name, digest in digests.items():
        path, clusters_own = path_below(tree, name), os.path.join(folder, name)
        if digest.startswith(LINK):
            link = digest.removeprefix(LINK)
            target = os.path.normpath(os.path.join(os.path.dirname(name), link))
            # A link to the laptop's data gives way to the cluster's data.
            if target.startswith(("/", "..")) and os.path.lexists(clusters_own):
                continue
            os.symlink(link, path)
        elif not any(_take(source, path, digest) for source in (known.get(digest), clusters_own)):
            missing.append((name, digest))
        names.append(name)
    receive_files(channel, tree, missing)
    return names


def link_the_rest(
    mirror: str, folder: str, work_name: str, names: Iterable[str], words: Iterable[str]
) -> None:
    """Link what FOLDER has beside the laptop's files, and what the words name."""
    work_dir = os.path.normpath(os.path.join(folder, work_name))
    os.makedirs(mirror + work_dir, exist_ok=True)
    paths = [
        os.path.join(work_dir, part)
        for word in words
        for part in re.split(r"[=,\s]", word)
        if not os.path.isabs(part)
    ]
    for name in with_parents([work_name, *map(os.path.dirname, names)]):
        with contextlib.suppress(OSError), os.scandir(os.path.join(folder, name)) as entries:
            paths += (entry.path for entry in itertools.islice(entries, _MAX_LINKS_IN_FOLDER))
    for path in map(os.path.normpath, filter(os.path.lexists, paths)):
        while not os.path.lexists(mirror + os.path.dirname(path)):
            path = os.path.dirname(path)  # noqa: PLW2901
        # Behind a link, the new one would be made in the cluster's own folder.
        parent = mirror + os.path.dirname(path).rstrip("/")
        if os.path.realpath(parent) == parent and not os.path.lexists(mirror + path):
            os.symlink(path, mirror + path)


def _take(source: str | None, path: str, digest: str) -> bool:
    """Copy a file that the cluster has, if it is the one with this digest."""
    with contextlib.suppress(OSError):
        if source and digest_of(source) == digest:
            shutil.copy(source, path)
            return True
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
    return False
