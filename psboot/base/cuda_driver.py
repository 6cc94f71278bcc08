"""Asks CUDA's driver about this process, if the process has loaded it. It never loads the driver."""

import ctypes
import os

_NOT_INITIALIZED = 3
# After these errors, such as an illegal address or a failed assert, all CUDA calls of a process fail.
_STICKY_ERRORS = frozenset({214, 220, 700, 702, 710, *range(714, 720)})


def is_initialised() -> bool:
    return _call("cuDeviceGetCount", ctypes.byref(ctypes.c_int())) not in (None, _NOT_INITIALIZED)


def is_broken() -> bool:
    """Tell whether a kernel has failed in such a way that only a new process can use the GPU."""
    return _call("cuStreamQuery", None) in _STICKY_ERRORS


def _call(function: str, argument: object) -> int | None:
    try:
        return int(getattr(ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD), function)(argument))
    except (OSError, AttributeError):
        return None
