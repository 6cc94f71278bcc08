"""Runs Python code without what only Linux has: `like_a_mac.py CODE ARGUMENTS`.

It also refuses the packages for Slurm, GPUs and agents.
"""

import fcntl
import os
import select
import signal
import socket
import sys
import time

_LINUX_ONLY = {
    os: (
        *(
            "pipe2",
            "pidfd_open",
            "memfd_create",
            "eventfd",
            "splice",
            "waitid",
            "getxattr",
            "O_PATH",
        ),
        *("O_TMPFILE", "posix_fadvise", "posix_fallocate", "sched_getaffinity", "fdatasync"),
    ),
    select: ("epoll",),
    signal: ("pidfd_send_signal", "sigtimedwait", "sigwaitinfo", "SIGRTMIN", "SIGRTMAX", "SIGPWR"),
    socket: ("SO_PEERCRED", "AF_NETLINK", "SOCK_CLOEXEC", "TCP_KEEPIDLE", "TCP_USER_TIMEOUT"),
    fcntl: ("F_SETPIPE_SZ", "F_GETPIPE_SZ", "F_OFD_SETLK"),
    time: ("CLOCK_BOOTTIME",),
}
_REFUSED = ("grpc", "pynvml", "psboot.slurm", "psboot.backends", "psboot.agent", "psboot.hardware")


def _check(event, arguments):
    if event == "import" and arguments[0] in _REFUSED and "--help" not in sys.argv:
        sys.exit(f"imported {arguments[0]}")
    if event == "ctypes.dlopen" and arguments[0]:
        sys.exit(f"loaded {arguments[0]}")
    if event in ("open", "os.listdir") and str(arguments[0]).startswith(("/proc", "/sys")):
        sys.exit(f"read {arguments[0]}")


if __name__ == "__main__":
    for module, names in _LINUX_ONLY.items():
        for name in names:
            vars(module).pop(name, None)
    sys.addaudithook(_check)
    exec(sys.argv.pop(1))  # noqa: S102
