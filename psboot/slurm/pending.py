"""Says in plain words why a job is pending, and tells when waiting cannot help."""

import functools
import re
from collections.abc import Sequence

from psboot.slurm.accounting import read_accounting
from psboot.slurm.commands import SlurmError
from psboot.slurm.job_plan import JobPlan
from psboot.slurm.jobs import JobInfo
from psboot.slurm.limits import CPU, GPU, MEMORY, NODE, TIME, Limit, parse_megabytes
from psboot.slurm.site import read_site

_FOR_GOOD = re.compile(r"(QOS|Assoc)\w*(PerJob|PerJobLimit|PerNode)|QOSMin\w+|MaxMemPerLimit")
# These reasons hold a job for good, whatever its limits are.
_DEAD_ENDS = {
    "DependencyNeverSatisfied": "a job that it waits for has failed",
    "ReservationDeleted": "its reservation has been deleted",
}
_SIZE_LIMIT = re.compile(
    r"\b(?:QOS|Assoc|MaxTRES|Max)(?:Max|Grp)?(?i:(cpu|mem|gres|billing))(?!\w*Minutes)"
)
_RESOURCES = {"cpu": CPU, "mem": MEMORY, "gres": GPU, "node": NODE, "wall": TIME}
# For a reason that matches a pattern, the names of the limits that can be behind it.
_LIMIT_KINDS = (
    (_FOR_GOOD.pattern, ("MaxTRESPerJob", "MaxTRESPerNode", "MaxWall")),
    (r"(QOS|Assoc)Grp", ("GrpTRES",)),
    (r"(QOS|Assoc)\w*PerUser", ("MaxTRESPerUser",)),
    (r"Max\w+PerAccount", ("MaxTRESPerAccount",)),
)
_RELEASE = "`scontrol release {id}` frees it"
_NODES_ARE_DOWN = "too few of its nodes are up"
# The first pattern that matches a reason explains it.
_EXPLANATIONS = (
    ("launch_failed", f"Slurm holds it after a failed launch; {_RELEASE}"),
    ("JobHeldAdmin", "an admin holds it; ask them for `scontrol release {id}`"),
    ("UsageThreshold", "its fair share is below what its QOS asks for, and recovers with time"),
    ("(?i)held|hold", f"it is held; {_RELEASE}"),
    (
        f"^({_FOR_GOOD.pattern}|{'|'.join(_DEAD_ENDS)})$",
        "it can never start; `psboot cancel` ends it",
    ),
    ("^Reservation$", "it waits for its reservation to begin"),
    ("PartitionTimeLimit", "its --time is over its partition's limit, unless --min_time fits"),
    (
        "(?i)maintenance",
        "it would not end before a maintenance begins; a shorter --time may let it start sooner",
    ),
    ("Nodes_required", _NODES_ARE_DOWN),  # This reason speaks of reservations too.
    ("(?i)reserv", "its nodes are reserved; a shorter --time may let it start before that"),
    ("NodeNotAvail|NodeDown|PartitionNodeLimit", _NODES_ARE_DOWN),
    ("Partition(Down|Inactive)", "its partition takes no jobs for now"),
    (r"Grp\w*(?<!Run)Minutes|GrpWall", "its account has used up its time; ask your admins"),
    ("MaxJobs", "you have as many running jobs as you may"),
    ("PerUser", "your other jobs use up a limit, and it waits for one to end"),
    ("Grp|PerAccount", "other jobs of its account or QOS use up a limit"),
    ("^Resources$", "it is next in line, and waits for nodes to become free"),
    ("^Priority$", "jobs with a higher priority go first"),
    ("^Dependency$", "it waits for another job"),
    ("^BeginTime$", "it may not start yet"),
    ("^Licenses$", "it waits for a licence"),
)


def explanation(reason: str, job_id: str) -> str:
    """Return what a pending job waits for, or "" for a reason that we do not know."""
    texts = (text for pattern, text in _EXPLANATIONS if re.search(pattern, reason))
    return next(texts, "").format(id=job_id)


def names_a_size_limit(text: str) -> bool:
    """Tell whether Slurm blames a limit on CPUs, GPUs or memory, which less of them might pass."""
    return bool(_SIZE_LIMIT.search(text))


def is_examined(info: JobInfo) -> bool:
    """Tell whether the scheduler has checked a pending job against its limits."""
    return info.reason not in ("", "Priority")


def why_never(info: JobInfo, cluster: str = "") -> str | None:
    """Say why a pending job can never start, if that is so. This may ask Slurm for the limits."""
    if info.waiting and info.reason in _DEAD_ENDS:
        return f"the job can never start ({info.reason}): {_DEAD_ENDS[info.reason]}"
    if not info.waiting or _has_alternatives(info):
        return None
    limits = _limits_behind(info, cluster)
    if not _FOR_GOOD.fullmatch(info.reason):
        limits = [limit for limit in _exceeded_alone(info, limits) if limit.is_certain][:1]
        if not limits:
            return None
    what = ", and ".join(map(str, limits)) or "it does not fit the limits"
    return (
        f"the job can never start ({info.reason}): {what}. "
        "Change the request, or its --qos or --account; `psboot doctor` shows your limits"
    )


def may_be_too_large(plan: JobPlan, info: JobInfo, cluster: str) -> bool:
    """Tell whether what psboot has added to the request may be what keeps a job pending."""
    may_be_ours = plan.may_shrink and not plan.knows_limits and info.waiting
    if not (may_be_ours and names_a_size_limit(info.reason)) or _has_alternatives(info):
        return False
    limits = [] if _FOR_GOOD.fullmatch(info.reason) else _limits_behind(info, cluster)
    return not limits or bool(_exceeded_alone(info, limits))  # Or it only waits for other jobs.


def _has_alternatives(info: JobInfo) -> bool:
    """Tell whether a job has several partitions or QOS. Slurm gives the reason of only one."""
    return "," in info.partition + info.qos


def _limits_behind(info: JobInfo, cluster: str) -> list[Limit]:
    """Return the job's limits on the resource and of the kind that Slurm's reason names."""
    names = next((names for pattern, names in _LIMIT_KINDS if re.match(pattern, info.reason)), ())
    if not names:
        return []
    resource = next((n for word, n in _RESOURCES.items() if word in info.reason.lower()), None)
    return [
        limit
        for limit in _limits_of(cluster, info.account, info.qos, info.partition)
        if limit.resource.partition(":")[0] == resource and limit.name in names
        # A QOS and an account can each have a group limit.
        if limit.name != "GrpTRES"
        or limit.holder.startswith("QOS") == info.reason.startswith("QOS")
    ]


def _exceeded_alone(info: JobInfo, limits: Sequence[Limit]) -> list[Limit]:
    """Return those limits on several jobs together that this job is over even by itself."""
    items = (item.partition("=") for item in info.resources.split(","))
    asked = {resource: parse_megabytes(amount) for resource, _, amount in items}
    return [limit for limit in limits if asked.get(limit.resource, 0) > limit.value]


@functools.cache
def _limits_of(cluster: str, account: str, qos: str, partition: str) -> Sequence[Limit]:
    """Read the limits only once, since a pending job is asked about many times."""
    try:
        site = read_site(cluster)
    except SlurmError:
        return ()
    return read_accounting(site, cluster).limits(site, account, qos, [partition]).all
