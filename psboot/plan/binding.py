"""Plans the CPUs, NUMA memory node and thread count of each slot on a node."""

from collections import Counter
from collections.abc import Mapping, Sequence

from msgspec import Struct

from psboot.plan.layout import Slot

_BLAS_THREADS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


class Topology(Struct, frozen=True):
    """The CPUs that the job may use on a node, and the CPUs near each memory node and each GPU."""

    allowed: frozenset[int]
    memory_nodes: Mapping[int, frozenset[int]]
    gpu_cpus: Mapping[str, frozenset[int]]


class Binding(Struct, frozen=True):
    """One slot's thread count, CPUs and memory node. A slot without CPUs is not bound."""

    threads: int
    cpus: tuple[int, ...] = ()
    memory_node: int | None = None


def plan_bindings(topology: Topology, slots: Sequence[Slot], sharers: int = 1) -> list[Binding]:
    """Bind each slot near its GPUs. Under the local backend, `sharers` agents share the CPUs."""
    share = max(
        1, len(topology.allowed) // (max(1, sum(not slot.is_extra for slot in slots)) * sharers)
    )
    near_cpus = [_cpus_near_gpus(topology, slot) for slot in slots]
    groups = Counter(cpus for cpus in near_cpus if cpus)
    if not groups or _would_idle_half(topology, frozenset().union(*groups)):
        return [Binding(share)] * len(slots)
    # Unbound slots, such as a ps, get their share from the end of every group's CPUs.
    unbound = sum(not (cpus or slot.is_extra) for cpus, slot in zip(near_cpus, slots, strict=True))
    reserved = -(-share * unbound // len(groups))
    bindings = []
    for cpus in near_cpus:
        if not cpus:
            bindings.append(Binding(share))
            continue
        kept = sorted(cpus)[: max(len(cpus) - reserved, groups[cpus])]
        memory_nodes = _memory_nodes(topology, cpus)
        memory_node = memory_nodes[0] if len(memory_nodes) == 1 else None
        bindings.append(
            Binding(max(1, len(kept) // (groups[cpus] * sharers)), tuple(kept), memory_node)
        )
    return bindings


def _cpus_near_gpus(topology: Topology, slot: Slot) -> frozenset[int]:
    cpu_sets = (topology.gpu_cpus.get(gpu, frozenset()) for gpu in slot.gpus)
    return frozenset().union(*cpu_sets) & topology.allowed


def _memory_nodes(topology: Topology, cpus: frozenset[int]) -> list[int]:
    return [node for node, node_cpus in topology.memory_nodes.items() if node_cpus & cpus]


def _would_idle_half(topology: Topology, used: frozenset[int]) -> bool:
    """Tell whether binding to the CPUs in `used` leaves half the memory nodes or more unused."""
    available = len(_memory_nodes(topology, topology.allowed))
    return available > 1 and len(_memory_nodes(topology, used)) * 2 <= available


def thread_variables(binding: Binding, inherited: Mapping[str, str]) -> dict[str, str]:
    """Return the thread-count variables that the user has not set."""
    # MKL and OpenBLAS follow OMP_NUM_THREADS unless their own variable overrules it.
    names = () if "OMP_NUM_THREADS" in inherited else _BLAS_THREADS
    counts = dict.fromkeys((*names, "TF_NUM_INTRAOP_THREADS"), binding.threads)
    if len(binding.cpus) == 1:
        # TensorFlow would run one op at a time, and ParameterServerStrategy then deadlocks.
        counts["TF_NUM_INTEROP_THREADS"] = 2
    return {name: str(count) for name, count in counts.items() if name not in inherited}
