"""The cluster spec in the form in which it is sent to every agent."""

import itertools
import zlib
from collections.abc import Iterable, Iterator
from os.path import commonprefix

from msgspec import Struct

from psboot.base import codec
from psboot.plan.tasks import Cluster

# For each name, how many characters it shares with the one before, and the rest of it.
_Names = list[tuple[int, str]]


class _Parts(Struct):
    hosts: dict[str, _Names]
    nodes: _Names
    workers: list[int]
    num_gpus: int


class PackedCluster(codec.Tagged):
    """The cluster spec, compressed. Sending it plainly to 4,096 nodes would take 3 GB.

    The names of numbered nodes differ from each other in ways that repeat, so their differences
    compress far better than they do.
    """

    packed: bytes

    @classmethod
    def of(cls, cluster: Cluster) -> "PackedCluster":
        parts = _Parts(
            {role: _differences(addresses) for role, addresses in cluster.hosts.items()},
            _differences(cluster.nodes),
            list(cluster.nodes.values()),
            cluster.num_gpus,
        )
        return cls(zlib.compress(codec.encode(parts)))

    def unpack(self) -> Cluster:
        parts: _Parts = codec.decode(zlib.decompress(self.packed), _Parts)
        return Cluster(
            {role: tuple(_restored(addresses)) for role, addresses in parts.hosts.items()},
            dict(zip(_restored(parts.nodes), parts.workers, strict=True)),
            parts.num_gpus,
        )


def _differences(names: Iterable[str]) -> _Names:
    pairs = itertools.pairwise(["", *names])
    return [(shared := len(commonprefix(pair)), pair[1][shared:]) for pair in pairs]  # noqa: RUF071


def _restored(differences: _Names) -> Iterator[str]:
    name = ""
    for shared, rest in differences:
        name = name[:shared] + rest
        yield name
