"""`--after`: making a job wait for another run."""

import os

from msgspec.structs import replace

from psboot.base.errors import Refused
from psboot.base.linked_paths import absolute
from psboot.launcher.control.tracking import TrackedRun
from psboot.runs.folder import find_run
from psboot.slurm.user_options import cluster_asked_for, passed_on
from psboot.spec.settings import Predecessor, Settings


def waiting_for_predecessor(settings: Settings) -> Settings:
    """Return settings whose job starts once the `--after` run has succeeded. Raises Refused."""
    if not settings.after:
        return settings
    try:
        run = TrackedRun(find_run(absolute(settings.base_folder), settings.after))
    except Refused as error:
        raise Refused(f"--after: {error} To wait for no run, give --after=''.") from None
    name, view = run.folder.name, run.view
    if os.path.realpath(run.folder.path) == os.path.realpath(settings.run_dir):
        raise Refused("--after names this very run. Give another run, or another --run_name.")
    if view.state == "succeeded":
        return settings
    if not view.live:
        raise Refused(f"--after: {name} has already ended ({view.state}). Submit it again first.")
    if run.doubt:
        raise Refused(f"--after cannot wait for {name}: {run.doubt}.")
    if view.job is None or not run.settings.has_own_job:
        raise Refused(
            f"--after needs a run with a Slurm job of its own, and {name} has none. "
            f"Use `psboot wait {name} && psboot ...`."
        )
    if cluster_asked_for(settings) != cluster_asked_for(run.settings):
        raise Refused(f"--after cannot wait for {name}, which has another --clusters.")
    # A requeued job keeps its id, so the dependency survives requeues.
    user_dependency = passed_on(settings, "--dependency", "-d")
    if user_dependency and "?" in user_dependency:
        raise Refused(
            "--after cannot be combined with a --dependency that has `?`, since Slurm cannot mix "
            '"and" with "or". Leave one of them out.'
        )
    # srun exits non-zero after losing a node, even if the run succeeds, and so does each job of a
    # chain but the last. Then wait for any ending, and let the event log decide.
    is_chain = run.settings.max_jobs > 1 or bool(
        run.settings.predecessor and run.settings.predecessor.is_chain
    )
    exits_as_run_ends = not is_chain and (
        run.settings.detach or not run.settings.survives_node_loss
    )
    condition = f"{'afterok' if exits_as_run_ends else 'afterany'}:{':'.join(view.job_ids)}"
    dependency = ",".join(filter(None, (user_dependency, condition)))
    return replace(
        settings,
        predecessor=Predecessor(
            run.folder.path, run.settings.submission, not run.settings.detach, is_chain
        ),
        slurm_arg=(*settings.slurm_arg, f"--dependency={dependency}", "--kill-on-invalid-dep=yes"),
    )
