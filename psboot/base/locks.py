"""Whole-file locks that belong to an open file description (Linux OFD locks).

Unlike `lockf` locks, they exclude other threads and survive the closing of another descriptor.
They conflict with `lockf` locks. Some mounts, such as NFS with `nolock` and Lustre with
`localflock`, keep them to one host; `exclusive` holds there too.
"""

import contextlib
import fcntl
import os
import struct
from collections.abc import Iterator

from psboot.base.waiting import wait_until

_F_OFD_GETLK, _F_OFD_SETLK = 36, 37  # conda's Python lacks the names.
_WHOLE_FILE = struct.pack("hhqqi", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
_POLL_SECONDS = 0.005


def try_lock(descriptor: int) -> bool:
    """Lock a file until it is closed. Return False if it is locked; True if locking cannot work."""
    try:
        fcntl.fcntl(descriptor, _F_OFD_SETLK, _WHOLE_FILE)
    except (BlockingIOError, PermissionError):
        return False
    except OSError:
        pass
    return True


def is_locked(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            holder = fcntl.fcntl(file, _F_OFD_GETLK, _WHOLE_FILE)
    except OSError:
        return False
    return bool(struct.unpack_from("h", holder)[0] != fcntl.F_UNLCK)


@contextlib.contextmanager
def exclusive(path: str, descriptor: int, patience: float) -> Iterator[None]:
    """Keep others from the file `path`, which is open as `descriptor`, on any host.

    Beside the lock, a link names the holder's host: every file system makes a link atomically. A
    holder that takes more than `patience` seconds counts as dead or suspended, and is passed.
    """
    claim, host = f"{path}.held", os.uname().nodename
    if not wait_until(
        lambda: try_lock(descriptor) and _claim(claim, host), patience, _POLL_SECONDS
    ):
        with contextlib.suppress(OSError):
            os.unlink(claim)
        _claim(claim, host)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            if os.readlink(claim) == host:
                os.unlink(claim)


def _claim(claim: str, host: str) -> bool:
    """Try to make the link. Returns False while another host has it."""
    try:
        os.symlink(host, claim)
    except FileExistsError:
        with contextlib.suppress(OSError):
            # We hold this host's lock, so a claim of this host was left by a process that died.
            return os.readlink(claim) == host
        return False
    except OSError:  # The disk may be full, and the caller may still have room in its file.
        pass
    return True
