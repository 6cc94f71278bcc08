"""The processes through which the agents run: one srun, or one per node on this machine."""

import contextlib
import ctypes
import os
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence

from psboot.agent.identity import LOCAL_RANK_VARIABLE
from psboot.base import codec
from psboot.base.signals import CANCEL_SIGNAL
from psboot.protocol.messages import Instruction
from psboot.slurm.commands import SlurmError
from psboot.slurm.jobs import Job
from psboot.spec.settings import Settings

_PR_SET_PDEATHSIG = 1


def start_process(
    argv: Sequence[str], env: Mapping[str, str], folder: str | None = None
) -> "subprocess.Popen[bytes]":
    """Start srun or a local agent, out of the terminal's reach: Ctrl-C is ours to interpret."""
    before_exec: Callable[[], object] | None = None
    if argv[0] == "srun":
        # If we are killed, ALRM makes a waiting srun leave the queue. A running one ignores it, and
        # the coordinator, whose stdin has closed, stops the run in good order. INT would not do:
        # the signal can come once for each of our threads, and a second INT kills the tasks.
        prctl = ctypes.CDLL(None).prctl
        before_exec = lambda: prctl(_PR_SET_PDEATHSIG, int(signal.SIGALRM))  # noqa: E731
    return subprocess.Popen(
        argv,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        bufsize=0,
        cwd=folder,
        env=env,
        start_new_session=True,
        preexec_fn=before_exec,  # noqa: PLW1509 - it takes no lock that a thread could hold
    )


class Agents:
    """`argv` is srun's command line, or under the local backend an agent's."""

    def __init__(self, settings: Settings, argv: Sequence[str], env: Mapping[str, str]) -> None:
        self.is_local = settings.backend == "local"
        self.job: Job | None = None
        self.step = ""
        self._owns_job = not settings.in_allocation and not settings.detach
        count = settings.num_nodes
        ranks = [{LOCAL_RANK_VARIABLE: f"{rank}/{count}"} for rank in range(count)]
        self.processes = [
            start_process(argv, {**env, **rank}) for rank in (ranks if self.is_local else [{}])
        ]

    def tell(self, instruction: Instruction) -> None:
        """Instruct the coordinator, whose stdin this is."""
        if stdin := self.processes[0].stdin:
            with contextlib.suppress(OSError):
                os.set_blocking(stdin.fileno(), False)
                stdin.write(codec.encode(instruction) + b"\n")

    def ask_to_leave(self) -> None:
        """Reach the agents without the coordinator."""
        if self.is_local:
            self.send_signal(CANCEL_SIGNAL)
        elif self.job and self.step:
            # scancel would wait long for a node that is cut off, having reached the others.
            with contextlib.suppress(SlurmError):
                self.job.signal(str(int(CANCEL_SIGNAL)), self.step, timeout=2)

    def end(self) -> None:
        """Kill the agents. On TERM, srun has Slurm do so."""
        self.send_signal(signal.SIGKILL if self.is_local else signal.SIGTERM)

    def abandon(self) -> None:
        """Stop waiting for srun, which would wait for ever on a node that is cut off."""
        self.send_signal(signal.SIGKILL)
        if self.job and (self._owns_job or self.step):
            with contextlib.suppress(SlurmError):
                self.job.cancel("" if self._owns_job else self.step)

    def send_signal(self, number: int) -> None:
        for process in self.processes:
            process.send_signal(number)
