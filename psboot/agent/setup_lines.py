"""`--setup`: lines of bash that make the tasks' environment."""

import contextlib
import os
import resource
import socket
from collections.abc import Callable, Mapping, Sequence

from psboot.agent.processes.children import Children
from psboot.agent.processes.output import Output
from psboot.agent.processes.spawn import spawn
from psboot.base import procfs
from psboot.base.signals import USER_SIGNALS
from psboot.base.text import exit_words
from psboot.base.threads import first_of, in_thread
from psboot.protocol.messages import NodeFailed

# The script writes a dot for each line that it begins, and then its folder and its variables. It
# stays until the agent ends, and so do the processes that the lines have left running.
_SCRIPT = r"""
psboot_lines=("$@"); set --
# These two are functions of an interactive shell, which a job does not always inherit.
type module &>/dev/null || module() {
  unset -f module
  for psboot_file in /etc/profile.d/*{lmod,modules}*.sh; do [[ -r $psboot_file ]] && . "$psboot_file"; done
  module "$@"
}
[[ $(type -t conda) == function ]] || conda() {
  unset -f conda
  eval "$(command "${CONDA_EXE:-conda}" shell.bash hook)" && conda "$@"
}
for psboot_line in "${psboot_lines[@]}"; do
  printf . >&119
  eval "$psboot_line" 119>&-
  psboot_status=$?
  ((psboot_status == 0)) || exit "$psboot_status"
done
{ printf '\0%s\0' "$PWD"; /usr/bin/env -0; printf '\0'; } >&119
read -r -u 119
"""
_DESCRIPTOR = 119
_SHELL_VARIABLES = ("_", "SHLVL", "OLDPWD", procfs.MARKER)


class SetupError(Exception):
    """A `--setup` line has failed."""

    def __init__(self, failed: NodeFailed) -> None:
        super().__init__(failed.reason)
        self.failed = failed


class Setup:
    """Runs the lines on this node. Their output goes to `log`, which messages call `shown`."""

    def __init__(self, lines: Sequence[str], children: Children, log: str, shown: str) -> None:
        self._lines, self._children, self._log, self._shown = lines, children, log, shown
        self._socket, self._shell_end = socket.socketpair()
        self._received = b""

    async def run(
        self, environ: Mapping[str, str], seconds: float, note: Callable[[str], object]
    ) -> tuple[str, dict[str, str]]:
        """Return the folder and the environment that the lines leave. Raises SetupError."""
        output = Output(self._log, "\n--- psboot: --setup ---\n", note)
        descriptors = {1: output.writer, 2: output.writer, _DESCRIPTOR: self._shell_end.fileno()}
        argv = ["bash", "-c", _SCRIPT, "setup", *self._lines]
        with self._shell_end:
            start = in_thread(spawn, argv, environ, descriptors, None, USER_SIGNALS)
            shell = await self._children.adopt(start, is_helper=True)
        reading = in_thread(self._read)
        is_in_time = await first_of(reading, shell.exit_code, timeout=seconds)
        if self._received.endswith(b"\0\0"):
            _take_over_limits(shell.id.pid)
            self._children.keep_descendants()
            self._children.lasting_markers.add(environ[procfs.MARKER])
            folder, *entries = map(os.fsdecode, self._received[:-2].split(b"\0")[1:])
            pairs = (entry.partition("=") for entry in entries)
            return folder, {name: value for name, _, value in pairs if name not in _SHELL_VARIABLES}
        what = f"did not end within {seconds:g} s (see --ready_timeout)"
        for end in (reading, shell.exit_code) if is_in_time else ():
            await first_of(end, timeout=0.5)
        if shell.exit_code.done():
            code = shell.exit_code.result()
            what = exit_words(code) if code else "ended the shell; leave `exit` and `exec` out"
        await output.close()
        line = self._lines[max(0, self._received.partition(b"\0")[0].count(b".") - 1)]
        raise SetupError(NodeFailed(f"--setup {line!r} {what}", output.last_lines(), self._shown))

    def _read(self) -> None:
        while not self._received.endswith(b"\0\0") and (more := self._socket.recv(65536)):
            self._received += more


def _take_over_limits(shell: int) -> None:
    """Copy the shell's umask and limits for tasks to inherit, except those that could kill us."""
    with contextlib.suppress(OSError, ValueError):
        if (umask := procfs.field(shell, "status", "Umask")) != "0":  # "0" is a missing field.
            os.umask(int(umask, 8))
        for limit in (
            resource.RLIMIT_MEMLOCK,
            resource.RLIMIT_STACK,
            resource.RLIMIT_CORE,
            resource.RLIMIT_NOFILE,
        ):
            resource.setrlimit(limit, resource.prlimit(shell, limit))
