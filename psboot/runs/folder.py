"""Where things are in a run folder, and its settings file."""

import json
import os

from psboot import codec
from psboot.errors import UsageError, suggestion
from psboot.plan.settings import FORMAT, Settings


class RunFolder:
    """The paths of one run."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.name = os.path.basename(path)
        self.train = os.path.join(path, "train")
        self.logs = os.path.join(path, "logs")
        self.gpu = os.path.join(path, "gpu")
        self.meta = os.path.join(path, "meta")
        self.code = os.path.join(path, "code")
        self.report = os.path.join(path, "report.html")
        self.batch_log = os.path.join(self.logs, "batch.out")
        self.settings = os.path.join(self.meta, "settings.json")
        self.events = os.path.join(self.meta, "events.jsonl")
        self.credentials = os.path.join(self.meta, "credentials.pem")
        self.lock = os.path.join(self.meta, "lock")

    def trial(self, number: int) -> str:
        return os.path.join(self.path, "trials", str(number))

    def task_log(self, task: str) -> str:
        return os.path.join(self.logs, f"{task}.log")

    def stacks(self, task: str, attempt: int) -> str:
        return os.path.join(self.logs, f"{task}.attempt{attempt}.stacks")

    def agent_log(self, node: str, job_id: str, stream: str) -> str:
        return os.path.join(self.logs, f"{self.name}_{node}_{job_id or 'local'}.{stream}")

    def samples(self, node: str) -> str:
        return os.path.join(self.gpu, f"{node}.jsonl")

    def exists(self) -> bool:
        return os.path.isfile(self.settings)

    def create(self) -> None:
        for path in (self.train, self.logs, self.gpu, self.meta):
            os.makedirs(path, exist_ok=True)

    def read_settings(self) -> Settings:
        try:
            with open(self.settings, "rb") as file:
                data = json.load(file)
            if isinstance(data, dict) and data.get("format", FORMAT) != FORMAT:
                raise UsageError(
                    f"{self.path} has format {data['format']}, and this psboot reads format "
                    f"{FORMAT}. Upgrade psboot."
                )
            return codec.build(Settings, data)
        except (OSError, ValueError) as error:
            raise UsageError(f"cannot read {self.settings}: {error}") from None

    def write_settings(self, settings: Settings) -> None:
        write_atomically(self.settings, json.dumps(settings, default=vars, indent=1).encode())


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
    except OSError:
        return []
    folders = (RunFolder(os.path.abspath(os.path.join(base_folder, name))) for name in names)
    return [folder for folder in folders if folder.exists()]


def find_run(base_folder: str, name: str) -> RunFolder:
    folder = RunFolder(os.path.abspath(os.path.join(base_folder, name)))
    if not folder.exists():
        near = suggestion(name, (run.name for run in runs_in(base_folder)))
        raise UsageError(
            f"there is no run {name!r} in {os.path.abspath(base_folder)}.{near} "
            "See `psboot list`, or give --base_folder."
        )
    return folder
