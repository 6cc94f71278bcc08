"""The I/O around the coordinator's state machine: the gRPC server, a timer and the recorder."""

import asyncio
import contextlib
import math
import time
from collections.abc import Sequence

from psboot.base import codec
from psboot.base.threads import in_background
from psboot.coordinator.recorder import Recorder
from psboot.coordinator.shared.state import TICK_SECONDS
from psboot.coordinator.state_machine import Coordinator
from psboot.protocol import calls, events, messages
from psboot.protocol.node_facts import NodeFacts
from psboot.runs.view import RunView
from psboot.spec.settings import Settings
from psboot.transport.server import Server

# The time that Slurm or the watchdog gets to kill an agent's tasks after the agent.
_KILLING_SECONDS = 0.5


class CoordinatorRuntime:
    """Runs the coordinator in the first node's agent. `past` is the run's event log so far."""

    def __init__(
        self,
        settings: Settings,
        names: Sequence[str],
        recorder: Recorder,
        past: RunView,
        facts: NodeFacts,
    ) -> None:
        self.recorder = recorder
        self.server = Server(recorder.launch, names, self._receive)
        self._settings = settings
        self._coordinator = Coordinator(settings, names, time.monotonic(), past, facts)
        self._concluded = asyncio.Event()
        self.concluded_at = math.inf
        # An agent has been signalled, perhaps by Slurm.
        self.signalled = asyncio.Event()
        self._progress: dict[str, events.Progress] = {}
        self._next_keepalive = self._next_vitals = 0.0
        self._vitals: dict[str, events.Vitals] = {}
        self._has_new_vitals = False
        self._caller: asyncio.StreamWriter | None = None
        self._timer = asyncio.get_running_loop().call_soon(self._tick)

    @property
    def outcome(self) -> events.Outcome | None:
        return self._coordinator.outcome

    def instruct(self, instruction: messages.Instruction) -> None:
        self._coordinator.instruct(time.monotonic(), instruction)
        self._carry_out()
        if isinstance(instruction, messages.AgentGone) and instruction.is_down:
            in_background(self._notice_killed_agent(instruction.node))

    async def _notice_killed_agent(self, node: str) -> None:
        """Tell the coordinator when the agent of a DOWN node has hung up for good."""
        await self.server.hung_up([node])
        await asyncio.sleep(_KILLING_SECONDS)
        if not self.server.is_connected(node):
            self._coordinator.take_hang_up(time.monotonic(), node)
            self._carry_out()

    async def finished(self) -> None:
        """Wait until the run has an outcome, and the agents and the log have received it."""
        await self._concluded.wait()
        self._timer.cancel()
        state = self._coordinator.state
        others = [node for node in state.nodes.heard if node != state.nodes.names[0]]
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self.server.hung_up(others), 5)
        await self.recorder.close()

    async def serve_caller(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        """Exchange messages with an Executor's caller, until it hangs up. Raises ValueError."""
        if self._caller or not self._settings.is_executor:
            return
        self._caller, first_node = writer, self._coordinator.state.nodes.names[0]
        self._carry_out()
        loop = asyncio.get_running_loop()
        async for line in reader:
            # Deliver through the event loop, which reports errors that the server would swallow.
            loop.call_soon(self._receive, first_node, codec.decode(line, calls.FromCaller))

    def _receive(self, node: str, message: messages.Message) -> None:
        if isinstance(message, events.GpuReport | events.Output):
            self.recorder.show(message)
        elif isinstance(message, events.Vitals):
            self.recorder.show(message)
            self._vitals[node], self._has_new_vitals = message, True
        elif isinstance(message, messages.Interrupt) and message.cause == "signal":
            self.signalled.set()
        self._coordinator.receive(time.monotonic(), node, message)
        self._carry_out()

    def _tick(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(TICK_SECONDS, self._tick)
        now = time.monotonic()
        self._coordinator.tick(now)
        self._carry_out()
        if now >= self._next_keepalive:
            self._next_keepalive = now + self._settings.heartbeat_interval - TICK_SECONDS
            self.recorder.show(events.Output(""))

        if self._has_new_vitals and now >= self._next_vitals:
            tasks = tuple(task for vitals in self._vitals.values() for task in vitals.tasks)
            self._has_new_vitals, self._next_vitals = False, now + 1 + len(tasks) / 1000
            self.recorder.keep_vitals(events.Vitals(tasks, tuple(self._progress.values())))

    def _carry_out(self) -> None:
        """Send the orders and record the events that the state machine has produced."""
        state = self._coordinator.state
        for nodes, order in state.orders:
            self.server.send(nodes, order)
        for progress in state.new_progress:
            self.recorder.progress(progress)
            self._progress[progress.trial], self._has_new_vitals = progress, True
            if progress.is_last:
                del self._progress[progress.trial]
        state.new_progress.clear()
        for event in state.events:
            self.recorder.record(event)
        state.orders.clear()
        state.events.clear()
        if self._caller and state.to_caller:
            if not self._caller.is_closing():
                self._caller.write(b"".join(map(calls.line, state.to_caller)))
            state.to_caller.clear()
        if self._coordinator.outcome:
            self.concluded_at = min(self.concluded_at, time.monotonic())
            self._concluded.set()
            if self._caller:
                self._caller.close()
