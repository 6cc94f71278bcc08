"""The requests that verbs send to an agent's control socket, and the replies."""

from typing import Literal

from msgspec import Struct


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
