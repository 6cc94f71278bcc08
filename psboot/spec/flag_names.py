"""Whose a flag is, when psboot and the trainer both have one of that name."""

from collections.abc import Collection, Mapping

from psboot.spec.options import Option

PREFIX = "psboot_"
# Commands have always had to avoid these names. Add none: any later one yields to the trainer's.
_FIRST_NAMES = frozenset(
    """
    account append_flags backend base_folder base_seed bind constraint cpus_per_node detach
    dry_run exclusive flag_modules framework gpu_log_interval gpus_per_worker grace gres
    hang_timeout host_suffix jemalloc jobs_per_gpu max_requeues max_restarts mem network_interface
    node_timeout num_nodes num_ps partition preload ps_port qos ready ready_timeout resume role
    run_name seed_stride slurm_arg snapshot stage stage_dir stop_signal sweep synchronous time
    warn_before worker_port_min workers_per_node
    """.split()  # noqa: SIM905
)


def spellings(options: Mapping[str, Option], theirs: Collection[str]) -> dict[str, Option]:
    """Return psboot's options by each name that reaches them, beside the trainer's flags."""
    later = {name: option for name, option in options.items() if name not in _FIRST_NAMES}
    found = {f"{PREFIX}{name}": option for name, option in later.items()}
    found |= {option.short: option for option in options.values() if option.short}
    found = {name: option for name, option in found.items() if name not in theirs}
    return found | {n: o for n, o in options.items() if n not in later or n not in theirs}
