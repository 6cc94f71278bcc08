"""The lines that an agent prints on stderr for the supervisor."""

import re
from typing import NamedTuple

_LINE = r"psboot-agent (hello|bye) ([0-9]+) (\S+) (\S+) ?(\S*) ?(\S*)"
NOTE_PREFIX = "psboot-agent note "


class AgentLine(NamedTuple):
    """An agent's "hello" at its start, or its "bye" once it has ended its tasks."""

    word: str
    rank: int
    node: str
    first_node: str
    job_id: str
    step: str

    def encode(self) -> bytes:
        return f"psboot-agent {' '.join(map(str, self))}\n".encode()


def note_line(text: str) -> bytes:
    """Return a note for the user that comes too late for the coordinator."""
    return f"{NOTE_PREFIX}{' '.join(text.splitlines())}\n".encode(errors="replace")


def parse_agent_line(line: str) -> AgentLine | None:
    match = re.match(_LINE, line)
    return AgentLine(match[1], int(match[2]), *match.groups()[2:]) if match else None
