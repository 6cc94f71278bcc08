"""The login node's side of a request that brings code: a submission, or a restart."""

import contextlib
import errno
import os
import shlex
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from psboot.base.errors import Refused
from psboot.base.laptop import Laptop
from psboot.base.linked_paths import enter, nearest_existing
from psboot.runs.folder import RunFolder, runs_in, time_of_submission
from psboot.runs.record import RunRecord
from psboot.spec.flag_files import last_value, split_command, with_defaults
from psboot.spec.options import options_of
from psboot.spec.run_options import Options
from psboot.ssh import mirror
from psboot.ssh.installer import INSTALLED
from psboot.ssh.link import Channel
from psboot.ssh.messages import Code, Request


class LaptopCode:
    """The project that the laptop describes on the channel. Raises Refused."""

    def __init__(self, channel: Channel, request: Request, laptop: Laptop) -> None:
        self._channel, self._laptop, self._code = channel, laptop, Code(*channel.receive())
        self._work_name = request.work_name
        self._work_dir = os.path.normpath(os.path.join(laptop.folder, request.work_name))
        flags, command = split_command(request.arguments)
        words = with_defaults(flags)
        self._words = [*(word.text for word in words), *command]
        usual = options_of(Options)["base_folder"].default
        self._base_folders = [
            os.path.normpath(os.path.join(self._work_dir, os.path.expanduser(folder)))
            for folder in dict.fromkeys((last_value(words, "base_folder", usual), usual))
        ]
        self._runs: list[RunFolder] = []
        for folder in self._base_folders:
            with contextlib.suppress(Refused):  # The command itself says what is wrong with it.
                self._runs += runs_in(folder)
        self._runs.sort(key=time_of_submission, reverse=True)
        self.notes = list(self._stale_environment())
        laptop.token, laptop.code_version = self._code.token, self._code.version

    def earlier_submission(self) -> RunRecord | None:
        """Return the run that this same request has submitted, if its answer was lost."""
        for folder in self._runs if self._code.is_repeat else ():
            with contextlib.suppress(Refused):
                run = RunRecord(folder)
                if (
                    run.settings.laptop_token == self._code.token
                    and run.read()
                    and (run.view.job or run.view.live)
                ):
                    self.notes.append(
                        f"this command has submitted {folder.name} already, with the code as it "
                        "was then, so nothing new is submitted"
                    )
                    return run
        return None

    @contextlib.contextmanager
    def laid_out(self) -> Iterator[None]:
        """Receive the files, and work among them until the context ends."""
        laptop, in_runs = self._laptop, tuple(f"{folder}/" for folder in self._base_folders)
        files = self._code.files
        digests = {
            n: files[n][0]
            for n in files
            if not f"{laptop.folder}/{n}".startswith(in_runs) or laptop.folder in self._base_folders
        }
        with contextlib.ExitStack() as stack:
            with _explaining_full_disk():
                place = os.path.realpath(
                    stack.enter_context(tempfile.TemporaryDirectory(prefix="psboot-"))
                )
                names = mirror.fill(
                    self._channel, place + laptop.folder, laptop.folder, digests, self._runs
                )
                mirror.link_the_rest(place, laptop.folder, self._work_name, names, self._words)
            laptop.mirror, laptop.is_tracked = place, {name: files[name][1] for name in names}
            # An editable install names FOLDER, and the checks must find the laptop's modules.
            sys.path[:] = [
                place + entry if _is_copied(entry, laptop) else entry for entry in sys.path
            ]
            enter(self._work_dir)
            try:
                yield
            finally:
                laptop.mirror = ""
                enter(nearest_existing(self._work_dir))

    def _stale_environment(self) -> Iterator[str]:
        with contextlib.suppress(OSError):
            if self._code.dependencies != Path(sys.prefix, INSTALLED).read_text(encoding="ascii"):
                install = shlex.join(["psboot", "install", *self._laptop.typed_flags])
                yield f"the project's dependencies have changed since they were installed. Type `{install}`"


def _is_copied(folder: str, laptop: Laptop) -> bool:
    is_in_project = f"{folder}/".startswith(f"{laptop.folder}/")
    return (
        is_in_project
        and os.path.realpath(laptop.mirror + folder) == laptop.mirror + folder
        and os.path.isdir(laptop.mirror + folder)
    )


@contextlib.contextmanager
def _explaining_full_disk() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise Refused(
            f"the disk of {tempfile.gettempdir()} on the login node is full, so it cannot take the "
            "code. Free some space, or set TMPDIR in your profile there."
        ) from None
