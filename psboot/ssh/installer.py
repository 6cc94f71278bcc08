"""The login node's side of `psboot install`: makes or updates FOLDER/.venv.

It runs from the wheel that the laptop has sent, with only the standard library.
"""

import contextlib
import glob
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn

from psboot.base.digests import LINK
from psboot.base.errors import Refused
from psboot.base.version import VERSION
from psboot.ssh import relay
from psboot.ssh.link import Channel, write_all
from psboot.ssh.messages import Code, Request
from psboot.ssh.transfer import path_below, receive_files

# In the environment, this file holds the digest of the dependencies that were installed.
INSTALLED = "psboot-dependencies"
_FULL_DISK = (b"No space left on device", b"Disk quota exceeded", b"Quota exceeded")


def main(wheel: str, version: str) -> NoReturn:
    sys.exit(relay.serve(version, lambda channel: _install(channel, wheel)))


def _install(channel: Channel, wheel: str) -> int:
    request, code = Request(*channel.receive()), Code(*channel.receive())
    (sources, pip_arguments, digest), folder = request.call, os.environ["PWD"]
    environment = _Environment(folder, os.path.realpath(os.path.dirname(wheel)))
    is_new = not os.path.lexists(environment.path)
    try:
        with contextlib.ExitStack() as on_failure:
            if is_new:
                on_failure.callback(shutil.rmtree, environment.path, ignore_errors=True)
            environment.receive_project(channel, {n: found[0] for n, found in code.files.items()})
            print(
                f"psboot: installing {' and '.join([*sources, 'psboot'])} in {environment.path}",
                flush=True,
            )
            environment.install(wheel, pip_arguments, has_lock="uv.lock" in sources)
            Path(environment.path, INSTALLED).write_text(digest, encoding="ascii")
            on_failure.pop_all()
    except (Refused, OSError) as error:
        fix = "" if isinstance(error, Refused) else ". Mend that on the cluster, and try again."
        print(f"psboot: {error}{fix}", file=sys.stderr)
        return 2
    print(f"psboot: {environment.path} is ready, with psboot {VERSION}")
    return 0


class _Environment:
    """FOLDER/.venv, which is built from a copy of the project in the folder `scratch`."""

    def __init__(self, folder: str, scratch: str) -> None:
        self.path = os.path.join(folder, ".venv")
        self._folder, self._scratch = folder, scratch
        self._project = os.path.join(scratch, "project", os.path.basename(folder))
        self._python = os.path.join(self.path, "bin", "python")
        self._uv = shutil.which("uv") or shutil.which(os.path.expanduser("~/.local/bin/uv"))

    def receive_project(self, channel: Channel, digests: Mapping[str, str]) -> None:
        os.makedirs(self._project)
        receive_files(channel, self._project, digests.items())
        for name, digest in digests.items():
            if digest.startswith(LINK):
                os.symlink(digest.removeprefix(LINK), path_below(self._project, name))

    def install(self, wheel: str, pip_arguments: list[str], *, has_lock: bool) -> None:
        self._make(has_lock=has_lock)
        pip = self._pip()
        try:
            if has_lock:
                # --inexact keeps what the user has installed by hand.
                sync = ("sync", "--frozen", "--inexact", "--no-install-package=psboot")
                self._run(self._uv or self._get_uv(pip), *sync)
                pip = self._pip()  # uv makes the environment anew if it wants another Python.
            # psboot comes first, so that a project that needs it does not ask an index for it.
            self._run(*pip, f"{wheel}[report]")
            if pip_arguments:
                self._run(*pip, *pip_arguments)
            self._run(*pip, "--quiet", "--force-reinstall", "--no-deps", wheel)
        finally:
            self._point_editables_at_folder()

    def _make(self, *, has_lock: bool) -> None:
        if os.path.isdir(self.path) and os.listdir(self.path):
            if not (os.path.exists(self._python) and os.path.exists(f"{self.path}/pyvenv.cfg")):
                raise Refused(f"{self.path} is no working virtualenv. Move it away, and try again.")
        elif has_lock and self._uv:
            self._run(self._uv, "venv", "--quiet", self.path)
        else:
            self._run(sys.executable, "-m", "venv", "--without-pip", self.path)

    def _pip(self) -> list[str]:
        """Return the command that installs. pip comes first, since a site may have configured it."""
        for module in ("pip", "ensurepip"):
            words = [
                self._python,
                "-I",
                "-m",
                module,
                "--version" if module == "pip" else "--default-pip",
            ]
            if subprocess.run(words, capture_output=True, check=False).returncode == 0:
                return [self._python, "-I", "-m", "pip", "install", "--disable-pip-version-check"]
        if self._uv:
            return [self._uv, "pip", "install", f"--python={self._python}"]
        if shutil.disk_usage(self.path).free < 32 * 1024**2:
            raise self._full_disk()
        raise Refused(
            f"{sys.executable} cannot put pip in a virtualenv. Name another Python with "
            "--ssh_python, or install uv on the cluster."
        )

    def _get_uv(self, pip: list[str]) -> str:
        self._run(*pip, "--quiet", f"--target={self._scratch}/uv", "uv")
        return f"{self._scratch}/uv/bin/uv"

    def _run(self, *words: str) -> None:
        """Run an installer, and show its output. Raises Refused."""
        env, end = {**os.environ, "UV_PROJECT_ENVIRONMENT": self.path}, b""
        pipe, merged = subprocess.PIPE, subprocess.STDOUT
        with subprocess.Popen(
            words, cwd=self._project, env=env, stdout=pipe, stderr=merged
        ) as process:
            for line in process.stdout or ():
                end = end[-4096:] + line
                if not line.startswith(b"Requirement already satisfied"):
                    write_all(2, line)
        if process.returncode and any(sign in end for sign in _FULL_DISK):
            raise self._full_disk()
        if process.returncode:
            raise Refused("the installation has failed, as shown above. Mend that, and try again.")

    def _full_disk(self) -> Refused:
        return Refused(
            f"the disk of {self._folder} or of {os.path.dirname(self._scratch)} is full. Free some "
            "space on the cluster, and type `psboot install` again."
        )

    def _point_editables_at_folder(self) -> None:
        """Make editable installs name FOLDER, from which a run's imports are led to its snapshot."""
        site = f"{glob.escape(self.path)}/lib/python*/site-packages"
        for path in map(Path, (*glob.glob(f"{site}/*.pth"), *glob.glob(f"{site}/*editable*.py"))):
            if self._project in (text := path.read_text(errors="surrogateescape")):
                lines = text.replace(self._project, self._folder).splitlines()
                # Python would drop a plain line that names a folder which only the laptop has.
                added = "import sys; sys.path.append({!r})"
                lines = [added.format(line) if line.startswith("/") else line for line in lines]
                path.write_text("\n".join([*lines, ""]), errors="surrogateescape")
