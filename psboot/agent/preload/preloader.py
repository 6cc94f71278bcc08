"""Starting one fork server, and asking it to fork tasks."""

import contextlib
import json
import os
import signal
import socket
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from msgspec.structs import asdict

from psboot.agent.module_arguments import module_arguments
from psboot.agent.preload.server_plan import IMPORTS_BEGIN, ServerPlan
from psboot.agent.preload.wrappers import Activation, activate
from psboot.agent.processes.children import Child, Children
from psboot.agent.processes.output import Output
from psboot.agent.processes.spawn import spawn
from psboot.base import procfs
from psboot.base.threads import first_of, in_background, in_thread
from psboot.base.waiting import wait_until
from psboot.plan.binding import Binding
from psboot.plan.python_command import PythonCommand, parse_wrapped_python

# Python and the C library read these variables only when a process starts.
READ_AT_START = ("PYTHON", "LD_", "MALLOC_", "GLIBC_", "LC_", "LANG", "TZ")
PRELOAD_IS_OFF = "--preload is off, and tasks start the plain way"
_MAX_OUTPUT_BYTES = 1024 * 1024


class Preloader:
    """Manages a process that imports once and forks tasks. A problem here never fails a run."""

    def __init__(
        self,
        children: Children,
        python: PythonCommand,
        plan: ServerPlan,
        output: Output,
        note: Callable[[str], object],
    ) -> None:
        # A file that the server has read has changed, so it has ended.
        self.is_stale = False
        self._server: Child | None = None
        self._children, self._python, self._plan = children, python, plan
        self._output, self._note = output, note
        self._is_ready = False
        self._activation = Activation("", {})
        self._env: Mapping[str, str] = {}
        # Known once the imports have ended: what `auto` chose, and what that read and printed.
        self._guessed: list[str] = []
        self._reads: set[str] = set()
        self._printed = bytearray()
        self._socket, self._server_end = socket.socketpair()
        self._replies = self._socket.makefile("rb")
        self._lock = threading.Lock()

    async def start(
        self, env: Mapping[str, str], cpus: tuple[int, ...], scratch: str, seconds: float
    ) -> None:
        """Return when tasks can be forked, or when preloading has been given up."""
        importing = in_background(self._import(env, cpus, scratch))
        if not await first_of(importing, timeout=seconds):
            importing.cancel()
            self.give_up(f"the imports had not ended after {seconds:g} s")
        in_background(self._close_files_at_exit())

    async def _import(self, env: Mapping[str, str], cpus: tuple[int, ...], scratch: str) -> None:
        output, (program, *options) = self._output, self._python.interpreter
        try:
            if wrapper := self._python.wrapper:
                path = os.path.join(scratch, f"python-{os.urandom(4).hex()}.json")
                command = [*wrapper, program]
                self._activation = await activate(self._children, command, env, output.writer, path)
            self._env = self._activation.applied_to(env) or env
            output.listeners.append(self._keep_output)
            argv = [self._activation.python or program, *options]
            argv += [*module_arguments("preload.forkserver"), json.dumps(self._plan)]
            descriptors = {1: output.writer, 2: output.writer, 3: self._server_end.fileno()}
            with self._server_end:
                start = in_thread(spawn, argv, self._env, descriptors, Binding(0, cpus))
                self._server = await self._children.adopt(start, is_helper=True)
            reply = await in_thread(self._reply_after_imports)
        except OSError as error:
            self.give_up(str(error))
            return
        self._guessed, self._reads, self._is_ready = reply["guessed"], set(reply["reads"]), True
        if self._guessed:
            libraries = dict.fromkeys(name.partition(".")[0] for name in self._guessed)
            self._note(f"--preload auto has imported {', '.join(libraries)}")

    def fork(
        self,
        argv: Sequence[str],
        env: Mapping[str, str],
        out: int,
        binding: Binding,
        shield: Collection[int],
    ) -> int | None:
        """Return the pid of a forked task, or None if it must start as a new process. Blocks."""
        python, own_env = parse_wrapped_python(argv), self._activation.applied_to(env)
        if not (python and own_env and self._can_serve(python, own_env)):
            return None
        target = [python.target] if python.kind == "script" else [python.kind, python.target]
        program, *options = python.interpreter
        request = {
            **asdict(python),
            "cpus": binding.cpus or sorted(os.sched_getaffinity(os.getpid())),
            "memory_node": binding.memory_node,
            "env": own_env,
            "argv": [self._activation.python or program, *options, *target, *python.arguments],
            "shield": list(shield),
            "printed": os.fsdecode(bytes(self._printed)),
        }
        with self._lock:
            try:
                if self._is_ready:
                    socket.send_fds(self._socket, [b"\n"], [out])
                    self._socket.sendall(json.dumps(request).encode() + b"\n")
                    reply = self._reply()
                    self.is_stale = "is_stale" in reply
                    self._is_ready &= not self.is_stale
                    return reply.get("pid")
            except OSError as error:
                self.give_up(str(error))
        return None

    def give_up(self, why: str) -> None:
        self._note(f"{PRELOAD_IS_OFF}: {why}")
        self.close()

    def close(self) -> None:
        """End the preloading process. The tasks that it has forked go on."""
        self._is_ready, self._note = False, lambda _: None
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)  # A task that is being forked can still answer.
        if self._server:
            procfs.send(self._server.id, signal.SIGKILL)

    def _can_serve(self, python: PythonCommand, env: Mapping[str, str]) -> bool:
        own = self._python
        if (python.wrapper, python.interpreter) != (own.wrapper, own.interpreter):
            return False
        if self._guessed and (python.kind, python.target) != (own.kind, own.target):
            return False
        differing = {name for name in {*env, *self._env} if env.get(name) != self._env.get(name)}
        return not any(name in self._reads or name.startswith(READ_AT_START) for name in differing)

    def _keep_output(self, chunk: bytes) -> None:
        if not self._is_ready and len(self._printed) < _MAX_OUTPUT_BYTES:
            self._printed += chunk

    def _reply_after_imports(self) -> dict[str, Any]:
        reply = self._reply()
        wait_until(self._output.is_drained, 1, every=0.001)
        self._printed = self._printed.rpartition(IMPORTS_BEGIN.encode())[2].partition(b"\n")[2]
        return reply

    async def _close_files_at_exit(self) -> None:
        def close_sockets() -> None:
            with self._lock:
                for file in (self._server_end, self._replies, self._socket):
                    file.close()

        if self._server:
            await self._server.exit_code
        await self._output.close()
        await in_thread(close_sockets)

    def _reply(self) -> dict[str, Any]:
        line = self._replies.readline()
        if not line:
            raise OSError("the preloading process ended; see the node's log")
        if "problem" in (reply := dict(json.loads(line))):
            raise OSError(reply["problem"])
        return reply
