"""Reads and writes the settings and the key in a run folder, and finds runs by name."""

import contextlib
import json
import os
import re
import weakref

from msgspec import to_builtins

from psboot.base import codec
from psboot.base.errors import Refused, suggestion
from psboot.base.text import user_name
from psboot.plan.frameworks import FRAMEWORKS
from psboot.runs.migration import migrated
from psboot.spec.paths import RunPaths
from psboot.spec.settings import FORMAT, Settings
from psboot.spec.submission import made_at, owner_of

# The mode of the files in `meta`, before the umask.
META_MODE = 0o644


class RunFolder(RunPaths):
    """A run folder's paths, with methods to read and write psboot's files in it."""

    def pinned(self) -> "RunFolder":
        """Return paths bound to this folder's inode, not to a later folder of the same name."""
        handle = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        folder = RunFolder(self.path, handle)
        weakref.finalize(folder, os.close, handle).atexit = False
        return folder

    def exists(self) -> bool:
        return any(map(os.path.lexists, (self.settings, self.events, self.credentials)))

    @property
    def own_paths(self) -> tuple[str, ...]:
        # A trainer may have a file of that name.
        return (*filter(is_metrics_log, [self.metrics()]), *super().own_paths)

    def other_paths(self) -> list[str]:
        """Return what someone else has put at the top of the folder."""
        paths = {os.path.join(self._root, name) for name in os.listdir(self._root)}
        return sorted(paths.difference(self.own_paths))

    @property
    def owner(self) -> int:
        """Return the owner's uid, as the file system has it. What a file says could be forged.

        If someone else has replaced one of the files that psboot trusts, the run counts as theirs.
        """
        for path in (self.meta, self.settings, self.events):
            with contextlib.suppress(FileNotFoundError):
                if (uid := os.stat(path).st_uid) != os.geteuid():
                    return uid
        return os.geteuid()

    @property
    def is_mine(self) -> bool:
        return self.owner == os.geteuid()

    def require_mine(self, action: str, advice: str = "") -> None:
        """Raise Refused unless the run is this user's. `action` is a verb, such as "cancel"."""
        if not self.is_mine:
            raise Refused(
                f"{self.name} is another user's run, and only its owner, {user_name(self.owner)}, "
                f"can {action} it. {advice}".strip()
            )

    def create(self) -> None:
        """Make the folders. Whatever the umask, only the owner may change `meta`."""
        for path in (self.train, self.logs, self.gpu):
            os.makedirs(path, exist_ok=True)
        os.makedirs(self.meta, 0o755, exist_ok=True)
        for path in (self.meta, self.events):  # An earlier release left these to the umask.
            with contextlib.suppress(OSError):
                os.chmod(path, os.stat(path).st_mode & ~0o022)

    def write_if_missing(self, path: str, content: bytes) -> None:
        if path.startswith(f"{self.path}/"):
            path = self._root + path.removeprefix(self.path)
        if not os.path.lexists(path):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            write_atomically(path, content)

    def mark_replaced(self, launch: str) -> None:
        """Tell what may be left of a launch, on a node that is cut off, that another has begun."""
        os.makedirs(self.replaced, 0o755, exist_ok=True)
        write_atomically(os.path.join(self.replaced, launch), b"", META_MODE)

    def is_replaced(self, launch: str) -> bool:
        try:
            os.listdir(self.meta)  # A listing is fresh, where NFS would remember a missing name.
            return launch in os.listdir(self.replaced)
        except OSError:
            return False

    def read_settings(self) -> Settings:
        try:
            with open(self.settings, "rb") as file:
                data = codec.parse(file.read())
            if isinstance(data, dict) and data.get("format", 1) not in range(1, FORMAT + 1):
                raise Refused(
                    f"{self.path} has format {data['format']}, and this psboot reads format "
                    f"{FORMAT}. Upgrade psboot."
                )
            settings: Settings = codec.convert(migrated(codec.convert(data, dict)), Settings)
        except PermissionError as error:
            raise Refused(f"cannot read {self.settings}: {error.strerror}.") from None
        except (OSError, ValueError) as error:
            raise DamagedRunError(
                self, f"settings.json: {getattr(error, 'strerror', error)}"
            ) from None
        if settings.framework not in FRAMEWORKS:
            raise DamagedRunError(
                self, f"settings.json: no framework is called {settings.framework}"
            )
        return settings

    def write_settings(self, settings: Settings) -> None:
        write_atomically(
            self.settings, json.dumps(to_builtins(settings), indent=1).encode(), META_MODE
        )

    def write_key(self, submission: str, pem: bytes) -> None:
        write_atomically(self.credentials, submission.encode() + b"\n" + pem, mode=0o600)

    def read_key(self, submission: str) -> bytes | None:
        """Return the key, or None while NFS still shows the key of an earlier submission."""
        with open(self.credentials, "rb") as file:
            return file.read() if file.readline().strip() == submission.encode() else None


class DamagedRunError(Refused):
    """A file in a run's `meta/` is missing, unreadable or invalid."""

    def __init__(self, folder: RunFolder, problem: str) -> None:
        super().__init__(
            f"{os.path.join(folder.path, 'meta')} is damaged ({problem}). The logs and the "
            "trainer's files are not affected: `psboot cancel` still stops the run, and its "
            "command with --resume continues it."
        )


def is_metrics_log(path: str) -> bool:
    """Tell whether a file begins as the metrics.jsonl that psboot writes does."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return bool(re.match(rb'\{"time": [\d.]+, "attempt": \d+, "step": ', file.read(80)))
    return False


def write_atomically(path: str, content: bytes, mode: int = 0o666) -> None:
    partial = f"{path}.{os.urandom(4).hex()}"
    try:
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(content)
        os.replace(partial, path)
    finally:
        if os.path.exists(partial):
            os.unlink(partial)


def runs_in(base_folder: str) -> list[RunFolder]:
    try:
        names = sorted(os.listdir(base_folder))
    except FileNotFoundError:
        return []
    except OSError as error:
        raise Refused(f"cannot list the runs in {base_folder}: {error.strerror}.") from None
    folders = (RunFolder(os.path.abspath(os.path.join(base_folder, name))) for name in names)
    return [folder for folder in folders if folder.exists()]


def time_of_submission(folder: RunFolder) -> float:
    with contextlib.suppress(OSError):
        return made_at(owner_of(folder.path) or "") or os.path.getmtime(folder.settings)
    return 0


def latest_run(base_folder: str) -> RunFolder:
    """Return the run that was submitted last."""
    if not (runs := runs_in(base_folder)):
        raise Refused(f"there are no runs in {base_folder}. Name the run's --base_folder.")
    return max(runs, key=time_of_submission)


def find_run(base_folder: str, name: str) -> RunFolder:
    folder = RunFolder(os.path.abspath(os.path.join(base_folder, name)))
    if not folder.exists():
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            # Raises PermissionError for a run that exists but is unreadable.
            os.listdir(folder.meta)
        advice = suggestion(name, (run.name for run in runs_in(base_folder)))
        raise Refused(
            f"there is no run {name!r} in {os.path.abspath(base_folder)}.{advice} "
            "See `psboot list`, or give --base_folder."
        )
    return folder
