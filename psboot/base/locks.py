"""Whole-file locks that belong to one open file.

Unlike `lockf`'s, they keep threads apart and survive the closing of another descriptor. They do
conflict with `lockf`'s, and NFS carries them.
"""

import fcntl
import os
import struct

_F_OFD_GETLK, _F_OFD_SETLK = 36, 37  # conda's Python lacks the names.
_WHOLE_FILE = struct.pack("hhqqi", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)


def try_lock(descriptor: int) -> bool:
    """Lock a file until it is closed. Returns False if it is taken; True where there are no locks."""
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
