"""Cleans up after an agent that was killed.

A shell waits on a pipe from the agent, which costs 1 MB where Python would cost 9. If the pipe
closes without the line "done", the shell executes `main` below.
"""

import contextlib
import os
import subprocess
import sys
from collections.abc import Collection, Iterable

from psboot.agent.module_arguments import module_arguments
from psboot.agent.workspace import Workspace
from psboot.base import procfs
from psboot.base.procfs import ProcessId, Stat

# The waiting shell leaves the agent's process tree, which Slurm may kill as a whole.
_SCRIPT = (
    "exec 3<&0; (trap '' HUP INT TERM USR1 USR2; last=; while read -r line; do last=$line; done; "
    '[ "$last" = done ] || exec "$@" "$last") <&3 &'
)


class Watchdog:
    """The agent's end of the pipe to the watchdog.

    Create it before PR_SET_CHILD_SUBREAPER, or the agent adopts the watchdog and kills it.
    """

    def __init__(self, workspace: Workspace, stderr: int) -> None:
        reader, self._pipe = os.pipe()
        command = [sys.executable, "-I", "-S", *module_arguments("processes.watchdog"), *workspace]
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

    def watch(self, leaders: Iterable[ProcessId]) -> None:
        self._tell(" ".join(f"{pid}:{started}" for pid, started in leaders))

    def dismiss(self) -> None:
        self._tell("done")
        os.close(self._pipe)
        self._pipe = -1

    def _tell(self, line: str) -> None:
        with contextlib.suppress(OSError):
            os.write(self._pipe, f"{line}\n".encode())


def kill_remains(marker: str, leaders: Collection[ProcessId]) -> None:
    """Kill the processes with the marker, and the sessions of `leaders` unless they were reused."""
    sessions, known = {leader.pid for leader in leaders}, set(leaders)

    def members() -> list[Stat]:
        everyone = procfs.everyone()
        certain = [
            process
            for process in everyone
            if process.id in known or procfs.is_marked(process.pid, marker)
        ]
        # A session id alone proves nothing: once the session is empty, the id can be reused.
        proven = sessions & {process.session for process in certain}
        family = procfs.family(
            lambda process: process in certain or process.session in proven, among=everyone
        )
        known.update(process.id for process in family)
        return family

    procfs.kill_all(members)


def main() -> None:
    *fields, watched = sys.argv[1:]
    workspace = Workspace(*fields)
    leaders = [ProcessId(*map(int, word.split(":"))) for word in watched.split()]
    kill_remains(workspace.marker, leaders)
    workspace.remove()
