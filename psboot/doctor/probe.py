"""Checks one node for `psboot doctor --num_nodes`.

Usage: python -m psboot.doctor.probe TOKEN SUFFIX PORT...
It needs no run folder, since the shared file system may be what is broken. It prints its findings
and its address, reads all nodes' addresses from stdin, and then tries to connect to them.
"""

import contextlib
import importlib
import os
import socket
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from psboot.backends.identity import check_host, find_hosts, identify
from psboot.base import codec, locks
from psboot.base.codec import Tagged
from psboot.base.errors import Refused
from psboot.base.ports import is_free
from psboot.base.text import counted, listed
from psboot.base.waiting import wait_until
from psboot.doctor.findings import Finding
from psboot.hardware import visibility
from psboot.hardware.gpus import Card
from psboot.hardware.reserved_ports import Ports
from psboot.plan.layout import PortRequest
from psboot.plan.roles import WORKER_PORTS
from psboot.protocol.node_facts import NodeFacts, per_node
from psboot.spec.settings import Settings

_MAX_PEERS = 32
_TIMEOUT_SECONDS = 5


class Listening(Tagged):
    """Reports the address and ports on which a node's probe listens."""

    rank: int
    node: str
    host: str
    port: int
    # 0 if none of the coordinator's ports is free.
    control_port: int


class Done(Tagged):
    """Reports that a node has tried to connect to its peers."""

    rank: int


def main(token: str, host_suffix: str, *control_ports: str) -> None:
    identity = identify(os.environ)
    node, count = identity.name, len(identity.names)
    local_gpus = () if identity.job_id else ((),) * count
    settings = Settings("", "", local_gpus=local_gpus, num_nodes=count, host_suffix=host_suffix)
    try:
        host = find_hosts(settings, identity, os.environ)[1]
    except Refused as refusal:
        host = node
        _emit(Finding("FAIL", node, str(refusal)))
    for finding in (
        _check_interpreter(node),
        _check_base_folder(node, token),
        *_check_gpus(node, on_one_host=settings.on_one_host),
        _check_address(node, settings, host),
    ):
        _emit(finding)
    ports = Ports([PortRequest(WORKER_PORTS.first, None)])
    with contextlib.ExitStack() as listeners:
        listeners.enter_context(_listen(ports.numbers[0]))
        # Any node may host the coordinator. Local nodes share their ports, so only one listens.
        control_port = 0
        if not (settings.on_one_host and identity.rank):
            control_port = next(filter(is_free, map(int, control_ports)), 0)
            if control_port:
                listeners.enter_context(_listen(control_port))
            else:
                _emit(Finding("FAIL", node, "no control port is free", "Widen --control_ports."))
        _emit(Listening(identity.rank, node, host, ports.numbers[0], control_port))
        peers = codec.decode(sys.stdin.readline().strip() or "[]", list[Listening])
        # In a large job, each node tries only the first node and the next few after itself.
        peers.sort(
            key=lambda peer: (peer.rank != 0, (peer.rank - identity.rank) % len(identity.names))
        )
        others = [peer for peer in peers if peer.node != node][:_MAX_PEERS]
        _emit(_check_peers(node, others))
        if coordinators := [peer for peer in others if peer.control_port]:
            _emit(_check_control_ports(node, coordinators))
        _emit(Done(identity.rank))
        sys.stdin.readline()  # Keep listening, since other nodes may still be connecting.


def _emit(value: object) -> None:
    os.write(1, codec.encode(value) + b"\n")


