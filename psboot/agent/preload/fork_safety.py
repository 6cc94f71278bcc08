"""Finds out whether this process, with what it has imported, can be forked into tasks."""

import contextlib
import ctypes
import os
import re
import signal
import sys
import threading
from collections.abc import Mapping

from psboot.base import cuda_driver

# A process has one of these open once it has started CUDA or ROCm.
_GPU_DEVICE = r"/(nvidia(\d+|ctl|-uvm)|kfd)$"
_SHAREABLE_FILES = ("/dev/null", "/dev/urandom")
# The allocator in PyArrow has this thread, and does without it after a fork.
_HARMLESS_THREAD = "jemalloc_bg_thd"
# Each driver's library, its call that starts it, and its call that counts the visible cards.
_CUDA = ("libcuda.so.1", "cuInit", "cuDeviceGetCount")
_ROCM = ("libamdhip64.so", "hipInit", "hipGetDeviceCount")
_PROBE_SECONDS = 60


class ForkSafety:
    """Compares the process with how it was when this was made. Each check returns what is wrong."""

    def __init__(self) -> None:
        self._files, self._threads = _open_files(), set(os.listdir("/proc/self/task"))

    def why_fork_would_fail(self) -> str | None:
        cuda = sys.modules.get("torch.cuda")
        has_device = any(re.search(_GPU_DEVICE, path) for _, path in _open_files())
        if cuda_driver.is_initialised() or has_device or (cuda and cuda.is_initialized()):
            return "initialised CUDA or ROCm, which does not survive a fork"
        if threading.active_count() > 1:
            return "started a Python thread, which does not survive a fork"
        return None

    def shared_file(self) -> str | None:
        paths = {path for _, path in _open_files() - self._files}.difference(_SHAREABLE_FILES)
        return f"left {min(paths)} open, which the tasks would share" if paths else None

    def lost_thread(self) -> str | None:
        """Call this after a fork, for which OpenBLAS ends its own threads."""
        for thread in set(os.listdir("/proc/self/task")) - self._threads:
            with contextlib.suppress(OSError), open(f"/proc/self/task/{thread}/comm", "rb") as file:
                if (name := os.fsdecode(file.read()).strip()) != _HARMLESS_THREAD:
                    return f"the imports started the thread {name}, which the tasks would lack"
        return None


def try_fork(one_card: Mapping[str, str]) -> str | None:
    """Fork a child that starts the driver under these variables, if there are any."""
    if (child := os.fork()) == 0:
        try:
            signal.alarm(_PROBE_SECONDS)
            os.environ.update(one_card)
            driver = _ROCM if "ROCR_VISIBLE_DEVICES" in one_card else _CUDA
            os._exit(0 if not one_card or _sees_one_card(*driver) else 1)
        finally:
            os._exit(1)
    if os.waitpid(child, 0)[1]:
        return "a forked process cannot start the GPU driver here, or sees other cards than its own"
    return None


def _sees_one_card(library: str, start: str, count: str) -> bool:
    with contextlib.suppress(OSError):  # Without the library, a plain task has no driver either.
        driver, cards = ctypes.CDLL(library), ctypes.c_int(1)
        has_failed = getattr(driver, start)(0) or getattr(driver, count)(ctypes.byref(cards))
        if has_failed or cards.value != 1:
            return False
    torch = sys.modules.get("torch")
    # PyTorch may have counted them during the imports. A build for CPUs counts none.
    return not (torch and hasattr(torch, "cuda")) or torch.cuda.device_count() <= 1


def _open_files() -> set[tuple[str, str]]:
    files = set()
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            files.add((descriptor, os.readlink(f"/proc/self/fd/{descriptor}")))
    return files
