"""Submits a run, and starts a separate process to supervise it if it is attached.

That process owns the signal handlers and the child processes, so the calling program needs neither.
It stops the run gracefully when the caller exits.
"""

import contextlib
import subprocess
import threading
from collections.abc import Callable
from typing import BinaryIO

from psboot.base import codec
from psboot.launcher.submitting.admission import watch_background_supervisor
from psboot.launcher.submitting.prepare import PreparedRun
from psboot.launcher.submitting.submit import submit
from psboot.protocol.events import Process
from psboot.protocol.supervisor_input import SupervisorInput
from psboot.spec.paths import RunPaths


def submit_in_background(
    prepared: PreparedRun, say: Callable[[str], object], *, shows_run: bool = False
) -> "subprocess.Popen[bytes] | None":
    """Submit a run, and return its supervisor process, or None for a detached run.

    The supervisor prints to the launcher log or, with `shows_run`, to the caller's streams.
    """
    supervisor: subprocess.Popen[bytes] | None = None

    def start_launcher(lock: BinaryIO) -> Process:
        nonlocal supervisor
        if prepared.settings.detach:
            return Process.current()
        path = RunPaths(prepared.settings.run_dir).launcher_log
        with contextlib.nullcontext() if shows_run else open(path, "ab") as log:
            supervisor = subprocess.Popen(
                prepared.settings.role_command("supervisor"),
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=prepared.env,
                pass_fds=[lock.fileno()],
                start_new_session=True,
            )
        return Process.of(supervisor.pid)

    try:
        with submit(prepared, say, start_launcher).lock as lock:
            if supervisor and supervisor.stdin:
                given = SupervisorInput(Process.current(), prepared.request.argv, lock.fileno())
                supervisor.stdin.write(codec.encode(given))
    finally:
        if supervisor and supervisor.stdin:
            with contextlib.suppress(BrokenPipeError):
                supervisor.stdin.close()
            threading.Thread(target=supervisor.wait, daemon=True).start()
    if supervisor and prepared.target.may_shrink:
        watch_background_supervisor(prepared.settings)
    return supervisor
