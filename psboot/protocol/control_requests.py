"""The requests that verbs send to an agent's control socket, and the replies."""

import contextlib
import os
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

CONTROL_SOCKET = "door"


class ControlRequest(Struct, frozen=True):
    """A question about one task, or about all on the node."""

    purpose: Literal["restart", "stacks", "exec", "attach"]
    task: str = ""
    command: tuple[str, ...] = ()


class ControlReply(Struct, frozen=True):
    """Each purpose fills in its own part."""

    problem: str = ""
    # For each task, the text of each of its Python processes.
    stacks: dict[str, list[str]] = {}
    argv: list[str] = []
    env: dict[str, str] = {}
    folder: str = ""
    # A socket beside the door.
    prompt: str = ""


@contextlib.contextmanager
def short_path(folder: str, name: str) -> Iterator[str]:
    handle = os.open(folder, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{handle}/{name}"
    finally:
        os.close(handle)
