"""The child processes through which a supervisor runs its agents."""

import abc
import contextlib
import os
import subprocess
from collections.abc import Callable, Mapping, Sequence

from psboot.base import codec
from psboot.lifecycle.scheduler import Notice
from psboot.protocol.messages import Instruction
from psboot.runs.record import KnownRun


def start_process(
    argv: Sequence[str],
    env: Mapping[str, str],
    before_exec: Callable[[], object] | None = None,
    pass_fds: Sequence[int] = (),
) -> "subprocess.Popen[bytes]":
    """Start srun or a local agent in its own session, so that only psboot gets a Ctrl-C."""
    return subprocess.Popen(
        argv,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        bufsize=0,
        env=env,
        start_new_session=True,
        pass_fds=pass_fds,
        preexec_fn=before_exec,  # noqa: PLW1509 - it takes no lock that a thread could hold
    )


class AgentProcesses(abc.ABC):
    """The agents' processes: one srun, or one local agent for each node.

    The stdin and stdout of the first process are connected to the coordinator.
    """

    def __init__(self, processes: Sequence["subprocess.Popen[bytes]"]) -> None:
        self.processes = processes
        # The supervisor fills these in as it learns them.
        self.job_id = self.step = ""

    def tell(self, instruction: Instruction) -> None:
        """Write an instruction to the coordinator's stdin, without blocking."""
        if stdin := self.processes[0].stdin:
            with contextlib.suppress(OSError):
                os.set_blocking(stdin.fileno(), False)
                stdin.write(codec.encode(instruction) + b"\n")

    def notice_of(self, line: str) -> Notice:
        """Return what a line means that is not an agent's own."""
        return Notice(problem=line)

    def belong_to(self, _run: KnownRun) -> None:  # noqa: B027 - only a job needs that
        """Take the run whose job is the only one that may be signalled."""

    def node_of(self, _process: int) -> str | None:
        """Return the node of the process with this index, or None if the process is srun."""
        return None

    @abc.abstractmethod
    def ask_to_leave(self) -> None:
        """Signal the agents to stop, without going through the coordinator."""

    @abc.abstractmethod
    def end(self) -> None:
        """Kill the agents."""

    def abandon(self) -> None:
        """Stop waiting for processes that `end` did not end."""
        for process in self.processes:
            process.kill()
