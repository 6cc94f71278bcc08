"""What a verb asks of an agent on its own node, and the answer."""

from typing import Literal

from msgspec import Struct

DOOR = "door"


class Visit(Struct, frozen=True):
    """A question about one task, or about all on the node."""

    purpose: Literal["restart", "stacks", "exec", "attach"]
    task: str = ""
    command: tuple[str, ...] = ()


class Answer(Struct, frozen=True):
    """Each purpose fills in its own part."""

    problem: str = ""
    # For each task, the text of each of its Python processes.
    stacks: dict[str, list[str]] = {}
    argv: list[str] = []
    env: dict[str, str] = {}
    folder: str = ""
    # A socket beside the door.
    prompt: str = ""
