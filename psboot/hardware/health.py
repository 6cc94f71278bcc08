"""Checks that a node's GPUs have no faults, and that dead tasks' GPU memory has been freed."""

import asyncio
import time
from collections.abc import Callable, Collection, Sequence

from psboot.base import procfs
from psboot.base.text import listed, size
from psboot.base.threads import in_thread
from psboot.hardware.gpus import Card
from psboot.protocol.events import Note

_DRIVER_TIMEOUT_SECONDS = 2
_CLEARING_SECONDS = 30
_SLACK_BYTES = 512 * 1024 * 1024


class Health:
    """Checks the cards that tasks will use. The constructor blocks on the driver."""

    def __init__(self, node: str, cards: Sequence[Card]) -> None:
        self._node, self._cards = node, cards
        self._orphaned_baseline = {card.entry: _orphaned_memory(card) for card in cards}
        self._has_run = False

    def read(self) -> tuple[dict[str, str], list[Note]]:
        """Return the faults by card, and warnings. Call it only while no task runs. Blocks."""
        faults, signs = _faults(self._cards), []
        for card in (card for card in self._cards if card.entry not in faults):
            card_signs = card.warning_signs()
            # After an attempt, the driver may still list this run's dead tasks.
            others = {
                pid: held
                for pid, held in card.holders().items()
                if not self._has_run or procfs.stat(pid)
            }
            if others:
                pids = listed(map(str, others), 3)
                card_signs.append(
                    f"has {size(sum(others.values()))} held by other processes ({pids})"
                )
            signs += [f"warning: GPU {card.entry} of {self._node} {sign}" for sign in card_signs]
        self._has_run = True
        return faults, [Note(sign, is_warning=True) for sign in signs]

    async def read_in_time(self) -> tuple[dict[str, str], list[Note]]:
        """Call `read` in a thread. If the driver does not answer in time, report nothing."""
        reading = in_thread(self.read)
        await asyncio.wait([reading], timeout=_DRIVER_TIMEOUT_SECONDS)
        return reading.result() if reading.done() else ({}, [])

    async def faults_of(self, gpus: Collection[str]) -> dict[str, str]:
        if not gpus:
            return {}
        reading = in_thread(_faults, [card for card in self._cards if card.entry in gpus])
        await asyncio.wait([reading], timeout=_DRIVER_TIMEOUT_SECONDS)
        return reading.result() if reading.done() else {}

    async def memory_cleared(self, gpus: Collection[str], note: Callable[[str], object]) -> None:
        """Wait for a limited time until the driver has freed dead tasks' memory on these cards."""
        cards = [card for card in self._cards if card.entry in gpus]
        waiting = in_thread(self._wait_for_memory, cards, note)
        await asyncio.wait([waiting], timeout=_CLEARING_SECONDS + _DRIVER_TIMEOUT_SECONDS)

    def _wait_for_memory(self, cards: Sequence[Card], note: Callable[[str], object]) -> None:
        deadline = time.monotonic() + _CLEARING_SECONDS
        for card in cards:
            while (
                held := _orphaned_memory(card) - self._orphaned_baseline[card.entry]
            ) > _SLACK_BYTES:
                if time.monotonic() > deadline:
                    # Count this memory as the new baseline, or every later trial would wait too.
                    self._orphaned_baseline[card.entry] += held
                    note(
                        f"GPU {card.entry} of {self._node} still holds {size(held)} "
                        f"{_CLEARING_SECONDS} s after its task ended; going on all the same"
                    )
                    return
                time.sleep(0.05)


def _faults(cards: Sequence[Card]) -> dict[str, str]:
    return {card.entry: fault for card in cards if (fault := card.fault())}


def _orphaned_memory(card: Card) -> int:
    """Return the memory in use that no living process accounts for."""
    holders = card.holders()
    used = sum(holders.values()) if card.has_unified_memory else card.memory_used()
    return used - sum(held for pid, held in holders.items() if procfs.stat(pid))
