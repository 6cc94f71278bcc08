"""`--role worker`: the process in one slot of an Executor, which runs one call after another."""

import io
import os
import signal
import socket
import sys
from collections.abc import Callable
from typing import Any

from psboot.base import cuda_driver
from psboot.executor import callers_script, pickling
from psboot.executor.garbage import GarbageCollector
from psboot.protocol.socket_paths import CONTROL_SOCKET, short_path
from psboot.protocol.worker_frames import FUNCTION, HEADER, IMPORT_PATH, LEAVING


def work() -> None:
    name, _, pipe = os.environ.get("PSBOOT_NOTIFY", "").partition(":")
    if not pipe:
        sys.exit("psboot: --role worker is what an Executor starts inside a job. Leave --role out.")
    with socket.socket(socket.AF_UNIX) as agent, agent.makefile("rwb") as stream:
        with short_path(os.path.dirname(pipe), CONTROL_SOCKET) as path:
            agent.connect(path)
        # This is a ControlRequest. Importing that class would add a third to a worker's start.
        stream.write(b'{"purpose":"work","task":"%b"}\n' % name.encode())
        stream.flush()
        worker, pid = _Worker(f"{name.split()[0]} on {os.environ['PSBOOT_NODE']}"), os.getpid()
        while header := _await_header(stream):
            call, length = HEADER.unpack(header)
            if call < 0:
                worker.keep(call, stream.read(length))
                continue
            outcome = worker.run(stream.read(length))
            if os.getpid() != pid:  # The call has forked, and only the parent may answer.
                os._exit(0)
            is_broken = cuda_driver.is_broken()  # The call may have caught the error itself.
            if is_broken:
                stream.write(HEADER.pack(LEAVING, 0))
            stream.writelines([HEADER.pack(call, len(outcome)), outcome])
            stream.flush()
            if is_broken:
                sys.exit("psboot: a call has left CUDA unusable here, so a new worker takes over")
            del outcome
            worker.garbage.after_call()


def _await_header(stream: io.BufferedIOBase) -> bytes:
    """Wait for a frame. A stop meanwhile is a normal exit, so that files and trackers are closed."""
    during_calls = signal.signal(signal.SIGTERM, lambda _number, _frame: sys.exit(0))
    try:
        return stream.read(HEADER.size)
    finally:
        signal.signal(signal.SIGTERM, during_calls or signal.SIG_DFL)


class _Worker:
    def __init__(self, where: str) -> None:
        self._where = where
        self.garbage = GarbageCollector()
        self._work_dir = os.getcwd()
        # The function of the current `map`, which is unpickled by the first call that needs it.
        self._pickled_function = b""
        self._function: Callable[..., Any] | None = None
        self._function_names: dict[str, object] = {}
        self._main = vars(callers_script.replace_main())

    def keep(self, kind: int, data: bytes) -> None:
        if kind == IMPORT_PATH:
            path, script = pickling.load(data)
            sys.path[:] = dict.fromkeys([*path, *sys.path])
            callers_script.let_children_import(script)
        elif kind == FUNCTION:
            self.garbage.needs_full_collection = self._function is not None
            self._pickled_function, self._function, self._function_names = data, None, {}
            self.garbage.after_call()

    def run(self, data: bytes) -> bytes:
        """Run a pickled call, and return its pickled outcome."""
        self.garbage.before_call()
        names: dict[str, object] = {}
        try:
            os.chdir(self._work_dir)
            call, names = pickling.load_with_names(data)
            del data
            if len(call) == 1:  # A call of a `map` has only its arguments.
                if self._function is None:
                    loaded = pickling.load_with_names(self._pickled_function)
                    self._function, self._function_names = loaded
                call, names = (self._function, *call, {}), self._function_names | names
            self._main.update(names)
            function, arguments, keywords = call
            return pickling.dump_result(function(*arguments, **keywords))
        except BaseException as error:  # noqa: BLE001 - it goes to the call's future
            return pickling.dump_error(error, self._where)
        finally:
            for name in names:
                self._main.pop(name, None)
