"""Builds a run's `Settings` from the parsed command line, and checks them."""

import os
import sys

from msgspec.structs import replace

from psboot import reference
from psboot.backends.registry import BACKEND_CHOICES
from psboot.base import laptop
from psboot.base.errors import Refused, suggestion
from psboot.base.linked_paths import absolute, current_folder, nearest_existing, through_user_links
from psboot.launcher.checking import checks
from psboot.launcher.checking.combinations import check_combinations, title
from psboot.launcher.checking.invocation import SHARED, Invocation
from psboot.launcher.checking.unattended import imply_unattended
from psboot.plan.checkpoints import check_pattern
from psboot.plan.cluster_flags import MASTER, SPELLINGS, with_server
from psboot.plan.command import CLUSTER_FLAGS, placed_names
from psboot.plan.frameworks import FRAMEWORKS, framework_of, may_restart_alone
from psboot.plan.ray_cluster import ray_python
from psboot.plan.roles import WORKER
from psboot.runs.folder import RunFolder
from psboot.spec.arguments import Given
from psboot.spec.settings import Settings
from psboot.spec.submission import new_submission
from psboot.spec.trainer_flags import Usage, own_names
from psboot.spec.trial_file import TrialTable
from psboot.spec.value_types import as_settings

# These options' choices are defined in layers above `spec`, so `spec` cannot check them.
CHOICES = {
    "backend": BACKEND_CHOICES,
    "framework": tuple(FRAMEWORKS),
    "cluster_flags": tuple(SPELLINGS),
    "role": ("launcher", "node"),
}
# The default --max_requeues for the reference trainer and sweeps, which resume after a requeue.
_RESUMABLE_REQUEUES = 3
_TRIAL_IDENTITY = ("env", "setup", "container", "workers_per_trial")


def check_choices(given: Given) -> None:
    for name, choices in CHOICES.items():
        if name in given.assignments and given[name] not in choices:
            raise given.assignments[name].refusal(f"it takes one of <{'|'.join(choices)}>")


def settings_from(invocation: Invocation) -> Settings:
    """Return the run's settings, after every check that needs no Slurm. Raises Refused."""
    given, is_reference = invocation.own, not invocation.command
    check_choices(given)
    imply_unattended(given, is_reference=is_reference)
    _apply_ssh(given)
    if given["role"] == "node":
        raise Refused("--role node is what the launcher starts inside a job. Leave --role out.")
    paths = RunFolder(
        os.path.join(absolute(given["base_folder"]), checks.run_name(given["run_name"]))
    )
    if paths.exists():
        paths.require_mine("continue", "Choose another --run_name or --base_folder.")
    for path in (paths.path, paths.meta, paths.logs):
        checks.writable_folder(path)
    python, work_dir = through_user_links(sys.executable), current_folder()
    trainer_assignments = sorted(invocation.trainer, key=lambda assignment: assignment.name)
    settings = Settings(
        **as_settings(given.values),
        run_dir=paths.path,
        submission=new_submission(),
        use_gpus=given["gres"] != "none",
        has_cluster_trials=_has_cluster_trials(given),
        is_executor=invocation.is_executor,
        callers_script=invocation.callers_script,
        asked=tuple(given.assignments),
        login=os.uname().nodename,
        python=python,
        work_dir=work_dir,
        linked_folder="" if work_dir == os.getcwd() else nearest_existing(work_dir),
        given=(
            *invocation.command,
            *(assignment.argument for assignment in trainer_assignments),
            *_trial_identity_flags(given),
        ),
        command=invocation.command or (python, "-m", reference.__name__),
        trainer_flags=tuple(assignment.argument for assignment in invocation.trainer),
    )
    if settings.has_cluster_trials and invocation.command and not _names_a_cluster(given):
        settings = replace(settings, framework="plain")  # Only the evaluator is to join each trial.
    settings = replace(settings, cluster_flags=_cluster_flags(invocation, settings))
    _check_trainer(invocation, settings)
    settings = replace(settings, synchronous=_holds_chief(invocation, settings))
    check_combinations(given, settings)
    framework = framework_of(settings)
    checks.bash_lines("--setup", settings.setup)
    for flag, line in (("--on_end", settings.on_end), ("--on_alert", settings.on_alert)):
        checks.bash_lines(flag, [line] if line else ())
    check_pattern(settings)
    ps_nodes = settings.ps_nodes if framework.has_ps and not settings.trial_count else 0
    is_chain = settings.detach and not given.on_command_line("max_requeues")
    derived = {
        "max_requeues": _RESUMABLE_REQUEUES if is_reference or framework.driver.is_queued else 0,
        "preload": _default_preload(invocation),
        "node_timeout": settings.usual_node_timeout,
    }
    if framework.divides_nodes:
        settings = replace(settings, gpus_per_worker=None, workers_per_node=None, bind=False)
    return replace(
        settings,
        **{name: value for name, value in derived.items() if name not in given.assignments},
        num_ps=max(settings.num_ps, ps_nodes) if framework.has_ps else 0,
        ps_nodes=ps_nodes,
        max_jobs=settings.max_jobs if is_chain else 1,
        max_worker_restarts=settings.max_worker_restarts if may_restart_alone(settings) else 0,
        stage=checks.stage(settings.stage),
        container=checks.container(settings),
        container_mount=checks.container_mounts(settings),
        deadline_signal="" if "stop_signal" in given.assignments else framework.deadline_signal,
    )


