"""Works out an agent's node name and rank, and the addresses of its node and the coordinator."""

import contextlib
import ipaddress
import socket
from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

from psboot.base.errors import Refused
from psboot.plan.layout import local_node_name
from psboot.protocol.agent_lines import AgentLine
from psboot.protocol.node_facts import LOCAL_RANK_VARIABLE, NodeFacts
from psboot.slurm import hostlist
from psboot.spec.settings import Settings

LOOPBACK = "127.0.0.1"


class Identity(Struct, frozen=True):
    """An agent's rank, the names of all nodes in rank order, and its Slurm job and step."""

    rank: int
    names: tuple[str, ...]
    job_id: str = ""
    step: str = ""
    restarts: int = 0

    @property
    def name(self) -> str:
        return self.names[self.rank]

    def line(self, word: Literal["hello", "bye"]) -> bytes:
        """Return the line with which the agent announces its start or its exit."""
        return AgentLine(word, self.rank, self.name, self.names[0], self.job_id, self.step).encode()


def identify(environ: Mapping[str, str]) -> Identity:
    if LOCAL_RANK_VARIABLE in environ:
        rank, count = map(int, environ[LOCAL_RANK_VARIABLE].split("/"))
        return Identity(rank, tuple(map(local_node_name, range(count))))
    try:
        # Use the step's node list, since the job may hold more nodes than this run uses.
        facts = NodeFacts.read(environ)
        names = facts.order or tuple(hostlist.expand(environ["SLURM_STEP_NODELIST"]))
        rank = names.index(environ["SLURMD_NODENAME"])
        restarts = int(environ.get("SLURM_RESTART_COUNT", "0"))
        return Identity(
            rank, names, facts.job_id or environ["SLURM_JOB_ID"], environ["SLURM_STEP_ID"], restarts
        )
    except KeyError:
        raise Refused(
            "--role node is what the launcher starts inside a Slurm job. Leave --role out."
        ) from None
    except ValueError as error:
        raise Refused(f"cannot place this node in the step's host list: {error}") from None


def find_hosts(
    settings: Settings, identity: Identity, environ: Mapping[str, str]
) -> tuple[str, str]:
    """Return the coordinator's host, and the host that this node has in the cluster spec."""
    if not identity.job_id:
        return LOOPBACK, LOOPBACK
    first_node, this_node = identity.names[0], identity.name
    addresses = NodeFacts.read(environ).addresses
    if (
        addresses is None
        # The agent asks Slurm only if it was given no addresses. Containers often lack sinfo,
        # and then the node names serve as addresses.
    ):
        from psboot.slurm import site

        addresses = site.addresses_of([first_node, this_node]) or {}
    coordinator = addresses.get(first_node, (first_node,))[0] if identity.rank else LOOPBACK
    if identity.rank and not _is_routable(coordinator):
        raise Refused(f"the first node, {coordinator}, has no address here. Check its NodeAddr.")
    host, host_name = addresses.get(this_node, (this_node, this_node))
    if settings.host_suffix:
        host = host_name + settings.host_suffix
    elif not _is_routable(host):
        peers = [name for name in identity.names[:2] if name != this_node]
        host = _source_address([*peers, environ.get("SLURM_LAUNCH_NODE_IPADDR", "")]) or host
    return coordinator, host


def check_host(settings: Settings, host: str) -> None:
    if not settings.on_one_host and settings.all_nodes > 1 and not _is_routable(host):
        fix = "Check --host_suffix." if settings.host_suffix else "Check its NodeAddr."
        raise Refused(f"{host} does not resolve to an address that other nodes can use. {fix}")


def _is_routable(host: str) -> bool:
    try:
        # Pass bytes: a str would make Python load the IDNA codec and its Unicode tables.
        entries = socket.getaddrinfo(host.encode(), None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return False
    return not any(ipaddress.ip_address(entry[4][0]).is_loopback for entry in entries)


def _source_address(peers: list[str]) -> str | None:
    """Return the address that this node uses towards a peer. No packet is sent."""
    for peer in filter(None, peers):
        with contextlib.suppress(OSError):
            family, kind, _, _, target = socket.getaddrinfo(peer, 9, type=socket.SOCK_DGRAM)[0]
            with socket.socket(family, kind) as probe:
                probe.connect(target)
                if _is_routable(address := str(probe.getsockname()[0])):
                    return address
    return None
