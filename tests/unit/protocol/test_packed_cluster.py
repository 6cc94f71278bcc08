"""The compressed cluster spec survives encoding, and stays small for a large cluster."""

import pytest

from psboot.base import codec
from psboot.plan.tasks import Cluster
from psboot.protocol.messages import Order
from psboot.protocol.packed_cluster import PackedCluster


@pytest.mark.parametrize(
    "cluster",
    [
        Cluster({}),
        Cluster({"ps": ("[::1]:2220",), "worker": ("a:1", "b-ib.x:65535")}, {"b": 1, "a": 1}, 4),
    ],
)
def test_a_spec_arrives_as_it_was(cluster):
    arrived = codec.decode(codec.encode(PackedCluster.of(cluster)), Order).unpack()

    assert arrived == cluster
    assert list(arrived.nodes) == list(cluster.nodes)


def test_the_spec_of_32768_workers_is_small():
    nodes = {f"gpu-node-{number:04}": 8 for number in range(4096)}
    workers = tuple(f"{node}:{2221 + gpu}" for node in nodes for gpu in range(8))

    assert len(codec.encode(PackedCluster.of(Cluster({"worker": workers}, nodes)))) < 5_000
