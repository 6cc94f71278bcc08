"""Wraps a task's command in Apptainer or Singularity, for `--container`."""

from collections.abc import Iterable, Mapping, Sequence

from psboot.plan.tasks import Context
from psboot.spec.settings import Settings

RUNTIMES = ("apptainer", "singularity")


def contained(settings: Settings, context: Context, argv: Sequence[str]) -> list[str]:
    """Return the command that runs `argv` in the image, with psboot's folders mounted in place."""
    folders = (
        settings.snapshot_root,
        settings.work_dir,
        settings.run_dir,
        context.scratch_dir,
        context.stage_dir,
    )
    mounts = [mount_option(folder) for folder in dict.fromkeys(folders) if folder]
    mounts += [f"--bind={mount}" for mount in settings.container_mount]
    return [*context.runtime, *mounts, f"--pwd={settings.work_dir}", settings.container, *argv]


def mount_option(folder: str) -> str:
    # Unlike --bind, this can name a path with a comma or a colon.
    quoted = folder.replace('"', '""')
    return f'--mount=type=bind,"src={quoted}","dst={quoted}"'


def forced_in(runtime: str, env: Mapping[str, str], names: Iterable[str]) -> dict[str, str]:
    """Return variables that make `names` override the image's values, without shell expansion."""
    prefix = "SINGULARITY" if runtime.endswith("singularity") else "APPTAINER"
    return {f"{prefix}_NO_EVAL": "1"} | {f"{prefix}ENV_{name}": env[name] for name in names}
