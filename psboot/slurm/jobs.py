"""Queries, signals, cancels and requeues one Slurm job."""

import contextlib
import re
import time
from collections.abc import Collection, Iterator

from msgspec import Struct
from msgspec.structs import replace

from psboot.base.waiting import wait_until
from psboot.slurm import hostlist
from psboot.slurm.commands import TIMEOUT, SlurmError, ask, fields
from psboot.slurm.durations import parse_duration
from psboot.slurm.gres import gpu_count
from psboot.slurm.queue_listing import QueueListing
from psboot.slurm.site import failed_prologs, has_step_manager, node_kinds

WAITING_STATES = frozenset(
    (
        "PENDING",
        "REQUEUED",
        "REQUEUE_HOLD",
        "REQUEUE_FED",
        "SPECIAL_EXIT",
        "RESV_DEL_HOLD",
        "EXPEDITING",
    )
)
_FINAL_STATES = frozenset(
    (
        *("COMPLETED", "FAILED", "NODE_FAIL", "BOOT_FAIL", "OUT_OF_MEMORY", "CANCELLED"),
        *("REVOKED", "PREEMPTED", "TIMEOUT", "DEADLINE"),
    )
)
_STEPS_SECONDS = 60
_TAG = "psboot:"
# The allowed skew between the clocks of the login host and the controller.
_SKEW_SECONDS = 5


def tag(submission: str) -> str:
    """Return the comment that marks a submission's job."""
    return _TAG + submission


class JobFingerprint(Struct, frozen=True):
    """Tells a submission's job from another job with the same id, since Slurm reuses ids."""

    submission: str
    name: str
    uid: int
    # The job was submitted between these Unix times.
    not_before: float = 0
    not_after: float = float("inf")
    # Whether the job is the user's allocation, in which the run is only a step.
    is_enclosing: bool = False


class JobInfo(Struct, frozen=True):
    """What Slurm says about a job."""

    state: str
    reason: str = ""
    restarts: int = 0
    preempted: bool = False
    limit: int | None = None
    elapsed: int = 0
    partition: str = ""
    excluded: str = ""
    # When the job was last suspended or resumed, in Slurm's format.
    suspended_at: str = ""
    # The seconds of grace time that are left, if the job is being preempted.
    grace_left: float = 0
    gpus_per_node: int = 0
    required: str = ""
    # The node that ran the batch script, if Slurm has removed it from a --no-kill job.
    lost_batch_host: str = ""
    batch_host: str = ""
    nodes: str = ""
    # The node whose prolog has failed. Only `Job.with_failed_prolog` fills this in.
    failed_prolog: str = ""
    account: str = ""
    qos: str = ""
    # What the job asks for in all, as `cpu=4,mem=8G,gres/gpu=2`.
    resources: str = ""
    # When it started or is expected to, as a Unix time.
    start: int | None = None
    may_requeue: bool = True
    dependency: str = ""

    @property
    def over(self) -> bool:
        return self.state in _FINAL_STATES

    @property
    def waiting(self) -> bool:
        return self.state in WAITING_STATES