def _apply_ssh(given: Given) -> None:
    """Set the options that a run from a laptop always has."""
    if given["ssh"] and given.on_command_line("ssh"):  # A right one would have led to the cluster.
        raise given.assignments["ssh"].refusal("it takes HOST:FOLDER")
    if laptop.served:
        given.values.setdefault("is_followed", not given["detach"])
        given.values |= {"detach": True, "snapshot": True}
        given.values |= {"ssh_host": laptop.served.host, "laptop_token": laptop.served.token}


def _names_a_cluster(given: Given) -> bool:
    is_typed = given.on_command_line("framework")
    is_plain = given["framework"] == "plain" and not given.on_command_line("workers_per_trial")
    return bool(given["workers_per_trial"] > 1 or (is_typed and not is_plain))


def _has_cluster_trials(given: Given) -> bool:
    is_sweep = given["sweep"] or given["sweep_file"]
    return bool(is_sweep and (given["evaluator"] or _names_a_cluster(given)))


def _default_preload(invocation: Invocation) -> tuple[str, ...]:
    if invocation.is_executor:
        return ("psboot.executor.worker",)
    return () if invocation.command else reference.PRELOAD


def _trial_identity_flags(given: Given) -> list[str]:
    """Return the flags that identify a trial, together with its command and its parameters."""
    names = _TRIAL_IDENTITY if given["sweep"] or given["sweep_file"] else ()
    return [f"--{name}={given[name]}" for name in names if name in given.assignments]


def has_same_trials(given: Given, settings: Settings, earlier: Settings) -> bool:
    """Tell whether two submissions run the same trials, though one has recorded fewer flags."""
    flags = _trial_identity_flags(given)
    command = settings.given[: len(settings.given) - len(flags)]
    return (
        earlier.given[: len(command)] == command
        and set(earlier.given[len(command) :]) <= set(flags)
        and all(getattr(settings, name) == getattr(earlier, name) for name in _TRIAL_IDENTITY)
    )


def _cluster_flags(invocation: Invocation, settings: Settings) -> str:
    """Check --cluster_flags. A site default that does not apply to this run is dropped."""
    given, spelling = invocation.own, settings.cluster_flags
    if not (framework_of(settings).takes_cluster_flags and invocation.command):
        if spelling != "task" and given.on_command_line("cluster_flags"):
            whose = title(settings) if invocation.command else "the reference trainer"
            raise Refused(
                f"--cluster_flags is for your own trainer under tf_ps, not for {whose}. Leave it out."
            )
        return "task"
    if spelling == MASTER:
        with_server(invocation.command, WORKER)
    return spelling


def _check_trainer(invocation: Invocation, settings: Settings) -> None:
    """Check the tasks' commands, the swept parameters and the values of the trainer's flags."""
    command, framework = invocation.command, framework_of(settings)
    gets_cluster_flags = framework.takes_cluster_flags and settings.append_flags
    for role in framework.roles:
        if role.command and not role.is_ranked:
            checks.command(role.command, settings)
    if command:
        checks.command(command, settings)
        if settings.framework == "ray" and framework.divides_nodes:
            checks.command([*ray_python(settings), "-m", "ray"], settings)
    elif settings.container:
        raise Refused("--container is for a trainer of your own. Give its command after `--`.")
    elif not (gets_cluster_flags or (settings.trial_count and not settings.has_cluster_trials)):
        raise Refused(
            "the reference trainer runs under tf_ps with --append_flags. "
            "Give your own command after `--`."
        )
    else:
        checks.tensorflow_is_installed()
    defined, placeholders, swept = own_names(invocation.trainer_flags), placed_names(settings), []
    table = settings.sweep_file or TrialTable((), ())
    columns = dict(zip(table.names, zip(*table.rows, strict=True), strict=True))
    for name, values in (*columns.items(), *((axis.name, axis.values) for axis in settings.sweep)):
        if not command and (name not in defined or name in CLUSTER_FLAGS):
            advice = suggestion(name, set(defined) - set(CLUSTER_FLAGS)) or " See --helpfull."
            flag = "--sweep_file" if name in columns else "--sweep"
            raise Refused(f"{flag}: the reference trainer has no flag --{name}.{advice}")
        if f"sweep.{name}" not in placeholders:
            swept += [(name, value) for value in dict.fromkeys(values) if value is not None]
    in_command = (word.lstrip("-").partition("=")[0] for word in command if word.startswith("-"))
    set_later = [
        *CLUSTER_FLAGS,
        *SPELLINGS[settings.cluster_flags],
        *in_command,
        *settings.swept_names,
    ]
    usage = Usage(invocation.trainer, swept, defined if "flagfile" in set_later else set_later)
    invocation.trainer_flags.check(usage)


def _holds_chief(invocation: Invocation, settings: Settings) -> bool:
    """Tell whether --synchronous applies, so that the chief starts once the others are ready."""
    framework = framework_of(settings)
    # Plain workers have no server to probe, but they can report that they are ready.
    reports_ready = (
        settings.framework == "plain"
        and (settings.has_cluster_trials or not framework.driver.is_queued)
        and settings.ready != "server"
    )
    if not settings.synchronous or framework.can_hold_chief or reports_ready:
        return settings.synchronous
    if SHARED in invocation.trainer_flags.by_name or not invocation.own.on_command_line(SHARED):
        return False
    raise Refused(
        f"{title(settings)} has no chief for --synchronous to hold. Leave it out, or if it is the "
        "trainer's own flag, put it after `--`."
    )
