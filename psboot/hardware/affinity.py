"""Binds a thread to CPUs and to a NUMA memory node, without numactl."""

import contextlib
import ctypes
import os
from collections.abc import Sequence

_SET_MEMPOLICY = {"x86_64": 238, "aarch64": 237, "ppc64le": 261}
_MPOL_PREFERRED = 1
_MASK_WORDS = 16


def bind_this_thread(cpus: Sequence[int], memory_node: int | None) -> None:
    """Bind the calling thread, whose children inherit the binding. A refusal leaves it unbound."""
    if cpus:
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, cpus)
    syscall = _SET_MEMPOLICY.get(os.uname().machine)
    if memory_node is not None and syscall:
        mask = (ctypes.c_ulong * _MASK_WORDS)()
        mask[memory_node // 64] = 1 << memory_node % 64
        bits = ctypes.c_ulong(_MASK_WORDS * 64)
        ctypes.CDLL(None).syscall(
            ctypes.c_long(syscall), ctypes.c_long(_MPOL_PREFERRED), mask, bits
        )
