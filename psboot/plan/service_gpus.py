"""Chooses the node and the GPUs of each service that has GPUs of its own."""

import itertools
from collections.abc import Mapping

from psboot.base.errors import Refused
from psboot.base.text import counted
from psboot.plan.roles import Gpus
from psboot.spec.settings import Settings


def take_service_gpus(
    settings: Settings, gpus: Mapping[int, Gpus]
) -> tuple[dict[int, tuple[int, Gpus]], dict[int, Gpus]]:
    """Return each such service's node and GPUs, and what is left on those nodes. Raises Refused.

    `gpus` has the GPUs of each worker node, in order. The largest service chooses first. Each takes
    the last GPUs of the last node that has enough, so that the first workers keep their places.
    """
    counts, free = settings.gpus_of_services, dict(gpus)
    taken: dict[int, tuple[int, Gpus]] = {}
    for index in sorted(range(len(counts)), key=lambda index: -counts[index]):
        if not (count := counts[index]):
            break
        node = next((node for node in reversed(free) if len(free[node]) >= count), None)
        if node is None:
            most = counted(max(map(len, free.values())), "GPU")
            raise Refused(
                f"--service_gpus {settings.service[index].name}={count} fits on no node: the "
                f"largest has {most}{' beside the other services' if taken else ''}. "
                "Lower it, or ask for more with --gres or --num_nodes."
            )
        taken[index], free[node] = (node, free[node][-count:]), free[node][:-count]
    if taken and all(len(left) < (settings.gpus_per_worker or 1) for left in free.values()):
        raise Refused(
            f"--service_gpus takes {sum(counts):,} of {counted(sum(map(len, gpus.values())), 'GPU')}, "
            "which leaves no GPU for a worker. Lower it, or ask for more with --gres or --num_nodes."
        )
    return taken, {node: free[node] for node, _ in taken.values()}


def gpus_to_fit_services(settings: Settings) -> int:
    """Return the fewest GPUs that equal nodes need to hold the services and one worker."""
    # More nodes than this would not help.
    nodes = range(min(max(settings.num_nodes, 1), len(settings.service) + 1))

    def fits(count: int) -> bool:
        try:
            take_service_gpus(settings, dict.fromkeys(nodes, ("",) * count))
        except Refused:
            return False
        return True

    return next(filter(fits, itertools.count()))
