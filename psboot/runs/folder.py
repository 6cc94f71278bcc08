"""Where things are in a run folder, and its settings file."""

import contextlib
import json
import os
import weakref

from psboot.base import codec
from psboot.base.errors import UsageError, suggestion
from psboot.plan.frameworks import FRAMEWORKS
from psboot.runs.ownership import OWNER_FILE
from psboot.spec.settings import FORMAT, Settings


class RunFolder:
    """The paths of one run. Those within it lead through `handle`, where there is one."""

    def __init__(self, path: str, handle: int | None = None) -> None:
        self.path = path
        self.name = os.path.basename(path)
        self._root = path = path if handle is None else f"/proc/self/fd/{handle}"
        self.train = os.path.join(path, "train")
        self.trials = os.path.join(path, "trials")
        self.logs = os.path.join(path, "logs")
        self.gpu = os.path.join(path, "gpu")
        self.meta = os.path.join(path, "meta")
        self.code = os.path.join(path, "code")
        self.report = os.path.join(path, "report.html")
        self.batch_log = os.path.join(self.logs, "batch.out")
        self.settings = os.path.join(self.meta, "settings.json")
        self.events = os.path.join(self.meta, "events.jsonl")
        self.credentials = os.path.join(path, OWNER_FILE)
        self.lock = os.path.join(self.meta, "lock")
        self.snapshot_list = os.path.join(self.meta, "snapshot.json")

    def pinned(self) -> "RunFolder":
        """Return paths that stay with this very folder, and never lead into a later namesake."""
        handle = os.open(self.path, os.O_PATH | os.O_DIRECTORY)
        folder = RunFolder(self.path, handle)
        weakref.finalize(folder, os.close, handle).atexit = False
        return folder

    def trial(self, number: int) -> str:
        return os.path.join(self.trials, str(number))

    def task_log(self, task: str) -> str:
        return os.path.join(self.logs, f"{task}.log")

    def stacks(self, task: str, attempt: int) -> str:
        return os.path.join(self.logs, f"{task}.attempt{attempt}.stacks")

    def agent_log(self, node: str, job_id: str, stream: str) -> str:
        return os.path.join(self.logs, f"{self.name}_{node}_{job_id or 'local'}.{stream}")

    def samples(self, node: str) -> str:
        return os.path.join(self.gpu, f"{node}.jsonl")

    def exists(self) -> bool:
        return any(map(os.path.lexists, (self.settings, self.events, self.credentials)))

    def create(self) -> None:
        for path in (self.train, self.logs, self.gpu, self.meta):
            os.makedirs(path, exist_ok=True)

    def write_if_missing(self, path: str, content: bytes) -> None:
        if path.startswith(f"{self.path}/"):
            path = self._root + path.removeprefix(self.path)
        if not os.path.lexists(path):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            write_atomically(path, content)

    def read_settings(self) -> Settings:
        try:
            with open(self.settings, "rb") as file:
                data = json.load(file)
            if isinstance(data, dict) and data.get("format", FORMAT) != FORMAT:
                raise UsageError(
                    f"{self.path} has format {data['format']}, and this psboot reads format "
                    f"{FORMAT}. Upgrade psboot."
                )
            settings = codec.build(Settings, data)
        except PermissionError as error:
            raise UsageError(f"cannot read {self.settings}: {error.strerror}.") from None
        except (OSError, ValueError, RecursionError) as error:
            raise DamagedRunError(
                self, f"settings.json: {getattr(error, 'strerror', error)}"
            ) from None
        if settings.framework not in FRAMEWORKS:
            raise DamagedRunError(
                self, f"settings.json: no framework is called {settings.framework}"
            )
        return settings

    def write_settings(self, settings: Settings) -> None:
        write_atomically(self.settings, json.dumps(settings, default=vars, indent=1).encode())


class DamagedRunError(UsageError):
    """A run's `meta/` does not say what it should."""

    def __init__(self, folder: RunFolder, problem: str) -> None:
        super().__init__(
            f"{os.path.join(folder.path, 'meta')} is damaged ({problem}). The logs and the "
            "trainer's files are not affected: `psboot cancel` still stops the run, and its "
            "command with --resume continues it."
        )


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
        raise UsageError(f"cannot list the runs in {base_folder}: {error.strerror}.") from None
    folders = (RunFolder(os.path.abspath(os.path.join(base_folder, name))) for name in names)
    return [folder for folder in folders if folder.exists()]


def find_run(base_folder: str, name: str) -> RunFolder:
    folder = RunFolder(os.path.abspath(os.path.join(base_folder, name)))
    if not folder.exists():
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            os.listdir(folder.meta)  # "No such run" would be untrue of one that we may not read.
        near = suggestion(name, (run.name for run in runs_in(base_folder)))
        raise UsageError(
            f"there is no run {name!r} in {os.path.abspath(base_folder)}.{near} "
            "See `psboot list`, or give --base_folder."
        )
    return folder
