"""Whether this process can still be forked into tasks."""

import contextlib
import ctypes
import os
import re
import sys
import threading

_CUDA_ERROR_NOT_INITIALIZED = 3


def problem() -> str | None:
    if _driver_initialised() or _device_open() or _torch_initialised():
        return "importing the modules initialised CUDA, which does not survive a fork"
    if threading.active_count() > 1:
        return "importing the modules started a Python thread, which does not survive a fork"
    return None


def _driver_initialised() -> bool:
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
        result = driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int()))
    except (OSError, AttributeError):
        return False
    return bool(result != _CUDA_ERROR_NOT_INITIALIZED)


def _device_open() -> bool:
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if re.search(r"/nvidia(\d+|ctl|-uvm)$", os.readlink(f"/proc/self/fd/{descriptor}")):
                return True
    return False


def _torch_initialised() -> bool:
    cuda = sys.modules.get("torch.cuda")
    return cuda is not None and bool(cuda.is_initialized())
