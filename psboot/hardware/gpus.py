"""Reads the health, use and CPU affinity of NVIDIA GPUs through NVML."""

import functools
import os
import re
from typing import Any

from psboot.base.text import counted
from psboot.plan.tasks import is_mig

_MASK_WORDS = 64
# NVML constants, given by value because older pynvml releases lack their names.
_RECOVERY_ACTION, _GPU_IS_LOST, _RESET_REQUIRED = 230, 15, 16
_UNCORRECTED, _SINCE_THE_DRIVER_LOADED = 1, 0
_MEMORY_VERSION_2 = 0x02000028
_ADDRESS_TRANSLATION = 2
# The chips whose GPU shares its memory with the CPU. Older drivers do not say so themselves.
_UNIFIED_NAMES = r"\bG[BH][0-9]{2,3}\b"
_RESET, _REBOOT = "asks for a reset", "asks for a reboot of its node"
_FATAL_ACTIONS = {1: _RESET, 2: _REBOOT, 4: _RESET, 6: _RESET, 7: _REBOOT}


def nvidia_count() -> int | None:
    """Return how many cards NVIDIA's driver has, or None if it cannot be asked."""
    count: int | None = _call_nvml("nvmlDeviceGetCount")
    return count


def nvidia_devices() -> list[str] | None:
    """Return CUDA's name for each GPU as Slurm counts them: a whole card, or a MIG instance."""
    if (count := nvidia_count()) is None:
        return None
    devices: list[str] = []
    for index in range(count):
        card = _call_nvml("nvmlDeviceGetHandleByIndex", index)
        if not (_call_nvml("nvmlDeviceGetMigMode", card) or [0])[0]:
            # Beside MIG instances, a card's number is no longer its place in the list.
            devices.append(str(index) if index == len(devices) else _uuid(card) or str(index))
            continue
        for place in range(_call_nvml("nvmlDeviceGetMaxMigDeviceCount", card) or 0):
            if instance := _call_nvml("nvmlDeviceGetMigDeviceHandleByIndex", card, place):
                uuid = _uuid(instance) or ""
                devices.append(uuid if is_mig(uuid) else str(len(devices)))
    return devices


def _uuid(handle: object) -> str | None:
    uuid = _call_nvml("nvmlDeviceGetUUID", handle)
    return os.fsdecode(uuid) if uuid else None


@functools.cache
def _nvml() -> Any:
    import pynvml  # Not imported on nodes without GPUs.

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None
    return pynvml


def _nvml_error(function: str, argument: object) -> int:
    """Call NVML and return its error code, or 0 if the call succeeded or could not be made."""
    nvml = _nvml()
    if nvml is None or argument is None:
        return 0
    try:
        getattr(nvml, function)(argument)
    except nvml.NVMLError as error:
        return int(error.value)
    return 0


def _call_nvml(function: str, *arguments: object) -> Any:
    """Call NVML. No driver, no support, no permission and a lost card all give None."""
    nvml = _nvml()
    if nvml is None or any(argument is None for argument in arguments):
        return None
    try:
        return getattr(nvml, function)(*arguments)
    except (nvml.NVMLError, AttributeError):  # Each release of pynvml lacks some functions.
        return None


