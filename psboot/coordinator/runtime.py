"""Connects the coordinator to its streams, its clock and its recorder."""

import asyncio
import contextlib
import math
import time
from collections.abc import Sequence

from psboot.coordinator.cluster_policy import ClusterPolicy
from psboot.coordinator.machine import TICK_SECONDS, Coordinator
from psboot.coordinator.recorder import Recorder
from psboot.coordinator.state import Crew, Policy
from psboot.coordinator.sweep_policy import SweepPolicy
from psboot.protocol import events, messages
from psboot.runs.view import RunView
from psboot.spec.settings import Settings
from psboot.transport.server import Server


class Service:
    """The running coordinator, in the first node's agent. `past` is the run's log so far."""

    def __init__(
        self,
        settings: Settings,
        launch: str,
        names: Sequence[str],
        recorder: Recorder,
        past: RunView,
    ) -> None:
        def policy(crew: Crew) -> Policy:
            return (
                SweepPolicy(crew, past) if settings.sweep else ClusterPolicy(crew, past.attempt + 1)
            )

        self.recorder = recorder
        self.server = Server(launch, names, self._receive)
        self._settings = settings
        self._coordinator = Coordinator(settings, names, time.monotonic(), policy)
        self._concluded = asyncio.Event()
        self.concluded_at = math.inf
        self._progress_from = ""
        self._next_sign_of_life = 0.0
        self._timer = asyncio.get_running_loop().call_soon(self._tick)

    @property
    def outcome(self) -> events.Outcome | None:
        return self._coordinator.outcome

    def instruct(self, instruction: messages.Instruction) -> None:
        self._coordinator.instruct(time.monotonic(), instruction)
        self._carry_out()

    async def finished(self) -> None:
        """Wait for the outcome, and for the agents and the log to have it."""
        await self._concluded.wait()
        self._timer.cancel()
        crew = self._coordinator.crew
        others = [node for node in crew.heard if node != crew.names[0]]
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self.server.hung_up(others), 5)
        await self.recorder.close()

    def _receive(self, node: str, message: messages.Message) -> None:
        if isinstance(message, events.GpuReport):
            self.recorder.show(message)
        elif isinstance(message, events.Progress) and not self._settings.sweep:
            # Follow one task, the lowest that reports, so that the bar does not jump about.
            self._progress_from = min(self._progress_from or message.task, message.task)
            if message.task == self._progress_from:
                self.recorder.progress(message)
        self._coordinator.receive(time.monotonic(), node, message)
        self._carry_out()

    def _tick(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(TICK_SECONDS, self._tick)
        now = time.monotonic()
        self._coordinator.tick(now)
        self._carry_out()
        if now >= self._next_sign_of_life:
            self._next_sign_of_life = now + self._settings.heartbeat_interval - TICK_SECONDS
            self.recorder.show(events.Output(""))

    def _carry_out(self) -> None:
        crew = self._coordinator.crew
        for nodes, order in crew.orders:
            self.server.send(nodes, order)
        for event in crew.events:
            self.recorder.record(event)
        crew.orders.clear()
        crew.events.clear()
        if self._coordinator.outcome:
            self.concluded_at = min(self.concluded_at, time.monotonic())
            self._concluded.set()
