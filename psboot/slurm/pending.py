"""Says in plain words why a job is pending, and tells when waiting cannot help."""

import functools
import re

from psboot.slurm.accounting import read_accounting
from psboot.slurm.commands import SlurmError
from psboot.slurm.jobs import Job, JobInfo
from psboot.slurm.limits import CPU, GPU, MEMORY, NODE, TIME, parse_megabytes
from psboot.slurm.site import read_site
from psboot.spec.settings import Settings

_FOR_GOOD = re.compile(
    r"(QOS|Assoc)\w*(PerJob|PerJobLimit|PerNode)|QOSMin\w+|PartitionTimeLimit|MaxMemPerLimit"
    r"|DependencyNeverSatisfied"
)
_SIZE_LIMIT = re.compile(r"\b(?:QOS|Assoc|MaxTRES|Max)(?:Max|Grp)?(?i:(cpu|mem|gres|billing))\w*")
_RESOURCES = {"cpu": CPU, "mem": MEMORY, "gres": GPU, "node": NODE, "wall": TIME}
_RELEASE = "`scontrol release {id}` frees it"
# The first pattern that matches a reason explains it.
_EXPLANATIONS = (
    ("launch_failed", f"Slurm holds it after a failed launch; {_RELEASE}"),
    ("JobHeldAdmin", "an admin holds it; ask them for `scontrol release {id}`"),
    ("(?i)held|hold", f"it is held; {_RELEASE}"),
    (
        "(?i)maintenance",
        "it would not end before a maintenance begins; a shorter --time may let it start sooner",
    ),
    ("(?i)reserv", "its nodes are reserved; a shorter --time may let it start before that"),
    ("NodeNotAvail|NodeDown|Nodes_required|PartitionNodeLimit", "too few of its nodes are up"),
    ("Partition(Down|Inactive)", "its partition takes no jobs for now"),
    (f"^({_FOR_GOOD.pattern})$", "it can never start; `psboot cancel` ends it"),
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


def is_given_up(reason: str) -> bool:
    """Tell whether a run's failure is one from `reason_to_give_up`."""
    return reason.startswith(("the job can never start", "the job is over a limit"))


def why_never(info: JobInfo, cluster: str = "") -> str | None:
    """Say why a pending job can never start, if that is so. This may ask Slurm for the limits."""
    is_for_good = bool(_FOR_GOOD.fullmatch(info.reason))
    may_be = is_for_good or re.match(r"(QOS|Assoc)\w*(Grp|PerUser)|Max\w+PerAccount", info.reason)
    # With several partitions, the reason is that of only one.
    if not (info.waiting and may_be) or "," in info.partition:
        return None
    place = cluster, info.account, info.qos, info.partition
    limit = _limit_behind(info.reason, place, info.resources, info.limit or 0)
    if not (limit or is_for_good):
        return None
    if info.reason == "DependencyNeverSatisfied":
        return f"the job can never start ({info.reason}): a job that it waits for has failed"
    return (
        f"the job can never start ({info.reason}): {limit or 'it does not fit the limits'}. "
        "Change the request, or its --qos or --account; `psboot doctor` shows your limits"
    )


def reason_to_give_up(settings: Settings, job: Job, info: JobInfo) -> str | None:
    """Say why a job that was just submitted should not wait: it never starts, or a smaller may."""
    may_be_ours = settings.may_shrink and not settings.knows_limits and info.waiting
    if may_be_ours and names_a_size_limit(info.reason):
        return f"the job is over a limit ({info.reason})"
    return why_never(info, job.cluster)


@functools.cache
def _limit_behind(reason: str, place: tuple[str, ...], resources: str, seconds: int) -> str:
    """Describe the limit that the job is over even by itself. A job is asked about many times."""
    cluster, account, qos, partition = place
    try:
        site = read_site(cluster)
    except SlurmError:
        return ""
    limits = read_accounting(site, cluster).limits(site, account, qos, [partition])
    kind = next((name for word, name in _RESOURCES.items() if word in reason.lower()), None)
    asked = {n: parse_megabytes(v) for n, _, v in (i.partition("=") for i in resources.split(","))}
    asked[TIME] = seconds
    blamed = [limit for limit in limits.all if limit.resource.partition(":")[0] == kind]
    if _FOR_GOOD.fullmatch(reason):
        per_job = [limit for limit in blamed if limit.name.endswith(("Job", "Node", "Wall"))]
        return ", and ".join(map(str, per_job))
    return next((str(limit) for limit in blamed if asked.get(limit.resource, 0) > limit.value), "")
