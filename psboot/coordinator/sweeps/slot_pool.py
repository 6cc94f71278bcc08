"""The slots in which a sweep's trials run, kept up to date as nodes and GPUs fail or join."""

from collections import deque
from collections.abc import Mapping

from psboot.coordinator.shared.state import SharedState
from psboot.coordinator.sweeps.device_health import DeviceHealth
from psboot.plan.trials import TrialSlot, WorkerSlot, grouped, too_few_worker_slots, worker_slots_of
from psboot.protocol.events import Note


class SlotPool:
    """All slots, and those that are free. Raises Refused if the nodes have room for none."""

    def __init__(self, state: SharedState) -> None:
        self.slots: list[TrialSlot] = []
        self.free: deque[TrialSlot] = deque()
        self.health = DeviceHealth([])
        self.last_sick_node = ""
        self._state = state
        self._nodes: set[str] = set()
        self._faulty_gpus: set[tuple[str, str]] = set()
        self._ungrouped: list[WorkerSlot] = []
        worker_slots = self.take_in_new_nodes()
        if not self.slots:
            raise too_few_worker_slots(state.settings, worker_slots)
        idle = (
            sum(map(self._is_healthy, worker_slots))
            - len(self.slots) * state.settings.workers_per_trial
        )
        if idle:
            text = f"warning: {idle:,} of {len(worker_slots):,} places for workers stay idle"
            state.record(Note(f"{text}; see --workers_per_trial", is_warning=True))

    def take_in_new_nodes(self) -> list[WorkerSlot]:
        """Add the worker slots of nodes that are new to the pool, and return those slots."""
        state = self._state
        new = [node for node in state.nodes.workers if node not in self._nodes]
        self._nodes.update(new)
        worker_slots = (
            worker_slots_of(state.settings, [t for t in state.nodes.tasks() if t.node in new])
            if new
            else []
        )
        self._ungrouped += worker_slots
        for node in new:
            self.mark_sick(node, state.nodes.reports[node].gpu_faults)
        self._regroup()
        return worker_slots

    def mark_sick(self, node: str, faults: Mapping[str, str]) -> None:
        for gpu, fault in faults.items():
            if (node, gpu) not in self._faulty_gpus:
                self._faulty_gpus.add((node, gpu))
                self.last_sick_node = node
                text = f"GPU {gpu} of {node} is set aside, and its trials run elsewhere"
                self._state.record(Note(f"{text}: the GPU {fault}", is_warning=True))

    def has_sound_gpus(self, node: str) -> bool:
        return any(
            (node, gpu) not in self._faulty_gpus for gpu in self._state.nodes.reports[node].gpus
        )

    def give_back(self, slot: TrialSlot) -> None:
        self.free.append(slot)
        if not all(map(self._is_healthy, slot.seats)):
            self._regroup()

    def discard(self, slot: TrialSlot) -> None:
        self.slots.remove(slot)

    def _is_healthy(self, worker_slot: WorkerSlot) -> bool:
        node = worker_slot.task.node
        is_faulty = any((node, gpu) in self._faulty_gpus for gpu in worker_slot.task.gpus)
        return not is_faulty and self._state.nodes.is_usable(node)

    def _regroup(self) -> None:
        """Split up the free slots with an unhealthy worker slot, and regroup the healthy ones."""
        for slot in [slot for slot in self.free if not all(map(self._is_healthy, slot.seats))]:
            self.free.remove(slot)
            self.slots.remove(slot)
            self._ungrouped += slot.seats
        new, self._ungrouped = grouped(
            self._state.settings, list(filter(self._is_healthy, self._ungrouped))
        )
        self.slots += new
        self.free += new
        self.health.add(new)
        self.health.keep_only(self.slots)
