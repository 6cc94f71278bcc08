"""Registers the `hydra.launcher` settings. Every Hydra app imports this, so it imports little."""

from dataclasses import field, make_dataclass
from typing import Any, Optional

from hydra.core.config_store import ConfigStore

from psboot.spec.options import options_of
from psboot.spec.run_options import Options

# The plugin sets these itself, or they have no meaning for Hydra's jobs.
_NOT_FOR_HYDRA = {
    *("run_name", "sweep", "dry_run", "resume", "role"),
    *("framework", "num_ps", "ps_port", "synchronous", "ready", "append_flags", "flag_modules"),
    *("ps_nodes", "ps_partition", "ps_command", "evaluator", "max_worker_restarts"),
    *("sweep_file", "workers_per_trial"),
}
_TYPES: dict[type, Any] = {list: list[str], object: Any}
_FIELDS: list[Any] = [
    (name, Optional[_TYPES.get(option.kind.given_as, option.kind.given_as)], None)  # noqa: UP045
    for name, option in options_of(Options).items()
    if name not in _NOT_FOR_HYDRA
]
# Each field is the psboot flag of that name. `flags` takes any flags, as typed.
PsbootLauncherConf = make_dataclass(
    "PsbootLauncherConf",
    [
        ("_target_", str, "hydra_plugins.psboot_launcher.launcher.PsbootLauncher"),
        *_FIELDS,
        ("flags", list[str], field(default_factory=list)),
    ],
)

ConfigStore.instance().store(
    group="hydra/launcher", name="psboot", node=PsbootLauncherConf, provider="psboot"
)
