"""Refuses combinations of flags that conflict or would have no effect."""

from psboot.base.errors import Refused, suggestion
from psboot.plan.frameworks import framework_of, may_restart_alone
from psboot.spec.arguments import Given
from psboot.spec.grid import MAX_TRIALS
from psboot.spec.settings import Settings
from psboot.spec.value_types import ALL_NODES

_PS_FLAGS = ("num_ps", "ps_port", "ps_nodes", "ps_partition", "ps_command")


def title(settings: Settings) -> str:
    """Return how error messages name this kind of run."""
    is_sweep = framework_of(settings).driver.is_queued
    return "a sweep" if is_sweep else f"--framework={settings.framework}"


def check_combinations(given: Given, settings: Settings) -> None:
    """Refuse typed flags that conflict. A site default that does not apply is dropped later."""
    if settings.trial_count:
        _check_sweep(given, settings)
    elif given.on_command_line("jobs_per_gpu") and not settings.is_executor:
        raise Refused("--jobs_per_gpu is for --sweep. To share GPUs, raise --workers_per_node.")
    elif given.on_command_line("workers_per_trial"):
        raise Refused(
            "--workers_per_trial is for --sweep or --sweep_file. Add one, or leave it out."
        )
    if given.on_command_line("container_mount") and not settings.container:
        raise Refused("--container_mount is for --container. Name the image too.")
    if settings.gpus_per_worker is None and (settings.workers_per_node or 1) > 1:
        raise Refused("--gpus_per_worker=all is one worker a node. Leave --workers_per_node out.")
    if settings.after and not settings.detach:
        raise given.error("after", "--after waits in Slurm's queue, so it needs --detach.")
    _check_roles(given, settings)
    _check_services(given, settings)
    _check_recovery(given, settings)


def _check_sweep(given: Given, settings: Settings) -> None:
    if framework_of(settings).divides_nodes:
        raise Refused(
            f"--framework={settings.framework} takes all nodes, so it cannot run a sweep's trials. "
            "Run the trials from its driver."
        )
    names = settings.swept_names
    if duplicates := [name for name in names if names.count(name) > 1]:
        raise Refused(f"--sweep and --sweep_file both name {duplicates[0]}. Leave it out of one.")
    if settings.trial_count > MAX_TRIALS:
        raise Refused(
            f"--sweep_file crossed with --sweep is {settings.trial_count:,} trials, above the "
            f"limit of {MAX_TRIALS:,}. Split it over several runs."
        )
    if given.on_command_line("ps_nodes") and settings.ps_nodes:
        raise Refused("a trial's ps runs beside its workers. Leave --ps_nodes out.")


def _check_roles(given: Given, settings: Settings) -> None:
    framework = framework_of(settings)
    for name in _PS_FLAGS:
        if given.on_command_line(name) and given[name] and not framework.has_ps:
            raise Refused(f"{title(settings)} has no parameter servers. Leave --{name} out.")
    counts = {
        "gpus_per_worker": settings.gpus_per_worker,
        "workers_per_node": settings.workers_per_node,
    }
    for name, count in counts.items():
        if framework.divides_nodes and given.on_command_line(name) and count:
            raise Refused(f"{title(settings)} divides the GPUs by itself. Leave --{name} out.")
    if given.on_command_line("ps_partition") and settings.ps_partition and not settings.ps_nodes:
        raise Refused("--ps_partition is where --ps_nodes come from. Add --ps_nodes 1.")
    if "num_ps" in given.assignments and framework.has_ps and settings.num_ps < settings.ps_nodes:
        raise Refused("--ps_nodes is more than --num_ps, so a node would sit idle. Raise --num_ps.")


def _check_services(given: Given, settings: Settings) -> None:
    names = [service.name for service in settings.service]
    for flag in filter(given.on_command_line, ("service_gpus", "service_ready")):
        for name in dict(given[flag]).keys() - names:
            advice = suggestion(name, names) or f" Add --service {name}=COMMAND."
            raise Refused(f"--{flag}: no service is called {name}.{advice}")
    if shared := [sidecar.name for sidecar in settings.sidecar if sidecar.name in names]:
        raise Refused(f"a service and a sidecar are both called {shared[0]}. Rename one.")


def _check_recovery(given: Given, settings: Settings) -> None:
    if given.on_command_line("max_jobs") and settings.max_jobs > 1:
        if given.on_command_line("max_requeues"):
            raise Refused(
                "--max_jobs already requeues where it cannot queue a next job. "
                "Leave --max_requeues out."
            )
        if not settings.detach:
            raise Refused("--max_jobs hands the run from job to job, so it needs --detach.")
    is_typed = given.on_command_line("max_worker_restarts")
    if is_typed and settings.max_worker_restarts and not may_restart_alone(settings):
        if framework_of(settings).driver.is_queued:
            why = "each trial of a sweep restarts alone anyway"
        else:
            mode = title(settings) if framework_of(settings).is_lockstep else "--synchronous"
            why = f"under {mode} all workers wait for the one that is gone"
        raise Refused(f"--max_worker_restarts cannot work: {why}. Use --max_restarts.")
    if settings.num_nodes != ALL_NODES and settings.fewest_nodes > settings.num_nodes:
        raise given.error(
            "min_nodes", f"--min_nodes is above --num_nodes, {settings.num_nodes}. Lower it."
        )
