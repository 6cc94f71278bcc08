"""`--role ssh`: does a laptop's command or call on the login node, as if it were typed there."""

import contextlib
import functools
import logging
import os
import shutil
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import msgspec

from psboot.base import laptop
from psboot.base.errors import Refused, Unreachable
from psboot.base.linked_paths import enter, nearest_existing
from psboot.cli.main import exit_status_of, run
from psboot.ssh import relay
from psboot.ssh.link import Channel
from psboot.ssh.messages import Request

if TYPE_CHECKING:
    from psboot.runs.record import RunRecord

# These must not stop halfway, and nor must a request that brings code.
_FINISHING = ("cancel", "rm")


def serve_laptop(version: str) -> int:
    """Do the request of a laptop that has this version of psboot, and return the exit status."""
    return relay.serve(version, _serve)


def _serve(channel: Channel) -> int:
    os.environ[laptop.ON_CLUSTER_VARIABLE] = "1"
    _activate_environment()
    with contextlib.closing(_Service(channel)) as service:
        return (
            service.answer_call() if service.request.call else exit_status_of(service.run_command)
        )


def _activate_environment() -> None:
    """Make `python` mean this Python, as it does for someone who works on the login node."""
    programs = os.path.dirname(sys.executable)
    if os.path.dirname(shutil.which("python3") or "") != programs:
        os.environ["PATH"] = f"{programs}:{os.environ.get('PATH', os.defpath)}"
    if sys.prefix != sys.base_prefix:
        os.environ["VIRTUAL_ENV"] = sys.prefix


class _Service:
    """One request of a laptop's."""

    def __init__(self, channel: Channel) -> None:
        self.request = request = Request(*channel.receive())
        self._channel, self._mirror = channel, contextlib.ExitStack()
        self._laptop = laptop.served = laptop.Laptop(
            request.host,
            os.environ["PWD"],
            request.default_flags,
            request.flag_files,
            request.typed_flags,
            self._send_files,
            self._confirm,
        )

    def run_command(self) -> int:
        if not (earlier := self._prepare(functools.partial(print, "psboot:", file=sys.stderr))):
            return run(self.request.arguments)
        from psboot.cli.launch import show_detached
        from psboot.launcher.supervising.streams import Signals

        job = earlier.view.job.job_id if earlier.view.job else ""
        return show_detached(earlier.settings, job, Signals())

    def answer_call(self) -> int:
        from psboot.launcher import api_calls

        log, (name, *arguments) = logging.getLogger("psboot"), self.request.call
        log.setLevel(logging.INFO)
        log.addHandler(_LogSender(self._channel))
        try:
            earlier = self._prepare(functools.partial(log.warning, "%s"))
            value = earlier.folder.path if earlier else getattr(api_calls, name)(*arguments)
        except (Refused, Unreachable, OSError) as error:
            self._channel.send(["answer", type(error).__name__, str(error)])
            return 1 if isinstance(error, Unreachable) else 2
        self._channel.send(["answer", "", msgspec.to_builtins(value)])
        return 0

    def close(self) -> None:
        self._mirror.close()

    def _prepare(self, say: Callable[[str], object]) -> "RunRecord | None":
        """Take the code, and change to the working folder. Returns a run that is a repeat's own."""
        request, earlier = self.request, None
        enter(nearest_existing(os.path.normpath(f"{self._laptop.folder}/{request.work_name}")))
        if request.has_code:
            from psboot.ssh.laptop_code import LaptopCode

            code = LaptopCode(self._channel, request, self._laptop)
            earlier = code.earlier_submission()
            self._mirror.enter_context(code.laid_out())
            for note in code.notes:
                say(note)
        if request.has_code or (request.call or [*request.arguments, ""])[0] in _FINISHING:
            relay.finish_without_laptop()
        if earlier:
            self._confirm(earlier.folder.name)
        return earlier

    def _confirm(self, run_name: str) -> None:
        self._mirror.close()
        with contextlib.suppress(EOFError):
            self._channel.send(["submitted", run_name])
        relay.leave_with_laptop()

    def _send_files(self, run_name: str, paths: Mapping[str, str]) -> None:
        from psboot.ssh.downloads import send_run

        send_run(self._channel, run_name, paths)


class _LogSender(logging.Handler):
    """Passes psboot's notes to the laptop's logger."""

    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self._channel = channel

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(EOFError):
            self._channel.send(["log", record.levelno, record.getMessage()])
