"""Finding what still runs of a submission, without the help of its settings or its event log."""

import os
import shutil

from psboot.backends.local import local_agents
from psboot.base import procfs
from psboot.runs.folder import RunFolder
from psboot.slurm import site
from psboot.slurm.jobs import Claim, Job
from psboot.spec.submission import owner_of


def remnants(folder: RunFolder) -> tuple[list[procfs.ProcessId], Job | None]:
    """Return the agents on this machine and the job of a damaged run. Raises SlurmError."""
    submission = owner_of(folder.path)
    if submission is None:
        return [], None
    claim = Claim(submission, folder.name, os.stat(folder.meta).st_uid)
    has_slurm = shutil.which("squeue") and site.configuration(os.environ)
    return local_agents(submission), Job.find(claim) if has_slurm else None
