"""Checks the trainer's absl flags in a subprocess, so that the caller's FLAGS stay unchanged."""

import contextlib
import os
import subprocess
import sys

from msgspec import Struct

from psboot.base import codec
from psboot.base.errors import Refused
from psboot.spec.trainer_flags import TrainerFlag, Usage


class _Modules(Struct):
    names: tuple[str, ...]
    folders: tuple[str, ...]


class _Answer(Struct):
    refusal: str = ""
    flags: dict[str, TrainerFlag] = {}


class SubprocessFlags:
    """A client of `python -m psboot --role flags`, which is killed when `stack` closes."""

    def __init__(
        self, stack: contextlib.ExitStack, modules: tuple[str, ...], folders: tuple[str, ...]
    ) -> None:
        argv = [sys.executable, "-m", "psboot", "--role", "flags", "--serve"]
        process = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._process = stack.enter_context(process)
        stack.callback(process.kill)
        self.by_name = self._ask(_Modules(modules, folders)).flags

    def check(self, usage: Usage) -> None:
        self._ask(usage)

    def _ask(self, question: _Modules | Usage) -> _Answer:
        line = b""
        if (requests := self._process.stdin) and (replies := self._process.stdout):
            requests.write(codec.encode(question) + b"\n")
            requests.flush()
            line = replies.readline()
        if not line:
            raise Refused("--flag_modules: the process that imported them ended; see its output.")
        answer: _Answer = codec.decode(line, _Answer)
        if answer.refusal:
            raise Refused(answer.refusal)
        return answer


def serve() -> None:
    """Answer a `SubprocessFlags`: first with the flags, and then with the result of each check."""
    from psboot.trainer_flags.in_process import AbslFlags

    with open(os.dup(1), "wb", buffering=0) as replies:
        os.dup2(2, 1)  # The modules may print.
        try:
            modules = codec.decode(sys.stdin.readline(), _Modules)
            trainer_flags = AbslFlags(modules.names, modules.folders)
            replies.write(codec.encode(_Answer(flags=trainer_flags.by_name)) + b"\n")
            for line in sys.stdin:
                trainer_flags.check(codec.decode(line, Usage))
                replies.write(codec.encode(_Answer()) + b"\n")
        except Refused as refusal:
            replies.write(codec.encode(_Answer(str(refusal))) + b"\n")