def _listen(port: int) -> socket.socket:
    if socket.has_dualstack_ipv6():
        return socket.create_server(
            ("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=4096
        )
    return socket.create_server(("", port), backlog=4096)


def _check_interpreter(node: str) -> Finding:
    try:
        importlib.import_module("psboot.agent.lifecycle")
    except ImportError as error:
        return Finding(
            "FAIL",
            node,
            f"the agent cannot load: {error}",
            "Install psboot where all nodes see it.",
        )
    return Finding("ok", node, f"the interpreter runs psboot (Python {sys.version.split()[0]})")


def _check_base_folder(node: str, token: str) -> Finding:
    folder = os.path.dirname(token)

    def is_shown() -> bool:
        with contextlib.suppress(OSError):
            os.listdir(folder)  # This refreshes NFS's cached listing.
        return os.path.exists(token)

    if not wait_until(is_shown, _TIMEOUT_SECONDS, every=0.2):
        fix = "Choose a --base_folder on a file system that all nodes share."
        return Finding("FAIL", node, f"the base folder {folder} is not shared with this node", fix)
    try:
        with tempfile.NamedTemporaryFile(dir=folder, prefix=".psboot-doctor-", buffering=0) as file:
            file.write(b"x")
    except OSError as error:
        fix = "Choose a --base_folder that the nodes may write to."
        return Finding("FAIL", node, f"the base folder is not writable: {error.strerror}", fix)
    if not locks.is_locked(token):
        problem = "the base folder is shared, but a lock on a file there does not reach this node"
        fix = (
            "psboot does without. A trainer that relies on file locks, as SQLite and Hugging Face's "
            "cache do, needs another file system, or this one mounted with `flock` or `lock`."
        )
        return Finding("warn", node, problem, fix)
    return Finding("ok", node, "the base folder is shared and writable, and its locks hold here")


def _check_gpus(node: str, *, on_one_host: bool) -> Iterator[Finding]:
    facts = NodeFacts.read(os.environ)
    visible = (
        visibility.of_local_node(os.environ)
        if on_one_host
        else visibility.granted(os.environ, owns_unlisted=facts.owns_unlisted_gpus)
    )
    entries = visible.entries
    asked = max(per_node(facts.gpus_asked, [node])[node], len(entries) + visible.missing)
    if len(entries) < asked:
        problem = f"it has {len(entries)} of the {counted(asked, 'GPU')} asked for"
        yield Finding("FAIL", node, problem, "Compare nvidia-smi there with `scontrol show node`.")
    elif visible.other_variables:
        variables = listed(visible.other_variables)
        yield Finding(
            "ok", node, f"{counted(len(entries), 'GPU')} granted, pinned through {variables}"
        )
    elif lost := [entry for entry in entries if Card(entry).is_lost()]:
        yield Finding(
            "FAIL", node, f"GPU {listed(lost)} has fallen off the bus", "Tell your admins."
        )
    elif unknown := [entry for entry in entries if not Card(entry).answers()]:
        fix = "Run nvidia-smi on this node, and tell your admins if it fails."
        yield Finding("FAIL", node, f"the driver does not answer for GPU {listed(unknown)}", fix)
    elif entries:
        yield Finding("ok", node, f"{counted(len(entries), 'GPU')} granted, and the driver answers")
    else:
        yield Finding(
            "warn", node, "no GPU is granted", "If you need one, see --gres and --partition."
        )


def _check_address(node: str, settings: Settings, host: str) -> Finding:
    try:
        check_host(settings, host)
    except Refused as error:
        return Finding("FAIL", node, str(error))
    return Finding("ok", node, f"its address {host} resolves")


def _unreachable(peers: list[Listening], port_of: Callable[[Listening], int]) -> list[str]:
    def problem(peer: Listening) -> str | None:
        try:
            socket.create_connection((peer.host, port_of(peer)), _TIMEOUT_SECONDS).close()
        except OSError as error:
            return f"{peer.node} at {peer.host}:{port_of(peer)} ({error.strerror or error})"
        return None

    with ThreadPoolExecutor(_MAX_PEERS) as pool:
        return list(filter(None, pool.map(problem, peers)))


def _check_control_ports(node: str, peers: list[Listening]) -> Finding:
    if problems := _unreachable(peers, lambda peer: peer.control_port):
        fix = (
            "Ask your admins which ports are open between nodes, and give --control_ports LOW-HIGH."
        )
        return Finding("FAIL", node, f"cannot reach the control port of {listed(problems, 3)}", fix)
    return Finding("ok", node, "the control ports are open")


def _check_peers(node: str, peers: list[Listening]) -> Finding:
    if problems := _unreachable(peers, lambda peer: peer.port):
        fix = (
            "Tasks need TCP between nodes: try another network (--host_suffix), or ask your admins."
        )
        return Finding("FAIL", node, f"cannot reach {listed(problems, 3)}", fix)
    return Finding("ok", node, f"reaches {counted(len(peers), 'other node')}")


if __name__ == "__main__":
    main(*sys.argv[1:])
