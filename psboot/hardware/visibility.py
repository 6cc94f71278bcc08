"""Finds an agent's GPUs, and sets each vendor's variables so that a task sees only its GPUs."""

import itertools
import os
from collections.abc import Mapping
from typing import NamedTuple

from psboot.hardware.gpus import nvidia_count, nvidia_devices

CUDA = "CUDA_VISIBLE_DEVICES"
# AMD's and Intel's variables. By default Slurm sets every vendor's variable at once.
_OTHER_VENDOR_VARIABLES = ("ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK")
# ROCm applies these and CUDA_VISIBLE_DEVICES after ROCR_VISIBLE_DEVICES, numbering from 0 again.
_ROCM_RELATIVE_VARIABLES = ("HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
_NO_GPU = ("", "-1", "NoDevFiles")


class Visible(NamedTuple):
    """The GPUs of one agent."""

    entries: tuple[str, ...]
    # The variables that select these GPUs. Empty for NVIDIA's GPUs.
    other_variables: tuple[str, ...] = ()
    # The number of GPUs that Slurm has granted but the driver does not list.
    missing: int = 0

    def pinned(self, env: Mapping[str, str]) -> dict[str, str]:
        """Translate a task's CUDA_VISIBLE_DEVICES into the variables of this node's GPU vendor."""
        if not self.other_variables:
            return dict(env)
        renumbered = ",".join(map(str, range(len(entries_of(env[CUDA])))))
        relative_variables = (CUDA, *(name for name in _ROCM_RELATIVE_VARIABLES if name in env))
        # Without HIP's variable Ray refuses ROCm's, and PyTorch counts an empty one as a card.
        if "ROCR_VISIBLE_DEVICES" in self.other_variables:
            relative_variables += ("HIP_VISIBLE_DEVICES",)
        return {
            **env,
            **dict.fromkeys(self.other_variables, env[CUDA]),
            **dict.fromkeys(relative_variables, renumbered),
        }


def entries_of(visible: str) -> tuple[str, ...]:
    """Split a *_VISIBLE_DEVICES value. Like CUDA, stop at the first entry that names no GPU."""
    entries = (entry.strip() for entry in visible.split(","))
    return tuple(itertools.takewhile(lambda entry: entry not in _NO_GPU, entries))


def granted(environ: Mapping[str, str], *, owns_unlisted: bool = False) -> Visible:
    """Return the GPUs that Slurm has given this process. Blocks on the driver."""
    other_variables = tuple(
        name for name in _OTHER_VENDOR_VARIABLES if entries_of(environ.get(name, ""))
    )
    entries = entries_of(environ.get(CUDA, ""))
    if other_variables and not (
        entries and (nvidia_count() or os.path.exists("/proc/driver/nvidia"))
    ):
        return Visible(entries_of(environ[other_variables[0]]), other_variables)
    if not entries:
        return Visible(tuple(nvidia_devices() or ()) if owns_unlisted else ())
    if (devices := nvidia_devices()) is None:
        return Visible(entries)
    # CUDA finds a MIG instance only by its UUID, though Slurm may give it a number.
    named = [e for e in entries if not e.isdecimal() or int(e) < len(devices)]
    present = tuple(devices[int(entry)] if entry.isdecimal() else entry for entry in named)
    return Visible(present, missing=len(entries) - len(present))


def machine_variable(environ: Mapping[str, str]) -> str:
    """Return the variable through which the local backend finds and divides GPUs."""
    return next((name for name in (CUDA, *_OTHER_VENDOR_VARIABLES) if name in environ), CUDA)


def machine_gpus(environ: Mapping[str, str]) -> tuple[str, ...]:
    """Return the GPUs that the local backend may use."""
    if (name := machine_variable(environ)) in environ:
        return entries_of(environ[name])
    return tuple(nvidia_devices() or ())


def of_local_node(environ: Mapping[str, str]) -> Visible:
    name = machine_variable(environ)
    return Visible(machine_gpus(environ), () if name == CUDA else (name,))
