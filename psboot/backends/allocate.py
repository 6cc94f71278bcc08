"""`--role allocate`: gets a job with salloc, then execs an srun that is fitted to the job's nodes.

To the launcher this looks like one srun, which waits in the queue and then runs. salloc remains a
child of that srun, and releases the job when srun ends.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import NoReturn

from psboot.backends.exit_signal import ExitSignal
from psboot.base import codec
from psboot.slurm.environment import client_environment
from psboot.slurm.job_request import JobRequest
from psboot.slurm.jobs import Job
from psboot.slurm.step import StepSpec, fit_to_own_job
from psboot.slurm.user_options import value_of

# salloc runs this command. It prints the job's environment, and then keeps the job alive until we
# close its stdin.
_HOLD_JOB_COMMAND = ("/bin/sh", "-c", "trap '' TERM USR1 USR2; env -0; printf '\\0'; exec cat")


def allocate_and_run(spec: str, words: Sequence[str]) -> NoReturn:
    """Get the job and exec srun in it. `words` are salloc's command, `--`, and srun's command."""
    salloc, srun = words[: words.index("--")], words[words.index("--") + 1 :]
    hang_up = ExitSignal(signal.SIGHUP)
    salloc_process = subprocess.Popen(
        [*salloc, *_HOLD_JOB_COMMAND],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        bufsize=0,
        pass_fds=[hang_up.reader.fileno()],
        preexec_fn=hang_up.arm,  # noqa: PLW1509 - there is no other thread
    )
    output = b""
    while (
        salloc_process.stdout
        and not output.endswith(b"\0\0")
        and (chunk := salloc_process.stdout.read(65536))
    ):
        output += chunk
    if not output.endswith(b"\0\0") or not salloc_process.stdin:
        sys.exit(salloc_process.wait() or 1)
    # A site's wrapper may have printed lines before the first variable.
    entries = (os.fsdecode(entry).partition("=") for entry in output[:-2].split(b"\0"))
    environ = {name.rpartition("\n")[2]: value for name, _, value in entries}
    job = Job(environ["SLURM_JOB_ID"], value_of(salloc, "--clusters", "--cluster", "-M") or "")
    step, variables = fit_to_own_job(
        codec.decode(spec, StepSpec), JobRequest.parse(srun), job, environ
    )
    for pipe in filter(None, (salloc_process.stdin, salloc_process.stdout, hang_up.writer)):
        os.set_inheritable(pipe.fileno(), True)  # noqa: FBT003
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execvpe(step.command, step.words(), client_environment(environ, new_job=False) | variables)  # noqa: S606
