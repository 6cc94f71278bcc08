"""The cluster spec in the form in which it is sent to every agent."""

import zlib

from msgspec.structs import replace

from psboot.base import codec
from psboot.plan.tasks import Cluster

# Each role's hosts, and their ports.
_Columns = dict[str, tuple[tuple[str, ...], tuple[str, ...]]]


class PackedCluster(codec.Tagged):
    """The cluster spec, zlib-compressed. Uncompressed, sending it to 4,096 nodes would take 3 GB.

    Hosts and ports are separate columns because they compress better that way.
    """

    packed: bytes

    @classmethod
    def of(cls, cluster: Cluster) -> "PackedCluster":
        columns = {
            role: tuple(zip(*(address.rsplit(":", 1) for address in addresses), strict=True))
            for role, addresses in cluster.hosts.items()
        }
        parts = {"columns": columns, "rest": replace(cluster, hosts={})}
        return cls(zlib.compress(codec.encode(parts)))

    def unpack(self) -> Cluster:
        parts = codec.parse(zlib.decompress(self.packed))
        hosts = {
            role: tuple(map(":".join, zip(*columns, strict=True)))
            for role, columns in codec.convert(parts["columns"], _Columns).items()
        }
        rest: Cluster = codec.convert(parts["rest"], Cluster)
        return replace(rest, hosts=hosts)
