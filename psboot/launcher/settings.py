"""From what the user asked for to checked settings."""

import os
import sys

from msgspec.structs import replace

from psboot import reference
from psboot.backends.registry import BACKEND_CHOICES
from psboot.base.errors import Refused, suggestion
from psboot.base.linked_paths import absolute, as_user_has_it, current_folder
from psboot.launcher import checks
from psboot.launcher.invocation import SHARED, Invocation
from psboot.plan.command import CLUSTER_FLAGS
from psboot.plan.frameworks import FRAMEWORKS, SWEEP, framework_of
from psboot.plan.placeholders import names_in
from psboot.spec.arguments import Given
from psboot.spec.paths import RunPaths
from psboot.spec.settings import Settings
from psboot.spec.submission import new_submission
from psboot.spec.trainer_flags import Usage, own_names

# The options whose values are the names of things in higher layers than their own.
CHOICES = {"backend": BACKEND_CHOICES, "framework": tuple(FRAMEWORKS), "role": ("launcher", "node")}
# The reference trainer and sweeps lose nothing when they come back.
_RESUMABLE_REQUEUES = 3


def check_choices(own: Given) -> None:
    for name, choices in CHOICES.items():
        if name in own.assignments and own[name] not in choices:
            raise own.assignments[name].refusal(f"it takes one of <{'|'.join(choices)}>")


def settings_from(invocation: Invocation) -> Settings:
    """Check all that can be checked without asking Slurm."""
    own, is_reference = invocation.own, not invocation.command
    check_choices(own)
    if own["role"] == "node":
        raise Refused("--role node is what the launcher starts inside a job. Leave --role out.")
    paths = RunPaths(os.path.join(absolute(own["base_folder"]), checks.run_name(own["run_name"])))
    for path in (paths.path, paths.meta, paths.logs):
        checks.writable_folder(path)
    python, here = as_user_has_it(sys.executable), current_folder()
    by_name = sorted(invocation.trainer, key=lambda assignment: assignment.name)
    settings = Settings(
        **own.values,
        run_dir=paths.path,
        submission=new_submission(),
        use_gpus=own["gres"] != "none",
        python=python,
        work_dir=here,
        linked_folder="" if here == os.getcwd() else here,
        given=(*invocation.command, *(assignment.argument for assignment in by_name)),
        command=invocation.command or (python, "-m", reference.__name__),
        trainer_flags=tuple(assignment.argument for assignment in invocation.trainer),
    )
    _check_trainer(invocation, settings)
    _check_combinations(own, settings)
    framework = framework_of(settings)
    derived = {
        "max_requeues": _RESUMABLE_REQUEUES if is_reference or framework.driver.is_queued else 0,
        "preload": reference.PRELOAD if is_reference else (),
    }
    return replace(
        settings,
        **{name: value for name, value in derived.items() if name not in own.assignments},
        num_ps=settings.num_ps if framework.has_ps else 0,
        synchronous=_holds_chief(invocation, settings),
        stage=checks.stage(settings.stage),
    )


def _title(settings: Settings) -> str:
    return "a sweep" if framework_of(settings) is SWEEP else f"--framework={settings.framework}"


def _check_trainer(invocation: Invocation, settings: Settings) -> None:
    command, framework = invocation.command, framework_of(settings)
    is_told_its_place = framework.takes_cluster_flags and settings.append_flags
    if command:
        checks.command(command)
    elif not (is_told_its_place or framework.driver.is_queued):
        raise Refused(
            "the reference trainer runs under tf_ps with --append_flags. "
            "Give your own command after `--`."
        )
    else:
        checks.tensorflow_is_installed()
    defined, placed, swept = own_names(invocation.trainer_flags), names_in(command), []
    for axis in settings.sweep:
        if not command and (axis.name not in defined or axis.name in CLUSTER_FLAGS):
            near = suggestion(axis.name, set(defined) - set(CLUSTER_FLAGS)) or " See --help."
            raise Refused(f"--sweep: the reference trainer has no flag --{axis.name}.{near}")
        if f"sweep.{axis.name}" not in placed:
            swept += [(axis.name, value) for value in axis.values]
    in_command = (word.lstrip("-").partition("=")[0] for word in command if word.startswith("-"))
    set_later = [*CLUSTER_FLAGS, *in_command, *(axis.name for axis in settings.sweep)]
    usage = Usage(invocation.trainer, swept, defined if "flagfile" in set_later else set_later)
    invocation.trainer_flags.check(usage)


def _check_combinations(own: Given, settings: Settings) -> None:
    framework = framework_of(settings)
    for name in ("num_ps", "ps_port"):
        if own.on_command_line(name) and not framework.has_ps:
            raise Refused(f"{_title(settings)} has no parameter servers. Leave --{name} out.")
    if framework.driver.is_queued:
        if own.on_command_line("framework") and settings.framework != "plain":
            raise Refused("a sweep runs single-process trials. Leave --framework out.")
    elif own.on_command_line("jobs_per_gpu"):
        raise Refused("--jobs_per_gpu is for --sweep. To share GPUs, raise --workers_per_node.")
    if settings.gpus_per_worker is None and (settings.workers_per_node or 1) > 1:
        raise Refused("--gpus_per_worker=all is one worker a node. Leave --workers_per_node out.")
    if settings.after and not settings.detach:
        raise own.error("after", "--after waits in Slurm's queue, so it needs --detach.")


def _holds_chief(invocation: Invocation, settings: Settings) -> bool:
    framework = framework_of(settings)
    # Plain workers have no server to ask, but can say for themselves that they are ready.
    says_ready = framework is FRAMEWORKS["plain"] and settings.ready != "server"
    if not settings.synchronous or framework.can_hold_chief or says_ready:
        return settings.synchronous
    if SHARED in invocation.trainer_flags.by_name or not invocation.own.on_command_line(SHARED):
        return False
    raise Refused(
        f"{_title(settings)} has no chief for --synchronous to hold. Leave it out, or if it is the "
        "trainer's own flag, put it after `--`."
    )
