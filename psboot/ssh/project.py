"""The project on the laptop: the files that a command takes to the cluster."""

import os
import re
import sys
from collections.abc import Sequence

from psboot.base import git
from psboot.base.digests import digest_of
from psboot.base.errors import Refused
from psboot.base.text import counted, listed, size
from psboot.spec.submission import OWNER_FILE
from psboot.ssh.link import Channel
from psboot.ssh.target import Target
from psboot.ssh.transfer import send_content

MAX_BYTES, MAX_FILES = 512 * 1024**2, 100_000
# `fetch` puts runs here, in the current folder.
FETCHED_RUNS = "runs"


def root_of(target: Target) -> str:
    """Return the laptop's folder that stands for the target's."""
    return target.project or git.top_of(".") or os.getcwd()


class Project:
    """The files below `root` that git does not ignore. Raises Refused if they are too many."""

    def __init__(self, root: str) -> None:
        self.root = root
        if os.path.join(os.path.realpath(os.path.expanduser("~")), "").startswith(
            os.path.join(root, "")
        ):
            raise Refused(
                f"{root} holds all your files, and psboot would send them to the cluster. Change "
                "to the project's folder, and put --ssh in its psboot.flags."
            )
        self._is_tracked = git.project_files(root, self._holds_runs)
        self._check_size({name: os.lstat(self._path(name)).st_size for name in self._is_tracked})

    def files(self) -> dict[str, tuple[str, bool]]:
        """Return each file's digest, and whether git tracks it."""
        digests = {name: digest_of(self._path(name)) for name in self._is_tracked}
        return {
            name: (digest, self._is_tracked[name]) for name, digest in digests.items() if digest
        }

    def send(self, channel: Channel, names: Sequence[str]) -> None:
        for name in names:
            if name not in self._is_tracked or os.path.islink(self._path(name)):
                raise Refused(f"the cluster has asked for {name!r}, which is not for it to have.")
            with open(self._path(name), "rb") as file:
                send_content(channel, file)

    def for_cluster(self, word: str) -> str:
        """Respell a word that names this Python, or a file of the project by an absolute path."""
        if word == sys.executable:
            return "python"
        match = re.fullmatch(r"([^=/]*=)?(/[^\0]*)", word)
        path = (
            os.path.join(os.path.realpath(os.path.dirname(match[2])), os.path.basename(match[2]))
            if match
            else ""
        )
        if match and os.path.relpath(path, self.root) in self._is_tracked:
            return f"{match[1] or ''}./{os.path.relpath(path)}"
        return word

    def _path(self, name: str) -> str:
        return os.path.join(self.root, name)

    def _holds_runs(self, folder: str) -> bool:
        is_fetched = folder in (os.path.abspath(FETCHED_RUNS), self._path(FETCHED_RUNS))
        return is_fetched or os.path.exists(os.path.join(folder, OWNER_FILE))

    def _check_size(self, sizes: dict[str, int]) -> None:
        if (total := sum(sizes.values())) <= MAX_BYTES and len(sizes) <= MAX_FILES:
            return
        largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:5]
        raise Refused(
            f"the project has {size(total)} in {counted(len(sizes), 'file')}, and --ssh sends at "
            f"most {size(MAX_BYTES)} in {MAX_FILES:,}. The largest are "
            f"{listed(f'{name} ({size(sizes[name])})' for name in largest)}. Name data and "
            "outputs in .gitignore, and keep them in the project's folder on the cluster."
        )
