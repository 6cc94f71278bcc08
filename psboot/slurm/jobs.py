"""Asking about, signalling and requeueing one job."""

import contextlib
import re
from dataclasses import dataclass

from psboot.slurm import hostlist
from psboot.slurm.commands import TIMEOUT, SlurmError, call, fields
from psboot.slurm.durations import parse_duration

WAITING_STATES = frozenset({"PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "SPECIAL_EXIT"})
# What a job's final state says about a run that left no last word of its own.
FINAL_STATES = {
    "COMPLETED": "failed",
    "FAILED": "failed",
    "NODE_FAIL": "failed",
    "BOOT_FAIL": "failed",
    "OUT_OF_MEMORY": "failed",
    "CANCELLED": "cancelled",
    "REVOKED": "cancelled",
    "PREEMPTED": "preempted",
    "TIMEOUT": "timed_out",
    "DEADLINE": "timed_out",
}


@dataclass(frozen=True)
class JobInfo:
    """What Slurm says about a job."""

    state: str
    reason: str = ""
    restarts: int = 0
    preempted: bool = False
    limit: int | None = None
    elapsed: int = 0
    partition: str = ""
    excluded: str = ""

    @property
    def over(self) -> bool:
        return self.state in FINAL_STATES

    @property
    def waiting(self) -> bool:
        return self.state in WAITING_STATES


@dataclass(frozen=True)
class Job:
    """A job, and its cluster where sbatch named one."""

    id: str
    cluster: str = ""

    @classmethod
    def from_sbatch(cls, output: str) -> "Job":
        found = re.findall(r"^([0-9]+)(?:;(\S+))?\s*$", output, re.MULTILINE)
        if not found:
            raise SlurmError(f"sbatch printed no job id: {output.strip()!r}")
        return cls(*found[-1])

    def _call(self, program: str, *arguments: str, timeout: float = TIMEOUT) -> str:
        cluster = ("-M", self.cluster) if self.cluster else ()
        return call([program, *cluster, *arguments], timeout=timeout)

    def info(self) -> JobInfo | None:
        """Return None if Slurm has forgotten the job. Raises SlurmError if it gave no answer."""
        try:
            record = fields(self._call("scontrol", "--oneliner", "show", "job", self.id))
        except SlurmError as error:
            if "Invalid job id" in str(error):
                return None
            raise
        if "JobState" not in record:
            raise SlurmError(f"scontrol gave no answer about job {self.id}")
        return JobInfo(
            state=record["JobState"],
            reason=_text(record, "Reason"),
            restarts=int(record.get("Restarts", 0)),
            preempted=bool(_text(record, "PreemptTime")),
            limit=_seconds(record, "TimeLimit"),
            elapsed=_seconds(record, "RunTime") or 0,
            partition=_text(record, "Partition"),
            excluded=_text(record, "ExcNodeList"),
        )

    def info_if_known(self) -> JobInfo | None:
        try:
            return self.info()
        except SlurmError:
            return None

    def has_step(self, step: str) -> bool:
        steps = self._call("squeue", "--noheader", "--steps", f"--jobs={self.id}", "--format=%i")
        return any(name.endswith(f".{step}") for name in steps.split())

    def cancel(self, step: str = "") -> None:
        self._call("scancel", self._target(step))

    def signal(self, name: str, step: str = "", timeout: float = TIMEOUT) -> None:
        self._call("scancel", f"--signal={name}", self._target(step), timeout=timeout)

    def _target(self, step: str) -> str:
        return f"{self.id}.{step}" if step else self.id

    def requeue(self) -> None:
        self._call("scontrol", "requeue", self.id)

    def avoid(self, node: str, info: JobInfo, nodes_needed: int) -> bool:
        """Keep the requeued job off `node`, unless it could then never start."""
        with contextlib.suppress(SlurmError, ValueError):
            avoided = {node, *(hostlist.expand(info.excluded) if info.excluded else ())}
            nodes = self._call("sinfo", "-h", "-N", f"--partition={info.partition}", "--format=%N")
            if len(set(nodes.split()) - avoided) >= nodes_needed:
                names = ",".join(sorted(avoided))
                self._call("scontrol", "update", f"JobId={self.id}", f"ExcNodeList={names}")
                return True
        return False


def _text(record: dict[str, str], key: str) -> str:
    value = record.get(key, "")
    return "" if value in ("None", "(null)") else value


def _seconds(record: dict[str, str], key: str) -> int | None:
    try:
        return parse_duration(record.get(key, ""))
    except ValueError:
        return None
