"""Makes /proc, and so `ps`, show a forked task's own command and variables."""

import ctypes
import os
from collections.abc import Mapping, Sequence

from psboot.base.procfs import MARKER

_PR_SET_MM, _PR_SET_MM_MAP = 35, 14
# The places in /proc/PID/stat of the fields of struct prctl_mm_map that come before brk.
_CODE_AND_DATA = (26, 27, 45, 46, 47)
_START_OF_STACK = 28
_KEEP_EXECUTABLE = 0xFFFFFFFF << 32


def show_as(argv: Sequence[str], env: Mapping[str, str]) -> None:
    libc = ctypes.CDLL(None)
    libc.sbrk.restype = libc.malloc.restype = libc.getenv.restype = ctypes.c_void_p
    arguments = b"".join(os.fsencode(word) + b"\0" for word in argv)
    text = arguments + b"".join(os.fsencode(f"{name}={env[name]}\0") for name in env)
    start = ctypes.memmove(libc.malloc(len(text)), text, len(text))
    with open("/proc/self/stat", "rb") as file:
        fields = [b"", b"", b"", *file.read().rpartition(b")")[2].split()]
    layout = (ctypes.c_uint64 * 13)(
        *(int(fields[place]) for place in _CODE_AND_DATA),
        libc.sbrk(ctypes.c_long(0)),
        int(fields[_START_OF_STACK]),
        *(start, start + len(arguments), start + len(arguments), start + len(text)),
        *(0, _KEEP_EXECUTABLE),
    )
    size = ctypes.c_ulong(ctypes.sizeof(layout))
    if libc.prctl(_PR_SET_MM, ctypes.c_ulong(_PR_SET_MM_MAP), layout, size, ctypes.c_ulong(0)):
        # Some kernels refuse. The agent needs at least the marker, for which there is room.
        marker = env[MARKER].encode()
        if (place := libc.getenv(MARKER.encode())) and len(ctypes.string_at(place)) >= len(marker):
            ctypes.memmove(place, marker, len(marker))
