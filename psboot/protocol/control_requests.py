"""The requests that verbs send to an agent's control socket, and the replies."""

import contextlib
import os
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

CONTROL_SOCKET = "door"


class ControlRequest(Struct, frozen=True):
    """A request about one task or, if `task` is empty, about all tasks on the node."""

    # With "calls" and "work", an Executor's caller or worker keeps the connection for its calls.
    purpose: Literal["restart", "stacks", "exec", "attach", "calls", "work"]
    task: str = ""
    command: tuple[str, ...] = ()


class ControlReply(Struct, frozen=True):
    """The agent's reply. Only the fields for the request's purpose are filled in."""

    problem: str = ""
    # For each task, the stacks of each of its Python processes.
    stacks: dict[str, list[str]] = {}
    argv: list[str] = []
    env: dict[str, str] = {}
    folder: str = ""
    # The name of the debugger's socket, in the same folder as the control socket.
    prompt: str = ""


@contextlib.contextmanager
def short_path(folder: str, name: str) -> Iterator[str]:
    """Yield a path to a file in `folder` that fits the length limit of a Unix socket address."""
    handle = os.open(folder, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{handle}/{name}"
    finally:
        os.close(handle)
