"""Explains why Slurm refuses a request, and says what to change."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from psboot.base.errors import Refused, suggestion
from psboot.base.text import counted, listed
from psboot.slurm.accounting import Accounting
from psboot.slurm.candidates import leaves_gpus_open
from psboot.slurm.job_plan import JobPlan
from psboot.slurm.site import Site

_POLICY_ADVICE = (
    (
        r"Submit\w*Limit",
        "You have as many jobs in the queue as you may. Wait for one to end, or cancel one: "
        "`squeue --me` lists them.",
    ),
    (r"Invalid account", "Name one of your accounts with --account."),
    (r"Invalid qos", "Name a QOS that your account and the partition allow, with --qos."),
    (r"accounting/QOS policy", "The request is over a limit: `psboot doctor` shows your limits."),
)


class FlagNames(NamedTuple):
    """The flags that set the size and the partition of one component of a job."""

    nodes: str = "--num_nodes"
    partition: str = "--partition"


def policy_advice(message: str) -> str | None:
    """Return advice if Slurm's message is about the user's account, rather than about nodes."""
    return next((advice for pattern, advice in _POLICY_ADVICE if re.search(pattern, message)), None)


def refusal(  # noqa: PLR0913
    asked: JobPlan,
    partitions: Sequence[str],
    reason: str,
    *,
    site: Site,
    accounting: Accounting,
    flags: FlagNames,
) -> Refused:
    """Return the error for a request that Slurm has refused for `reason`."""
    known = sorted({*site.partitions, *(kind.partition for kind in site.kinds)})
    unknown = [name for name in partitions if name not in known]
    if advice := policy_advice(reason):
        choices = _choices(asked, partitions, reason, accounting)
        return Refused(f"Slurm refuses the job: {reason}. {advice}{choices}")
    if unknown and known and "partition" in reason.lower():
        return Refused(
            f"there is no partition {unknown[0]!r}.{suggestion(unknown[0], known)} "
            f"{flags.partition} can be: {listed(known, 20)}."
        )
    gres = f" with {asked.gres} each" if asked.gres not in (None, "none") else ""
    spares = " (with --spare_nodes)" if asked.spare_nodes else ""
    advice = (
        f"Compare {flags.nodes}, --gres, {flags.partition} and the other Slurm options with "
        "`sinfo -Nl`."
    )
    kinds = site.kinds_in(partitions)
    with_gpus, in_all = sum(k.count for k in kinds if k.gpus), sum(k.count for k in kinds)
    if gres and site.lists_no_gpus:
        advice = (
            "Slurm knows of no GPUs here, and a whole node comes with its own: leave --gres out."
        )
    elif leaves_gpus_open(asked) and 0 < with_gpus < asked.worker_nodes <= in_all:
        advice = (
            f"Only {with_gpus:,} have GPUs: lower {flags.nodes}, or run on CPUs with --gres=none."
        )
    nodes = counted(asked.worker_nodes, "node")
    return Refused(f"Slurm will not grant {nodes}{gres}{spares}: {reason}. {advice}")


def _choices(asked: JobPlan, partitions: Sequence[str], reason: str, accounting: Accounting) -> str:
    """List the accounts or the QOS that the user could name instead."""
    if "Invalid account" in reason and accounting.accounts:
        return f" Yours are: {listed(accounting.accounts, 20)}."
    association = accounting.association(asked.account, next(iter(partitions), ""))
    if "Invalid qos" in reason and association and association.allowed_qos:
        return f" Account {association.account} has: {listed(association.allowed_qos, 20)}."
    return ""
