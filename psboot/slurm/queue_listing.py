"""One listing of Slurm's queue, which answers for many jobs without a call for each."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from psboot.slurm import site
from psboot.slurm.commands import SlurmError, ask

T = TypeVar("T")
# squeue's name for each field, by the name that scontrol gives it.
_FIELDS = {
    "JobId": "JobID",
    "JobState": "State",
    "Reason": "Reason",
    "Restarts": "RestartCnt",
    "PreemptTime": "PreemptTime",
    "StartTime": "StartTime",
    "BatchHost": "BatchHost",
    "NodeList": "NodeList",
    "UserId": "UserId",
    "SubmitTime": "SubmitTime",
    "BatchFlag": "BatchFlag",
    "Comment": "Comment",
    "JobName": "Name",
}
_MAX_CALLS = 3
_SEPARATOR = "\x1f"


class QueueListing:
    """Asks each question once, when first needed. `uid` narrows the listing to one user's jobs.

    A failure is kept too, so that an absent controller costs one time-out, and not one for each job.
    """

    def __init__(self, uid: int | None) -> None:
        self._user = () if uid is None else (f"--user={uid}",)
        self._answers: dict[Hashable, Any] = {}

    def config(self) -> dict[str, str]:
        return self._once(site.local_config)

    def records(self, cluster: str) -> dict[str, dict[str, str]]:
        """Return the fields of each job that Slurm remembers, by its id. Raises SlurmError."""
        return self._once(self._read_records, cluster)

    def steps(self, cluster: str) -> str:
        return self._once(_read_steps, cluster)

    def failed_prologs(self, cluster: str) -> dict[str, int]:
        return self._once(site.failed_prologs, cluster)

    def _once(self, read: Callable[..., T], *arguments: str) -> T:
        key = read, arguments
        if key not in self._answers:
            if len(self._answers) == _MAX_CALLS:
                raise SlurmError("a listing asks no more, and leaves that to `psboot status`")
            try:
                self._answers[key] = read(*arguments)
            except SlurmError as error:
                self._answers[key] = error
        if isinstance(answer := self._answers[key], SlurmError):
            raise answer
        return answer  # type: ignore[no-any-return]

    def _read_records(self, cluster: str) -> dict[str, dict[str, str]]:
        columns = ",".join(f"{name}:{_SEPARATOR}" for name in _FIELDS.values())
        query = (
            "squeue",
            "--noheader",
            "--all",
            "--states=all",
            *self._user,
            f"--Format={columns}",
        )
        rows = (line.split(_SEPARATOR)[:-1] for line in ask(query, cluster=cluster).split("\n"))
        records = (dict(zip(_FIELDS, row, strict=True)) for row in rows if len(row) == len(_FIELDS))
        return {
            record["JobId"]: record
            | {"Reason": record["Reason"].replace(" ", "_"), "UserId": f"({record['UserId']})"}
            for record in records
        }


def _read_steps(cluster: str) -> str:
    return ask(("scontrol", "--all", "--oneliner", "show", "step"), cluster=cluster)