class Job(Struct, frozen=True):
    """A Slurm job, with its cluster if sbatch named one.

    Give a `fingerprint` unless this process runs in the job. A job that does not match it is
    treated as one that Slurm has forgotten: its state is ignored, and it is never signalled.
    With a `listing`, its state comes from that, and Slurm is not asked about this job alone.
    """

    id: str
    cluster: str = ""
    fingerprint: JobFingerprint | None = None
    listing: QueueListing | None = None

    @classmethod
    def find_all(
        cls, fingerprint: JobFingerprint, cluster: str = "", listing: QueueListing | None = None
    ) -> "Iterator[Job]":
        """Yield each of a submission's jobs that is in the queue. Raises SlurmError."""
        if listing:
            ids = sorted(listing.records(cluster), key=int)
            jobs = (cls(job_id, cluster, fingerprint, listing) for job_id in ids)
            yield from (job for job in jobs if (info := job.info()) and not info.over)
            return
        query = ("--noheader", "--all", f"--user={fingerprint.uid}", "--format=%A|%k|%j")
        # Sort by id, because a heterogeneous job is addressed by its first component.
        lines = ask(["squeue", *query], cluster=cluster).splitlines()
        for line in sorted(lines, key=lambda line: line.partition("|")[0].zfill(12)):
            job = cls(line.partition("|")[0], cluster, fingerprint)
            # A --comment from the user replaces the tag, so check the name and the script.
            if tag(fingerprint.submission) in line.rpartition("|")[0] or (
                line.endswith(f"|{fingerprint.name}")
                and job._runs_submission(fingerprint.submission)
            ):
                yield job

    @classmethod
    def from_sbatch(cls, output: str) -> "Job":
        # A site's wrapper may add lines of its own, and may ignore --parsable.
        matches = re.findall(r"Submitted batch job ([0-9]+)(?:(?:;| on cluster )(\S+))?", output)
        matches = matches or re.findall(r"^([0-9]+)(?:;(\S+))?\s*$", output, re.MULTILINE)
        if not matches:
            raise SlurmError(f"sbatch printed no job id: {output.strip()!r}")
        return cls(*matches[-1])

    def _call(self, program: str, *arguments: str, timeout: float = TIMEOUT) -> str:
        return ask([program, *arguments], timeout, self.cluster)

    def describe(self, *options: str, timeout: float = TIMEOUT) -> str | None:
        """Return scontrol's line on the job, or None if Slurm has forgotten it."""
        try:
            output = self._call(
                "scontrol", "--oneliner", *options, "show", "job", self.id, timeout=timeout
            )
        except SlurmError as error:
            if "Invalid job id" in str(error):
                return None
            raise
        # For an array or a heterogeneous job, scontrol prints a line for every part.
        lines = [line for line in output.splitlines() if line.startswith(f"JobId={self.id} ")]
        if not lines and "JobState=" not in output:
            raise SlurmError(f"scontrol gave no answer about job {self.id}")
        return lines[0] if lines else None

    def info(self, timeout: float = TIMEOUT) -> JobInfo | None:
        """Return the job's state, or None if Slurm has forgotten it. Raises SlurmError."""
        if self.listing:
            record = self.listing.records(self.cluster).get(self.id, {})
        else:
            record = fields(self.describe(timeout=timeout) or "")
        return self.info_from(record)

    def info_from(self, record: dict[str, str]) -> JobInfo | None:
        """Read the job's state from Slurm's record, unless that is empty or another job's."""
        if not record or (self.fingerprint and not self._matches(self.fingerprint, record)):
            return None
        start, end = _time(record, "StartTime"), _time(record, "EndTime")
        # From Slurm 24.05, the mark of a preemption outlasts a requeue.
        preempted_at = _time(record, "PreemptTime")
        preempted = preempted_at is not None and preempted_at >= (start or 0)
        if preempted_at and preempted and not end and not self.listing:
            # Slurm shows no end for a job without a time limit, even during its grace time.
            partition = self._call(
                "scontrol", "--oneliner", "show", "partition", record["Partition"]
            )
            end = preempted_at + int(fields(partition).get("GraceTime", 0))
        return JobInfo(
            state=record["JobState"],
            reason=_text(record, "Reason"),
            restarts=int(record.get("Restarts", 0)),
            preempted=preempted,
            limit=_seconds(record, "TimeLimit"),
            elapsed=_seconds(record, "RunTime") or 0,
            partition=_text(record, "Partition"),
            excluded=_text(record, "ExcNodeList"),
            suspended_at=_text(record, "SuspendTime"),
            grace_left=max(0, end - time.time()) if preempted and end else 0,
            gpus_per_node=gpu_count(record.get("TresPerNode", "")),
            required=_text(record, "ReqNodeList"),
            lost_batch_host=_lost_batch_host(record),
            batch_host=_text(record, "BatchHost"),
            nodes=_text(record, "NodeList"),
            account=_text(record, "Account"),
            qos=_text(record, "QOS"),
            resources=_text(record, "ReqTRES") or _text(record, "TRES"),
            start=start,
            may_requeue=record.get("Requeue") != "0",
            dependency=_text(record, "Dependency"),
        )

    def with_failed_prolog(self, info: JobInfo, since: float) -> JobInfo:
        """Look for a prolog that has kept this job from starting, which only its node shows."""
        if not ((info.over and info.nodes) or "launch_failed" in info.reason):
            return info
        drained = (self.listing.failed_prologs if self.listing else failed_prologs)(self.cluster)
        nodes = hostlist.expand(info.nodes) if info.nodes else drained
        recent = (node for node in nodes if drained.get(node, 0) >= since - _SKEW_SECONDS)
        return replace(info, failed_prolog=next(recent, ""))

    def _matches(self, fingerprint: JobFingerprint, record: dict[str, str]) -> bool:
        comment, is_batch = _text(record, "Comment"), record.get("BatchFlag", "0") != "0"
        if not fingerprint.is_enclosing and re.search(f"{_TAG}[0-9a-f]{{11}}", comment):
            return tag(fingerprint.submission) in comment  # A site's filter may have added to it.
        if not record.get("UserId", "").endswith(f"({fingerprint.uid})"):
            return False
        may_be_requeued = is_batch and not fingerprint.is_enclosing  # That changes the submit time.
        if may_be_requeued and not self.listing:
            return self._runs_submission(fingerprint.submission)
        submitted = _time(record, "SubmitTime") or time.time()
        is_in_time_window = fingerprint.not_before - _SKEW_SECONDS <= submitted and (
            may_be_requeued or submitted <= fingerprint.not_after + _SKEW_SECONDS
        )
        return is_in_time_window and (
            fingerprint.is_enclosing
            or (record["JobName"] if self.listing else self._name()) == fingerprint.name
        )

    def _name(self) -> str:
        query = ("--noheader", "--states=all", f"--jobs={self.id}", "--format=%j")
        return self._call("squeue", *query).rstrip("\n").rpartition("\n")[2]

    def _runs_submission(self, submission: str) -> bool:
        """Tell whether the job's batch script is the one written for `submission`."""
        try:
            script = self._call("scontrol", "write", "batch_script", self.id, "-")
        except SlurmError as error:
            if error.unanswered:
                raise
            return False
        return f" --submission {submission} " in script

    def is_first_component(self) -> bool:
        """Tell a job from the later components of a heterogeneous one, which have ids too."""
        return fields(self.describe() or "").get("HetJobOffset", "0") == "0"

    def info_if_known(self) -> JobInfo | None:
        try:
            return self.info()
        except SlurmError:
            return None

    def has_step(self, step: str) -> bool:
        if self.listing and has_step_manager(self.listing.config()):
            return True  # Only a call for this job alone could tell.
        steps = self.listing.steps(self.cluster) if self.listing else self._steps()
        # An array's or a heterogeneous job's steps go by other ids, which only its own listing has.
        job = self.id if self.listing and f"StepId={self.id}." in steps else r"\S+"
        names = re.findall(rf"^StepId={job}\.{step}\b.*? Name=(.*?) Network=", steps, re.MULTILINE)
        is_shared = self.fingerprint and self.fingerprint.is_enclosing
        return self.fingerprint.name in names if self.fingerprint and is_shared else bool(names)

    def _steps(self) -> str:
        """List the job's steps. squeue would miss those under stepmgr, or in a hidden partition."""
        try:
            return self._call("scontrol", "--all", "--oneliner", "show", "step", self.id)
        except SlurmError as error:
            if re.search("not found|Invalid job id", str(error)):
                return ""
            raise

    def wait_until_it_takes_steps(self) -> None:
        """A restarted controller refuses steps for a while, and srun would retry only after a minute."""
        wait_until(self.takes_step, _STEPS_SECONDS, every=1)

    def takes_step(self, *options: str) -> bool:
        """Try a step that does nothing, and tell whether Slurm has run it."""
        try:
            self._call("srun", f"--jobid={self.id}", "--immediate=2", "--overlap", *options, "true")
        except SlurmError:
            return False
        return True

    def cancel(self, step: str = "") -> None:
        if self._is_safe_to_signal(step):
            self._call("scancel", self._target(step))

    def signal(self, name: str, step: str = "", timeout: float = TIMEOUT) -> None:
        if self._is_safe_to_signal(step, timeout):
            self._call("scancel", f"--signal={name}", self._target(step), timeout=timeout)

    def signal_batch_script(self, name: str) -> None:
        if self._is_safe_to_signal(""):
            self._call("scancel", "--batch", f"--signal={name}", self.id)

    def _is_safe_to_signal(self, step: str, timeout: float = TIMEOUT) -> bool:
        """Tell whether the job, or its step, is still live and belongs to this submission."""
        if self.fingerprint is None:
            return True
        info = self.info(timeout)
        return bool(
            info and not info.over and (not self.fingerprint.is_enclosing or self.has_step(step))
        )

    def _target(self, step: str) -> str:
        return f"{self.id}.{step}" if step else self.id

    def requeue(self) -> None:
        self._call("scontrol", "requeue", self.id)

    def update(self, *settings: str) -> None:
        self._call("scontrol", "update", f"JobId={self.id}", *settings)

    def wait_for(self, jobs: Collection[str], info: JobInfo) -> None:
        """Have the job wait for the end of further jobs, beside all that it waits for now."""
        conditions = re.sub(r"\([a-z]+\)", "", info.dependency).split(",")
        conditions += [f"afterany:{job}" for job in jobs]
        self.update(f"Dependency={','.join(dict.fromkeys(filter(None, conditions)))}")

    def avoid(self, nodes: Collection[str], info: JobInfo, nodes_needed: int) -> bool:
        """Exclude `nodes` from the job, unless it could then never start. Returns True if done."""
        with contextlib.suppress(SlurmError, ValueError):
            avoided = {*nodes, *(hostlist.expand(info.excluded) if info.excluded else ())}
            usable = {
                name
                for kind in node_kinds(self.cluster)
                if kind.partition in info.partition.split(",")
                if kind.is_available and kind.gpus >= info.gpus_per_node
                for name in hostlist.expand(kind.nodes)
            }
            is_required = info.required and not set(nodes).isdisjoint(
                hostlist.expand(info.required)
            )
            if len(usable - avoided) >= nodes_needed and not is_required:
                names = ",".join(sorted(avoided))
                self.update(f"ExcNodeList={names}")
                return True
        return False


def _lost_batch_host(record: dict[str, str]) -> str:
    host, nodes = _text(record, "BatchHost"), _text(record, "NodeList")
    with contextlib.suppress(ValueError):
        if record["JobState"] in ("FAILED", "NODE_FAIL") and host not in hostlist.expand(nodes):
            return host
    return ""


def _text(record: dict[str, str], key: str) -> str:
    value = record.get(key, "")
    return "" if value in ("None", "(null)", "n/a") else value


def _time(record: dict[str, str], key: str) -> int | None:
    return int(text) if (text := record.get(key, "")).isdecimal() else None


def _seconds(record: dict[str, str], key: str) -> int | None:
    try:
        return parse_duration(record.get(key, ""))
    except ValueError:
        return None
