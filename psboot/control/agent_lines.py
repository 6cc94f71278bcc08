"""The two lines that every agent prints on stderr, for whoever started it."""

import re
from typing import Literal, NamedTuple

_LINE = re.compile(r"psboot-agent (hello|bye) ([0-9]+) (\S+) (\S*) (\S*)")


class AgentLine(NamedTuple):
    """An agent has begun, or has ended its tasks and is about to exit."""

    word: str
    rank: int
    node: str
    job_id: str
    step: str


def agent_line(
    word: Literal["hello", "bye"], rank: int, node: str, job_id: str, step: str
) -> bytes:
    return f"psboot-agent {word} {rank} {node} {job_id} {step}\n".encode()


def parse_agent_line(line: str) -> AgentLine | None:
    match = _LINE.match(line)
    return AgentLine(match[1], int(match[2]), match[3], match[4], match[5]) if match else None
