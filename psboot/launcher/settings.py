"""From the flags to checked settings."""

import os
import sys

from absl import flags

from psboot import reference
from psboot.base.errors import UsageError, suggestion
from psboot.cli import trainer_flags
from psboot.cli.invocation import Invocation
from psboot.launcher import checks
from psboot.plan.command import CLUSTER_FLAGS
from psboot.plan.frameworks import FRAMEWORKS
from psboot.plan.placeholders import names_in
from psboot.plan.sweep import parse_axes
from psboot.runs.folder import RunFolder
from psboot.runs.ownership import new_submission
from psboot.spec.arguments import Given
from psboot.spec.settings import Axis, Settings

_AS_GIVEN = (
    *("detach", "append_flags", "framework", "num_nodes", "workers_per_node", "ps_port"),
    *("worker_port_min", "ready_timeout", "gpu_log_interval", "max_restarts", "grace"),
    *("warn_before", "node_timeout", "bind", "jemalloc", "base_seed", "seed_stride"),
    "jobs_per_gpu",
)
# The reference trainer and sweeps lose nothing when they come back.
_RESUMABLE_REQUEUES = 3


def settings_from(invocation: Invocation) -> Settings:
    """Check all that can be checked without asking Slurm."""
    own, is_reference = invocation.own, not invocation.command
    name = checks.run_name(own["run_name"])
    run_dir = os.path.join(checks.absolute(own["base_folder"]), name)
    folder = RunFolder(run_dir)
    for path in (run_dir, folder.meta, folder.logs):
        checks.writable_folder(path)
    sweep = parse_axes(own["sweep"])
    _check_trainer(invocation, sweep)
    has_ps = FRAMEWORKS[own["framework"]].has_ps and not sweep
    _check_combinations(own, has_ps=has_ps)
    requeues = own["max_requeues"]
    if requeues is None:
        requeues = _RESUMABLE_REQUEUES if is_reference or sweep else 0
    preload = own["preload"]
    if preload is None:
        preload = reference.PRELOAD if is_reference else ()
    by_name = sorted(invocation.trainer, key=lambda assignment: assignment.name)
    return Settings(
        **{flag: own[flag] for flag in _AS_GIVEN},
        run_name=name,
        run_dir=run_dir,
        submission=new_submission(),
        use_gpus=own["gres"] != "none",
        python=sys.executable,
        work_dir=os.getcwd(),
        given=(*invocation.command, *(assignment.argument for assignment in by_name)),
        command=invocation.command or (sys.executable, "-m", reference.__name__),
        trainer_flags=tuple(assignment.argument for assignment in invocation.trainer),
        num_ps=own["num_ps"] if has_ps else 0,
        gpus_per_worker=checks.gpus_per_worker(own["gpus_per_worker"]),
        host_suffix=own["host_suffix"] or "",
        network_interface=own["network_interface"] or "",
        synchronous=_holds_chief(own),
        ready=checks.ready(own["ready"]),
        max_requeues=requeues,
        stop_signal=checks.stop_signal(own["stop_signal"]),
        hang_timeout=own["hang_timeout"] or None,
        stage=checks.stage(own["stage"]),
        stage_dir=checks.absolute(own["stage_dir"]) if own["stage_dir"] else "",
        preload=checks.preload(preload),
        sweep=sweep,
    )


def _check_trainer(invocation: Invocation, sweep: tuple[Axis, ...]) -> None:
    own, command = invocation.own, invocation.command
    if command:
        checks.command(command)
    elif not sweep and (own["framework"] != "tf_ps" or not own["append_flags"]):
        raise UsageError(
            "the reference trainer runs under tf_ps with --append_flags. "
            "Give your own command after `--`."
        )
    else:
        checks.tensorflow_is_installed()
    defined, placed = trainer_flags.defined(), names_in(command)
    for axis in sweep:
        if not command and (axis.name not in defined or axis.name in CLUSTER_FLAGS):
            near = suggestion(axis.name, set(defined) - set(CLUSTER_FLAGS)) or " See --help."
            raise UsageError(f"--sweep: the reference trainer has no flag --{axis.name}.{near}")
        for value in axis.values if f"sweep.{axis.name}" not in placed else ():
            trainer_flags.check_value(axis.name, value)
    in_command = (word.lstrip("-").partition("=")[0] for word in command if word.startswith("-"))
    set_later = {*CLUSTER_FLAGS, *in_command, *(axis.name for axis in sweep)}
    trainer_flags.check(invocation.trainer, defined if "flagfile" in set_later else set_later)


def _check_combinations(own: Given, *, has_ps: bool) -> None:
    what = "a sweep" if own["sweep"] else f"--framework={own['framework']}"
    for name in ("num_ps", "ps_port"):
        if own.on_command_line(name) and not has_ps:
            raise own.error(name, f"{what} has no parameter servers. Leave --{name} out.")
    if own["sweep"] and own.on_command_line("framework") and own["framework"] != "plain":
        raise UsageError("a sweep runs single-process trials. Leave --framework out.")
    if own.on_command_line("jobs_per_gpu") and not own["sweep"]:
        raise UsageError("--jobs_per_gpu is for --sweep. To share GPUs, raise --workers_per_node.")
    if own["gpus_per_worker"] == "all" and (own["workers_per_node"] or 1) > 1:
        raise UsageError(
            "--gpus_per_worker=all is one worker a node. Leave --workers_per_node out."
        )


def _holds_chief(own: Given) -> bool:
    if not own["synchronous"]:
        return False
    # Plain workers have no server to ask, but can say for themselves that they are ready.
    says_ready = own["framework"] == "plain" and own["ready"] != "server"
    if not own["sweep"] and (FRAMEWORKS[own["framework"]].can_hold_chief or says_ready):
        return True
    if "synchronous" in flags.FLAGS or not own.on_command_line("synchronous"):
        return False
    what = "a sweep" if own["sweep"] else f"--framework={own['framework']}"
    raise UsageError(
        f"{what} has no chief for --synchronous to hold. Leave it out, or if it is the "
        "trainer's own flag, put it after `--`."
    )
