"""Slurm's facts about a step's nodes, which are queried once and passed to all agents."""

from collections.abc import Iterable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from psboot.base import codec

VARIABLE = "PSBOOT_NODES"
# Under the local backend, this gives an agent its place, as RANK/COUNT.
LOCAL_RANK_VARIABLE = "PSBOOT_LOCAL_NODE"
# The name under which a batch script has claimed the run for its agents.
LAUNCH_VARIABLE = "PSBOOT_LAUNCH"
EVERY_NODE = "*"
# Linux allows 128 KiB for one variable.
_MAX_BYTES = 100_000


class NodeFacts(Struct, frozen=True, omit_defaults=True):
    """The value of $PSBOOT_NODES. A count's key is comma-joined node names, or EVERY_NODE."""

    # Address and host name, where either is not the node's name. None if that is not known.
    addresses: dict[str, tuple[str, str]] | None = None
    # The order of the ranks, where it is not the step's.
    order: tuple[str, ...] = ()
    # The job that has the step, where that is a later component than $SLURM_JOB_ID.
    job_id: str = ""
    gpus_held: dict[str, int] = {}
    gpus_asked: dict[str, int] = {}
    gpus_asked_in_all: int = 0
    # Slurm does not manage the GPUs, so the job gets them with the whole node.
    owns_unlisted_gpus: bool = False

    @classmethod
    def read(cls, environ: Mapping[str, str]) -> "NodeFacts":
        facts: NodeFacts = codec.decode(environ.get(VARIABLE, "{}"), cls)
        return facts

    @property
    def fits(self) -> bool:
        return len(codec.encode(self)) <= _MAX_BYTES

    def variables(self) -> dict[str, str]:
        facts = self if self.fits else replace(self, addresses=None)
        return {VARIABLE: codec.encode(facts).decode()}


def per_node(counts: Mapping[str, int], nodes: Iterable[str]) -> dict[str, int]:
    """Expand one of the count mappings of `NodeFacts` to a count for each node."""
    named = {node: count for names, count in counts.items() for node in names.split(",")}
    return {node: named.get(node, named.get(EVERY_NODE, 0)) for node in nodes}
