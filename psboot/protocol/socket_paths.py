"""The paths of the sockets in an agent's scratch folder."""

import contextlib
import os
from collections.abc import Iterator

CONTROL_SOCKET = "door"


@contextlib.contextmanager
def short_path(folder: str, name: str) -> Iterator[str]:
    """Yield a path to a file in `folder` that fits the length limit of a Unix socket address."""
    handle = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{handle}/{name}"
    finally:
        os.close(handle)
