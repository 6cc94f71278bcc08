"""The limits that a site's accounting puts on one job, and how much of a node they leave."""

import re
from collections.abc import Collection, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from psboot.base.text import counted, duration, size

# Slurm's names for the resources. Memory is in megabytes, and time in seconds.
CPU, MEMORY, GPU, NODE, TIME = "cpu", "mem", "gres/gpu", "node", "time"
_SCOPES = {
    "MaxWall": "for each job",
    "MaxTRESPerJob": "for each job",
    "MaxTRESPerNode": "on each node",
    "MaxTRESPerUser": "for all your jobs together",
    "MaxTRESPerAccount": "for all jobs of your account",
    "GrpTRES": "for all its jobs together",
}
_MEGABYTES = {"K": 1 / 1024, "": 1, "M": 1, "G": 1024, "T": 1024**2, "P": 1024**3}


def parse_megabytes(text: str) -> int:
    """Read a size such as `8G` or `500`. Returns 0 for text that is no size."""
    match = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)([KMGTP]?)B?", text.upper())
    return int(float(match[1]) * _MEGABYTES[match[2]]) if match else 0


def amount_words(resource: str, amount: int) -> str:
    if resource == TIME:
        return duration(amount)
    if resource == MEMORY:
        return f"{size(amount * 2**20)} of memory"
    kind, _, model = resource.partition(":")
    noun = {CPU: "CPU", GPU: "GPU", NODE: "node"}.get(kind, kind.removeprefix("gres/"))
    return counted(amount, f"{model} {noun}".strip())


class Limit(Struct, frozen=True):
    """One limit on one resource, under the name that sacctmgr gives it."""

    # Who sets it, such as "QOS normal".
    holder: str
    name: str
    resource: str
    value: int
    # What other jobs use of it now.
    used: int = 0
    # Nothing that we cannot see could lift it. Only such a limit may refuse a request.
    is_certain: bool = True

    def __str__(self) -> str:
        amount = amount_words(self.resource, self.value)
        return f"{self.holder} allows {amount} {_SCOPES[self.name]} ({self.name})"

    def times(self, factor: float) -> "Limit":
        """Return the limit under a QOS's LimitFactor, which leaves time as it is."""
        return self if self.resource == TIME else replace(self, value=int(self.value * factor))

    def share(self, nodes: int, *, counts_usage: bool = False) -> int:
        """Return what the limit leaves for each node of a job."""
        if self.name == "MaxTRESPerNode":
            return self.value
        return max(0, self.value - self.used * counts_usage) // nodes


class Cap(Struct, frozen=True):
    """The most of a resource that a job may have on each node, and the limit behind that."""

    amount: int
    limit: Limit | None = None

    def __str__(self) -> str:
        if self.limit is None:
            return "a larger request was over a limit of the site"
        return str(self.limit) + (f", with {self.limit.used:,} in use" if self.limit.used else "")


class Limits(Struct, frozen=True):
    """All limits on a job."""

    all: Sequence[Limit] = ()
    # The flags of the job's QOS, or None if it is not known which QOS the job gets.
    qos_flags: Collection[str] | None = None

    def exceeded_by(self, demand: Mapping[str, int], nodes: int) -> Limit | None:
        """Return a limit that no waiting can get past. `demand` is for the whole job."""
        for limit in self.all:
            allowed = limit.value * (nodes if limit.name == "MaxTRESPerNode" else 1)
            if limit.is_certain and demand.get(limit.resource, 0) > allowed:
                return limit
        return None

    def caps(self, nodes: Mapping[str, int], least: Mapping[str, int]) -> dict[str, Cap]:
        """Return the cap on each resource in `nodes`, which says how many nodes share it.

        What other jobs use is left to them, if the job then still gets the `least` that it needs.
        Otherwise it must wait for those jobs anyway.
        """
        limits = [limit for limit in self.all if limit.resource in nodes]
        can_start_now = bool(least) and all(
            limit.share(nodes[limit.resource], counts_usage=True) >= least.get(limit.resource, 0)
            for limit in limits
        )
        caps: dict[str, Cap] = {}
        for limit in limits:
            cap = Cap(limit.share(nodes[limit.resource], counts_usage=can_start_now), limit)
            resource = limit.resource.partition(":")[0]
            caps[resource] = min(caps.get(resource, cap), cap, key=lambda each: each.amount)
        return caps
