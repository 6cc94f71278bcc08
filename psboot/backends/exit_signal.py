"""Has the kernel signal a child when this process ends, even if this process is killed."""

import fcntl
import os


class ExitSignal:
    """A pipe whose closing sends a child one signal. Keep it for as long as the child runs.

    Start the child with `reader` in `pass_fds`, and with `arm` as its `preexec_fn`.
    PR_SET_PDEATHSIG would not do, since it can send its signal once for each of our threads.
    """

    def __init__(self, number: int) -> None:
        self._number = number
        reader, writer = os.pipe()
        self.reader, self.writer = os.fdopen(reader, "rb", 0), os.fdopen(writer, "wb", 0)

    def arm(self) -> None:
        """Ask for the signal. This runs in the child, before its exec."""
        fcntl.fcntl(self.reader, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(self.reader, fcntl.F_SETSIG, self._number)
        fcntl.fcntl(self.reader, fcntl.F_SETFL, os.O_ASYNC)
