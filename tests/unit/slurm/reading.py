"""The queries whose answers are recorded, and what psboot makes of those."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from psboot.slurm.accounting import read_accounting
from psboot.slurm.job_resources import JobResources, parse_job_resources
from psboot.slurm.jobs import Job, JobInfo
from psboot.slurm.limits import Limits
from psboot.slurm.queue_listing import QueueListing
from psboot.slurm.site import Site, read_site

RECORDINGS = Path(__file__).parent / "recordings"


class Reading(NamedTuple):
    """What psboot makes of a site and of its jobs, each by its name."""

    site: Site
    limits: Limits
    resources: dict[str, JobResources]
    infos: dict[str, JobInfo | None]
    listed: dict[str, JobInfo | None]
    has_step: bool


def read(job_ids: Mapping[str, str]) -> Reading:
    site, listing = read_site(), QueueListing(None)
    jobs = {name: Job(job_id) for name, job_id in job_ids.items()}
    return Reading(
        site,
        read_accounting(site).limits(site, None, None, ["gpu"]),
        {name: parse_job_resources(job.describe("--details") or "") for name, job in jobs.items()},
        {name: job.info() for name, job in jobs.items()},
        {name: Job(job.id, listing=listing).info() for name, job in jobs.items()},
        jobs["whole"].has_step("0"),
    )
