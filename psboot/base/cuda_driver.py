"""Asks CUDA's driver about this process, if the process has loaded it. It never loads the driver."""

import ctypes
import functools
import os

_NOT_INITIALIZED = 3
# After these errors, such as an illegal address or a failed assert, all CUDA calls of a process fail.
_STICKY_ERRORS = frozenset({214, 220, 226, 700, 702, 710, *range(714, 720), 721})
# PyDLL keeps the interpreter's lock, which a thread that loads a library may hold too.
_LIBC = ctypes.PyDLL(None)
# The place of dlpi_adds in the linker's struct dl_phdr_info.
_LOADS_FIELD = 4
_Visitor = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.POINTER(ctypes.c_uint64), ctypes.c_size_t, ctypes.c_void_p
)


def is_initialised() -> bool:
    return _call("cuDeviceGetCount", ctypes.byref(ctypes.c_int())) not in (None, _NOT_INITIALIZED)


def is_broken() -> bool:
    """Tell whether a kernel has failed in such a way that only a new process can use the GPU."""
    return _call("cuStreamQuery", None) in _STICKY_ERRORS


def _call(function: str, argument: object) -> int | None:
    driver = _driver_after(_count_loads())
    return int(getattr(driver, function)(argument)) if hasattr(driver, function) else None


@functools.lru_cache(maxsize=1)
def _driver_after(_loads: int) -> ctypes.CDLL | None:
    """Look for the driver again only after a library has been loaded, since that searches the disk."""
    try:
        return ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return None


def _count_loads() -> int:
    """Return how often this process has loaded a library, as the dynamic linker counts."""
    return int(_LIBC.dl_iterate_phdr(_Visitor(_read_loads), None))


def _read_loads(library: "ctypes.Array[ctypes.c_uint64]", _size: int, _data: None) -> int:
    return int(library[_LOADS_FIELD])