class Card:
    """One GPU, named by its entry in CUDA_VISIBLE_DEVICES. Only NVIDIA's GPUs have readings."""

    def __init__(self, entry: str, *, is_nvidia: bool = True) -> None:
        self.entry, self._is_nvidia = entry, is_nvidia
        self.uuid = _uuid_of(entry) if is_nvidia else None
        self._handle = _call_nvml("nvmlDeviceGetHandleByUUID", self.uuid)

    def answers(self) -> bool:
        """Tell whether the driver knows the card. With unified memory, it may report no total."""
        return (
            self._memory() is not None or _call_nvml("nvmlDeviceGetName", self._handle) is not None
        )

    def is_lost(self) -> bool:
        """Tell whether the driver says that the card has fallen off the bus."""
        return self._error() == _GPU_IS_LOST

    def fault(self) -> str | None:
        """Return why the card must not be used, or None. A card with no readings is healthy."""
        faults = {_GPU_IS_LOST: "is lost", _RESET_REQUIRED: _RESET}
        return faults.get(self._error()) or _FATAL_ACTIONS.get(self._recovery_action())

    def warning_signs(self) -> list[str]:
        """Describe the problems that deserve a warning but leave the card usable."""
        ecc = _call_nvml(
            "nvmlDeviceGetTotalEccErrors", self._handle, _UNCORRECTED, _SINCE_THE_DRIVER_LOADED
        )
        _, _, is_pending, has_failed = (
            _call_nvml("nvmlDeviceGetRemappedRows", self._handle) or (0,) * 4
        )
        signs = {
            f"has had {counted(ecc or 0, 'uncorrectable ECC error')}": ecc,
            "has memory rows that wait to be remapped": is_pending,
            "has failed to remap a memory row": has_failed,
            "has a fault in its links to other cards": self._recovery_action(),
        }
        return [sign for sign, applies in signs.items() if applies]

    def holders(self) -> dict[int, int]:
        """Return the bytes of GPU memory that each process holds, by pid."""
        processes = _call_nvml("nvmlDeviceGetComputeRunningProcesses", self._handle) or ()
        return {process.pid: process.usedGpuMemory or 0 for process in processes}

    @functools.cached_property
    def has_unified_memory(self) -> bool:
        """Tell whether the system uses its memory too, which then need not fall as a task ends."""
        name = os.fsdecode(_call_nvml("nvmlDeviceGetName", self._handle) or "")
        mode = _call_nvml("nvmlDeviceGetAddressingMode", self._handle)
        return mode == _ADDRESS_TRANSLATION or bool(re.search(_UNIFIED_NAMES, name))

    def memory_used(self) -> int:
        return int(getattr(self._memory(), "used", 0))

    def _memory(self) -> Any:
        # Only the later version leaves out what the driver reserves for itself, as nvidia-smi does.
        later = _call_nvml("nvmlDeviceGetMemoryInfo", self._handle, _MEMORY_VERSION_2)
        return later or _call_nvml("nvmlDeviceGetMemoryInfo", self._handle)

    def _error(self) -> int:
        if self._handle or not self._is_nvidia:
            return _nvml_error("nvmlDeviceGetMemoryInfo", self._handle)
        if self.entry.isdecimal():
            return _nvml_error("nvmlDeviceGetHandleByIndex", int(self.entry))
        return _nvml_error("nvmlDeviceGetHandleByUUID", self.entry)

    def _recovery_action(self) -> int:
        fields = _call_nvml("nvmlDeviceGetFieldValues", self._handle, [_RECOVERY_ACTION])
        return int(fields[0].value.uiVal) if fields and not fields[0].nvmlReturn else 0

    def cpus(self) -> frozenset[int]:
        """Return the CPUs that are close to the card."""
        words = _call_nvml("nvmlDeviceGetCpuAffinity", self._handle, _MASK_WORDS) or ()
        bits = ((index, word, bit) for index, word in enumerate(words) if word for bit in range(64))
        return (
            frozenset(index * 64 + bit for index, word, bit in bits if word >> bit & 1)
            or self._cpus_from_sysfs()
        )

    def _cpus_from_sysfs(self) -> frozenset[int]:
        bus = getattr(_call_nvml("nvmlDeviceGetPciInfo", self._handle), "busId", None)
        # NVML pads the PCI domain to 8 digits, sysfs to 4.
        device = os.fsdecode(bus or "").lower()[-12:]
        return read_cpu_list(f"/sys/bus/pci/devices/{device}/local_cpulist")

    def read(self) -> dict[str, Any]:
        """Return percent, bytes, watts and degrees Celsius, each None where the driver has none."""
        memory = self._memory()
        milliwatts = _call_nvml("nvmlDeviceGetPowerUsage", self._handle)
        return {
            "utilization": getattr(
                _call_nvml("nvmlDeviceGetUtilizationRates", self._handle), "gpu", None
            ),
            "memory_used": getattr(memory, "used", None),
            "memory_total": getattr(memory, "total", None),
            "power": None if milliwatts is None else milliwatts / 1000,
            "temperature": _call_nvml("nvmlDeviceGetTemperature", self._handle, 0),
            "lost": memory is None and self.is_lost(),
        }


def _uuid_of(entry: str) -> str | None:
    def uuid_at(index: int) -> str | None:
        return _uuid(_call_nvml("nvmlDeviceGetHandleByIndex", index))

    if entry.isdecimal():
        return uuid_at(int(entry))
    # CUDA accepts the beginning of a UUID.
    known = filter(None, map(uuid_at, range(_call_nvml("nvmlDeviceGetCount") or 0)))
    return next((uuid for uuid in known if uuid.startswith(entry)), entry)


def read_cpu_list(path: str) -> frozenset[int]:
    """Read a sysfs CPU list such as `0-3,8`. A missing file gives an empty set."""
    try:
        with open(path, encoding="ascii") as file:
            spans = [span.split("-") for span in file.read().strip().split(",") if span]
    except OSError:
        return frozenset()
    return frozenset(cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1))
