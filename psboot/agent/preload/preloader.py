"""Starting the fork server of `--preload`, and asking it to fork tasks."""

import contextlib
import json
import signal
import socket
import threading
from collections.abc import Callable, Collection, Mapping, Sequence

from msgspec.structs import asdict

from psboot.agent.module_arguments import module_arguments
from psboot.agent.processes.children import Child, Children
from psboot.agent.processes.output import Output
from psboot.agent.processes.spawn import spawn
from psboot.base import procfs
from psboot.base.threads import first_of, in_background, in_thread
from psboot.plan.binding import Binding
from psboot.plan.python_command import PythonCommand, parse_python


class Preloader:
    """Manages the process that imports once and forks tasks. A problem here never fails a run.

    If the imports take longer than `seconds`, tasks start as new processes instead.
    """

    def __init__(self, children: Children, note: Callable[[str], object], seconds: float) -> None:
        self._children, self._note, self._seconds = children, note, seconds
        self._server: Child | None = None
        self._command: PythonCommand | None = None
        self._startup_variables: dict[str, str] = {}
        self._socket, self._server_end = socket.socketpair()
        self._replies = self._socket.makefile("rb")
        self._lock = threading.Lock()

    async def start(
        self, command: Sequence[str], modules: Sequence[str], env: Mapping[str, str], output: Output
    ) -> None:
        """Return when tasks can be forked, or when preloading has been given up."""
        try:
            await self._import(command, modules, env, output)
        except OSError as error:
            self._give_up(str(error))
        in_background(self._close_files_at_exit(output))

    async def _import(
        self, command: Sequence[str], modules: Sequence[str], env: Mapping[str, str], output: Output
    ) -> None:
        python = parse_python(command)
        if python is None or (python.kind == "script" and not python.target.endswith(".py")):
            raise OSError("the command is not `python FILE.py`, `python -m` or `python -c`")
        arguments = [*module_arguments("preload.forkserver"), python.kind, python.target, *modules]
        descriptors = {1: output.writer, 2: output.writer, 3: self._server_end.fileno()}
        with self._server_end:
            start = in_thread(spawn, [*python.interpreter, *arguments], env, descriptors)
            self._server = await self._children.adopt(start, is_helper=True)
        replying = in_thread(self._reply)
        if not await first_of(replying, timeout=self._seconds):
            replying.cancel()
            raise OSError(f"the imports had not ended after {self._seconds:g} s")
        reply = replying.result()
        if reply["problem"]:
            raise OSError(reply["problem"])
        if reply["guessed"]:
            self._note(f"--preload auto has imported {reply['guessed']}")
        self._command, self._startup_variables = python, _read_at_startup(env)

    def fork(
        self,
        argv: Sequence[str],
        env: Mapping[str, str],
        out: int,
        binding: Binding,
        shield: Collection[int],
    ) -> int | None:
        """Return the pid of a forked task, or None if it must start as a new process. Blocks."""
        python = parse_python(argv)
        if not (python and self._command and python.interpreter == self._command.interpreter):
            return None
        if _read_at_startup(env) != self._startup_variables:
            return None
        request = {
            **asdict(python),
            **asdict(binding),
            "env": env,
            "argv": argv,
            "shield": list(shield),
        }
        with self._lock:
            try:
                socket.send_fds(self._socket, [b"\n"], [out])
                self._socket.sendall(json.dumps(request).encode() + b"\n")
                return int(self._reply()["pid"])
            except OSError as error:
                self._give_up(str(error))
                return None

    def close(self) -> None:
        """End the preloading process. The tasks that it has forked go on."""
        self._command, self._note = None, lambda _: None
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        if self._server:
            procfs.send(self._server.id, signal.SIGKILL)

    async def _close_files_at_exit(self, output: Output) -> None:
        def close_sockets() -> None:
            with self._lock:
                for file in (self._replies, self._socket, self._server_end):
                    file.close()

        if self._server:
            await self._server.exit_code
        await output.close()
        await in_thread(close_sockets)

    def _reply(self) -> dict[str, str]:
        line = self._replies.readline()
        if not line:
            raise OSError("the preloading process ended; see the node's log")
        return dict(json.loads(line))

    def _give_up(self, why: str) -> None:
        self._note(f"--preload is off, and tasks start the plain way: {why}")
        self.close()


def _read_at_startup(env: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that Python and the C library read only when a process starts."""
    prefixes = ("PYTHON", "LD_", "MALLOC_", "LC_")
    return {name: value for name, value in env.items() if name.startswith(prefixes)}
