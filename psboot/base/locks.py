"""Whole-file locks that belong to an open file description (Linux OFD locks).

Unlike `lockf` locks, they exclude other threads and survive the closing of another descriptor.
They conflict with `lockf` locks, and they work over NFS.
"""

import fcntl
import os
import struct

_F_OFD_GETLK, _F_OFD_SETLK = 36, 37  # conda's Python lacks the names.
_WHOLE_FILE = struct.pack("hhqqi", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)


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
