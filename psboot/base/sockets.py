"""Unix sockets in folders whose paths are too long for one."""

import contextlib
import os
from collections.abc import Iterator


@contextlib.contextmanager
def short_path(folder: str, name: str) -> Iterator[str]:
    handle = os.open(folder, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{handle}/{name}"
    finally:
        os.close(handle)
