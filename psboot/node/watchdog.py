"""Cleans up after an agent that was killed.

A shell waits on a pipe from the agent, which costs 1 MB where Python would cost 9. If the pipe
closes without a goodbye, the shell becomes `main` below.
"""

import contextlib
import os
import shutil
import subprocess
import sys
from collections.abc import Iterable, Sequence

from psboot import procfs
from psboot.node.helper import helper_arguments

# It leaves the agent's process tree, which Slurm may kill as a whole.
_SCRIPT = (
    "exec 3<&0; (trap '' HUP INT TERM; while read -r line; do last=$line; done; "
    '[ "$last" = done ] || exec "$@" "$last") <&3 &'
)


class Watchdog:
    """Start it before the agent becomes a subreaper, or the agent would adopt it."""

    def __init__(self, marker: str, folders: Sequence[str], stderr: int) -> None:
        reader, self._pipe = os.pipe()
        command = [sys.executable, "-I", "-S", *helper_arguments("watchdog"), marker, *folders]
        subprocess.run(
            ["/bin/sh", "-c", _SCRIPT, "watchdog", *command],
            stdin=reader,
            stdout=subprocess.DEVNULL,
            stderr=stderr,  # Whoever started the agent sees this close once all is clean.
            cwd="/",
            start_new_session=True,
            check=True,
        )
        os.close(reader)

    def watch(self, sessions: Iterable[int]) -> None:
        self._tell(" ".join(map(str, sessions)))

    def dismiss(self) -> None:
        self._tell("done")
        os.close(self._pipe)

    def _tell(self, line: str) -> None:
        with contextlib.suppress(OSError):
            os.write(self._pipe, f"{line}\n".encode())


def remove_folders(folders: Iterable[str]) -> None:
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)


def main() -> None:
    marker, *folders, watched = sys.argv[1:]
    sessions = set(map(int, watched.split()))
    procfs.kill_family(
        lambda found: found.session in sessions or procfs.is_marked(found.pid, marker)
    )
    remove_folders(folders)
