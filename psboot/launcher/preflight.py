"""The last checks before a submission: the plan, the run's past, and Slurm's consent."""

import difflib
import os
import shlex
from collections.abc import Callable
from dataclasses import replace

from psboot.base.errors import UsageError
from psboot.base.text import counted
from psboot.cli.backend import Target
from psboot.launcher.remnants import remnants
from psboot.launcher.run import Run
from psboot.plan.layout import cluster_of, expected_reports, node_slots, place_tasks
from psboot.plan.sweep import trials_of
from psboot.plan.tasks import Cluster, Context
from psboot.runs.folder import DamagedRunError, RunFolder
from psboot.slurm import site
from psboot.slurm.commands import SlurmError, call
from psboot.slurm.request import Request, client_environment
from psboot.slurm.resources import Resources
from psboot.spec.settings import Settings


def expected_contexts(target: Target) -> list[Context]:
    """Return the tasks that the nodes would start first, if they are as expected."""
    settings = target.settings
    tasks = place_tasks(settings, expected_reports(settings, target.gpus))
    cluster = cluster_of(settings, tasks)
    if settings.sweep:
        cluster = Cluster({}, settings.num_nodes)
        tasks = [
            replace(slot, index=trial.number, rank=0, local_rank=0, parameters=trial.parameters)
            for slot, trial in zip(tasks, trials_of(settings, {}), strict=False)
        ]
    workers = [
        tuple(slot.gpus for slot in node_slots(settings, rank, gpus) if slot.role == "worker")
        for rank, gpus in enumerate(target.gpus)
    ]
    stage_dir = os.path.join(settings.stage_dir or "TEMP", "STAGE") if settings.stage else ""
    return [Context(task, cluster, 0, workers[task.node_rank], stage_dir, "TEMP") for task in tasks]


def check_can_continue(settings: Settings, *, resume: bool) -> Run | None:
    """Refuse a run that is live, or whose files are another command's. Returns its past."""
    folder = RunFolder(settings.run_dir)
    if not folder.exists():
        return None
    try:
        run = Run(folder)
    except DamagedRunError:
        _check_nothing_runs(settings, folder)
        if not resume and (_has_files(folder.train) or _has_files(folder.trials)):
            raise
        return None
    if run.view.live and not run.original:
        raise still_live(settings, f" ({run.doubt or run.view.state})")
    if _has_files(folder.train) and run.settings.given != settings.given and not resume:
        lines = difflib.ndiff(_shown(run.settings), _shown(settings))
        changes = "\n".join(f"  {line}" for line in lines if line[0] in "+-")
        raise UsageError(
            f"{folder.train} holds files from a different command:\n{changes}\n"
            "Add --resume to continue from them, or choose another --run_name."
        )

    return run


def _has_files(path: str) -> bool:
    return os.path.isdir(path) and bool(os.listdir(path))


def _check_nothing_runs(settings: Settings, folder: RunFolder) -> None:
    try:
        if any(remnants(folder)):
            raise still_live(settings)
    except SlurmError as error:
        raise UsageError(f"Slurm does not answer: {error}. Try again later.") from None


def _shown(settings: Settings) -> list[str]:
    return [shlex.quote(word) for word in settings.given]


def still_live(settings: Settings, detail: str = "") -> UsageError:
    return UsageError(
        f"the run {settings.run_name} is still live{detail}. Choose another --run_name, or stop "
        f"it with `psboot cancel {shlex.quote(settings.run_name)}`."
    )


def granted_request(target: Target, build: Callable[[Resources], Request]) -> Request:
    """Return the request, once Slurm has said that it could grant it some day."""
    request, resources = build(target.resources), target.resources
    if target.settings.in_allocation:
        return request  # A test would be of a new job.
    refusal = _refusal(request)
    if refusal and target.whole_nodes:
        try:
            usable = site.usable_cpus(target.whole_nodes)
        except SlurmError:
            usable = None
        if usable and usable != resources.cpus_per_node:
            request = build(replace(resources, cpus_per_node=usable))
            refusal = _refusal(request)
    if refusal:
        gres = f" with {resources.gres} each" if resources.gres not in (None, "none") else ""
        raise UsageError(
            f"Slurm will not grant {counted(target.settings.num_nodes, 'node')}{gres}: {refusal}. "
            "Compare --num_nodes, --gres, --partition and the other Slurm options with `sinfo -Nl`."
        )
    return request


def _refusal(request: Request) -> str | None:
    try:
        call(request.test_only(), client_environment(os.environ, new_job=True), request.script)
    except SlurmError as error:
        # Nodes that are down or reserved come back, so that job may wait for them.
        if "Required node not available" not in str(error):
            return str(error)
    return None
