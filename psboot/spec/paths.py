"""The paths of the files and folders in a run folder."""

import os

from psboot.spec.submission import OWNER_FILE


class RunPaths:
    """One run's paths. Given the folder's descriptor `handle`, inner paths go through it."""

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
        self.neighbours = os.path.join(path, "neighbours")
        self.usage = os.path.join(path, "usage")
        self.staged = os.path.join(path, "staged")
        self.report = os.path.join(path, "report.html")
        self.batch_log = os.path.join(self.logs, "batch.out")
        self.end_command_log = f"{self.logs}/on_end.out"
        self.alert_command_log = f"{self.logs}/on_alert.out"
        self.launcher_log = os.path.join(self.logs, "launcher.out")
        self.settings = os.path.join(self.meta, "settings.json")
        self.events = os.path.join(self.meta, "events.jsonl")
        self.vitals = os.path.join(self.meta, "vitals.json")
        self.credentials = os.path.join(path, OWNER_FILE)
        self.list_row = f"{self.meta}/list_row.json"
        self.replaced = f"{self.meta}/replaced"
        self.waiters = f"{self.meta}/waiters"
        self.lock = os.path.join(self.meta, "lock")
        self.snapshot_list = os.path.join(self.meta, "snapshot.json")
        self.linked_files = os.path.join(self.meta, "linked_files.json")

    @property
    def own_paths(self) -> tuple[str, ...]:
        """Return all that psboot makes at the top of a run folder."""
        written = (self.train, self.trials, self.code, self.neighbours, self.staged)
        return (*written, self.logs, self.gpu, self.usage, self.report, self.meta)

    def end_command_claim(self, submission: str) -> str:
        return os.path.join(self.meta, f"on_end.{submission}")

    def trial(self, number: int) -> str:
        return os.path.join(self.trials, str(number))

    def metrics(self, trial: int | None = None) -> str:
        return os.path.join(self._root if trial is None else self.trial(trial), "metrics.jsonl")

    def task_log(self, task: str) -> str:
        return os.path.join(self.logs, f"{task}.log")

    def stacks(self, task: str, attempt: int) -> str:
        return os.path.join(self.logs, f"{task}.attempt{attempt}.stacks")

    def agent_log(self, node: str, job_id: str, stream: str) -> str:
        return os.path.join(self.logs, f"{self.name}_{node}_{job_id or 'local'}.{stream}")

    def setup_log(self, node: str) -> str:
        return os.path.join(self.logs, f"setup_{node}.out")

    def task_samples(self, node: str) -> str:
        return os.path.join(self.usage, f"{node}.jsonl")

    def samples(self, node: str) -> str:
        return os.path.join(self.gpu, f"{node}.jsonl")
