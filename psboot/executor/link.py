"""The caller's connection to the coordinator, through a step of the job as for `psboot exec`.

A login node may not reach the nodes' ports, but it can always start a step, and only as the owner.
"""

import contextlib
import logging
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator

from psboot.backends.backend import ExecOptions
from psboot.base import codec
from psboot.base.errors import Refused, Unreachable
from psboot.launcher.control import node_commands
from psboot.launcher.control.tracking import TrackedRun
from psboot.protocol import calls
from psboot.protocol.control_requests import ControlRequest
from psboot.runs.progress import phase
from psboot.runs.tail import last_lines

_MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 0.01, 0.5
_RETRY_SECONDS = _EXIT_SECONDS = 2
_log = logging.getLogger("psboot")


class Link:
    """Carries messages in both directions. One thread may send while another receives."""

    def __init__(self, run: TrackedRun) -> None:
        """Connect to a run whose nodes have joined. Raises Refused, Unreachable or OSError."""
        first_node = node_commands.live_launch(run).event.nodes[:1]
        request, options = ControlRequest("calls"), ExecOptions(has_input=True)
        (argv,) = node_commands.commands(run, first_node, request, options)
        # A pipe would need a thread, and Python 3.12 starts none once the program is exiting.
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 - `close` closes it
        self._process = subprocess.Popen(
            argv,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            env=node_commands.environment(run),
            start_new_session=True,  # Ctrl-C is for the calling program to interpret.
        )

    @property
    def errors(self) -> str:
        """The last messages of srun, or of the process on the node."""
        return " ".join(" ".join(last_lines(f"/proc/self/fd/{self._errors.fileno()}", 5)).split())

    def send(self, message: calls.FromCaller) -> None:
        """Send a message. If the link is broken, `receive` shows that."""
        with contextlib.suppress(OSError, ValueError):
            if stream := self._process.stdin:
                stream.write(calls.line(message))
                stream.flush()

    def receive(self) -> Iterator[calls.ToCaller]:
        """Yield messages until the link ends. Raises ValueError for a damaged one."""
        with self._process.stdout or contextlib.nullcontext(()) as lines:
            for line in lines:
                # A site's task prolog may print too, and the last line may be cut off.
                if (start := line.find(b'{"type":')) >= 0 and line.endswith(b"\n"):
                    yield codec.decode(line[start:], calls.ToCaller)

    def close(self) -> None:
        """End the link of a run that has ended. srun would wait for ever on a lost node."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)
        self._process.kill()
        self._process.wait()
        self._errors.close()
        with contextlib.suppress(OSError):
            if self._process.stdin:
                self._process.stdin.close()


def connect(run: TrackedRun, given_up: threading.Event) -> Link | None:
    """Wait for the run to get its nodes, and connect. Returns None if it ends or is given up."""
    began, view, shown = time.monotonic(), run.view, ""
    while view.live and not view.interrupted:
        pause = min(max((time.monotonic() - began) / 200, _MIN_POLL_SECONDS), _MAX_POLL_SECONDS)
        if view.state == "running" and view.launch and not view.launch.outcome:
            try:
                return Link(run)
            except (Refused, Unreachable):  # Slurm is away, or has suspended the job.
                pause = _RETRY_SECONDS
        elif view.job and view.job.reason != shown:
            shown = view.job.reason
            _log.info("%s", phase(run.settings, view))
        if given_up.wait(pause):
            break
        run.refresh()
    return None
