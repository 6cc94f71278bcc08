"""Parses the messages that srun, salloc and slurmstepd print on stderr."""

import re
from typing import Literal

from psboot.slurm import hostlist

_StopState = Literal["cancelled", "preempted", "timed_out", "failed"]

_QUEUED = re.compile(
    r"(?:srun|salloc): (?:job|Granted job allocation) ([0-9]+)(?: queued and waiting|$)"
)
_TASK_ENDED = re.compile(r"srun: error: (\S+): tasks? [0-9,\-]+: (.+)")
_STOPPED = re.compile(
    r"\*\*\* (?:STEP|JOB) \S+ ON \S+ CANCELLED AT \S+(?: DUE (?i:to) (.+?))? ?\*\*\*"
)
_ROUTINE = re.compile(
    r"(srun|salloc): (job [0-9]+ has been allocated|Job step aborted|got SIGCONT|Pending job alloc"
    r"|Relinquishing|Waiting for resource conf|Nodes .* are ready for job|Hangup|Step created"
    r"|cluster configuration lacks support for cpu binding)"
)
_STOP_CAUSES: dict[str, _StopState] = {
    "PREEMPTION": "preempted",
    "TIME LIMIT": "timed_out",
    "JOB REQUEUE": "preempted",
    "NODE FAILURE": "failed",
}


def queued_job(line: str) -> str | None:
    """Return the id of the job that this line reports as queued or granted."""
    match = _QUEUED.match(line)
    return match[1] if match else None


def failed_nodes(line: str) -> str | None:
    """Return the host list of the nodes that this line reports as failed."""
    match = re.match(r"(?:srun|salloc): error: Node failure on (\S+)", line)
    return match[1] if match else None


def failed_prolog(line: str) -> str | None:
    """Return the node on which the site's prolog has failed."""
    match = re.search(r"Prolog failure on node (\S+)|on node (\S+): Job prolog failed", line)
    return match[1] or match[2] if match else None


def step_waits(line: str) -> bool:
    """Tell whether the line says that srun cannot create its step yet."""
    return "step creation temporarily disabled" in line


def is_routine(line: str) -> bool:
    """Tell whether the line is a normal status message that the user need not see."""
    return bool(_ROUTINE.match(line))


def ended_agents(line: str) -> list[tuple[str, str]]:
    """Return the node and srun's reason for each agent that this line reports as failed."""
    match = _TASK_ENDED.match(line)
    return [(node, match[2]) for node in hostlist.expand(match[1])] if match else []


def over_memory(line: str) -> tuple[int, int] | None:
    """Return the bytes used and the limit, if Slurm has killed the step for memory."""
    match = re.search(r"exceeded memory limit \(([0-9]+) > ([0-9]+)\)", line)
    return (int(match[1]), int(match[2])) if match else None


def refusal(line: str) -> str | None:
    """Return Slurm's reason, if it refuses the job or its step."""
    is_refusal = re.search(
        r"Unable to (allocate resources|create step)|submit/allocate failed", line
    )
    return line.rpartition("error: ")[2] if is_refusal else None


def is_revocation(line: str) -> bool:
    """Tell whether the job is taken back. salloc also prints this when Slurm refuses a request."""
    return "has been revoked" in line


def stop_cause(line: str) -> _StopState | None:
    """Return the run's final state if this line says that Slurm is stopping the job."""
    if is_revocation(line):
        return "cancelled"
    match = _STOPPED.search(line)
    if not match:
        return None
    causes = (state for words, state in _STOP_CAUSES.items() if words in (match[1] or ""))
    return next(causes, "cancelled")
