"""Finds out whether a site lets a detached run continue, by a requeue or in a successor job."""

import os
from typing import NamedTuple

from msgspec.structs import replace

from psboot.slurm import hostlist
from psboot.slurm.commands import SlurmError, call
from psboot.slurm.environment import client_environment
from psboot.slurm.job_plan import JobPlan
from psboot.slurm.jobs import Job
from psboot.slurm.request import sbatch_job, sbatch_request
from psboot.slurm.site import Site


class ContinuationLimits(NamedTuple):
    """Why a requeue cannot work, and why a successor job cannot. Each is "" if it can."""

    no_requeue: str
    no_successor: str


def continuation_limits(settings: JobPlan, site: Site, job: Job) -> ContinuationLimits:
    """Find out whether `job` can be requeued, and whether it can submit a successor.

    The job must be in the queue, because only a real job shows what a submit filter has changed.
    """
    info = job.info_if_known()
    no_requeue = (
        "this site or --no-requeue forbids requeues" if info and not info.may_requeue else ""
    )
    partition = site.partitions.get(info.partition, {}) if info else {}
    if (allowed := partition.get("AllocNodes", "ALL")) != "ALL" and set(
        hostlist.expand(partition["Nodes"])
    ).isdisjoint(hostlist.expand(allowed)):
        return ContinuationLimits(no_requeue, "its compute nodes may not submit jobs")
    try:
        test = sbatch_job(settings).with_defaults("--test-only").words()
        call(
            test,
            client_environment(os.environ, new_job=True),
            sbatch_request(settings, ["true"]).script,
        )
    except SlurmError as error:
        if "Submit" in str(error):
            return ContinuationLimits(no_requeue, "you may have no further job in the queue")
    return ContinuationLimits(no_requeue, "")


def warning_for(settings: JobPlan, site: Site, job: Job) -> str | None:
    """Return a warning if --max_jobs or --max_requeues cannot work for this new job."""
    if not settings.further_jobs or ((info := job.info_if_known()) and info.may_requeue):
        return None
    limits = continuation_limits(settings, site, job)
    if not limits.no_requeue or (settings.max_jobs > 1 and not limits.no_successor):
        return None
    flag = "--max_jobs" if settings.max_jobs > 1 else "--max_requeues"
    why = f", and {limits.no_successor}" if limits.no_successor else ". Use --max_jobs instead"
    return (
        f"warning: {flag} cannot work, so the run will end with this job: {limits.no_requeue}{why}"
    )


def try_with_held_job(settings: JobPlan, site: Site) -> ContinuationLimits:
    """Submit a held job, check it with `continuation_limits`, and cancel it. Raises SlurmError."""
    held = replace(
        settings, detach=True, slurm_arg=(*settings.slurm_arg, "--hold", "--output=/dev/null")
    )
    env = client_environment(os.environ, new_job=True)
    job = Job.from_sbatch(call(sbatch_job(held).words(), env, "#!/bin/sh\n"))
    try:
        return continuation_limits(held, site, job)
    finally:
        job.cancel()
