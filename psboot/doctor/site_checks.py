"""Describes the Slurm site, its limits, and what psboot would request there."""

import shlex
from collections.abc import Iterator

from psboot.backends.backend import Target
from psboot.backends.continuation_check import try_with_held_job
from psboot.base.text import counted, duration, listed
from psboot.doctor.findings import Finding
from psboot.slurm.commands import SlurmError
from psboot.slurm.gres import gpu_types
from psboot.slurm.job_plan import JobPlan
from psboot.slurm.request import job_options
from psboot.slurm.site import Site

_UNSHOWN_OPTIONS = ("--job-name", "--comment", "--ntasks", "--chdir")
_PARTITION_LIMITS = ("MaxCPUsPerNode", "MaxMemPerCPU", "MaxMemPerNode", "MaxNodes")


def check_site(target: Target) -> Iterator[Finding]:
    site, settings = target.site, JobPlan.of(target.settings)
    if settings.on_one_host:
        return
    version = site.config.get("SLURM_VERSION", "of unknown version")
    yield Finding("ok", "site", "; ".join([f"{site.name}, Slurm {version}", *_describe_site(site)]))
    for name in target.partitions:
        yield Finding("ok", f"partition {name}", "; ".join(_describe_partition(site, name)))
    yield from _check_accounting(target)
    if not settings.has_own_job:
        options = [f"--nodes={settings.num_nodes}", *target.step_options]
        yield Finding("ok", "request", f"a step with {shlex.join(options)}")
        return
    options = [word for word in job_options(settings) if not word.startswith(_UNSHOWN_OPTIONS)]
    yield Finding("ok", "request", shlex.join(options))
    yield _check_long_runs(target)


def _check_long_runs(target: Target) -> Finding:
    """Check whether a detached run can continue after its first job."""
    try:
        no_requeue, no_successor = try_with_held_job(JobPlan.of(target.settings), target.site)
    except SlurmError as error:
        return Finding("warn", "long runs", f"a held test job was refused: {error}")
    if no_requeue and no_successor:
        text = f"neither --max_jobs nor --max_requeues can work: {no_requeue}, and {no_successor}"
        return Finding("warn", "long runs", text, "Run the same command again after each job.")
    if no_requeue:
        return Finding(
            "warn", "long runs", f"--max_requeues cannot work: {no_requeue}", "Use --max_jobs."
        )
    by_requeue = f"; --max_jobs will requeue, since {no_successor}" if no_successor else ""
    return Finding("ok", "long runs", f"--max_jobs and --max_requeues both work{by_requeue}")


def flag_file_lines(target: Target) -> list[str]:
    """Return flag file lines for the site's settings that are worth keeping between runs."""
    settings = JobPlan.of(target.settings)
    values = {
        name: getattr(settings, name)
        for name in ("partition", "account", "qos", "constraint", "host_suffix")
    }
    values["gres"] = None if settings.takes_all_gpus else settings.gres
    values["control_ports"] = settings.control_ports and "-".join(map(str, settings.control_ports))
    lines = [f"--{name}={value}" for name, value in values.items() if value]
    lines += [f"--srun_arg={word}" for word in settings.srun_arg if settings.has_own_job]
    # Other settings are left out, because psboot works them out again for each run.
    return [] if settings.on_one_host else lines or ["# The defaults suit this site."]


def _describe_site(site: Site) -> Iterator[str]:
    if site.lists_no_gpus:
        yield "no GPU GRES, so whole nodes come with their cards"
    elif not site.kinds:
        yield "nodes are hidden, so Slurm's answers decide"
    if site.has_submit_filter:
        yield "a submit filter may change or refuse requests"
    if "send_user_signal" in "".join(
        site.config.get(k, "") for k in ("PreemptParameters", "SlurmctldParameters")
    ):
        yield "preemption is announced, and its grace time is used to save"
    if "cgroup" not in site.config.get("ProctrackType", "cgroup"):
        yield "Slurm's signals reach every process"


def _describe_partition(site: Site, name: str) -> Iterator[str]:
    shapes: dict[str, int] = {}
    for kind in site.kinds_in([name]):
        types = f" ({', '.join(sorted(found))})" if (found := gpu_types(kind.gres)) else ""
        shape = f"{counted(kind.gpus, 'GPU')}{types} and {counted(kind.cpus, 'CPU')}"
        shapes[shape] = shapes.get(shape, 0) + kind.count
    yield (
        listed((f"{counted(n, 'node')} of {shape}" for shape, n in shapes.items()), 4)
        or "not shown"
    )
    for key in _PARTITION_LIMITS:
        if cap := site.tightest([name], key):
            yield f"{key}={cap}"
    if seconds := site.tightest([name], "MaxTime"):
        yield f"at most {duration(seconds)}"
    if (defaults := site.partitions.get(name, {}).get("JobDefaults", "(null)")) != "(null)":
        yield defaults


def _check_accounting(target: Target) -> Iterator[Finding]:
    """Show the user's accounts, and the limits of each QOS that they may use."""
    accounting, site = target.accounting, target.site
    if site.enforces_limits and not accounting.associations and target.settings.has_own_job:
        yield Finding("ok", "limits", "they cannot be read here, so Slurm's answers decide")
    for association in accounting.associations:
        names = (
            f"{name} (default)" if name == association.default_qos else name
            for name in association.allowed_qos
        )
        traits = [
            *(["your default"] if association.is_default else []),
            *([f"in partition {association.partition}"] if association.partition else []),
            f"QOS: {', '.join(names) or 'unknown, as sacctmgr does not answer'}",
            *map(str, association.limits),
        ]
        yield Finding("ok", f"account {association.account}", "; ".join(traits))
    allowed = [name for association in accounting.associations for name in association.allowed_qos]
    partition_qos = [site.partitions.get(name, {}).get("QoS", "") for name in target.partitions]
    for name in dict.fromkeys([*(allowed or accounting.qos), *partition_qos]):
        if qos := accounting.qos.get(name):
            limits = [*qos.limits, *qos.limits_by_account[""]]
            words = (str(limit).removeprefix(f"{limit.holder} allows ") for limit in limits)
            text = "; ".join(words) or "no limit on size or time"
            if qos.is_relative:
                text += "; but for time, these numbers are percentages (Relative)"
            if qos.limit_factor:
                text += f"; it multiplies your account's limits by {qos.limit_factor:g}"
            yield Finding("ok", f"QOS {name}", text)
