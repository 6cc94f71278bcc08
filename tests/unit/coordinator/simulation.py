"""Model agents around the real coordinator, with a made-up clock and seeded delays."""

import random
from collections import defaultdict, deque

from psboot.coordinator.shared.state import TICK_SECONDS
from psboot.coordinator.state_machine import Coordinator
from psboot.plan.frameworks import framework_of
from psboot.plan.layout import expected_reports
from psboot.plan.tasks import Checkpoints
from psboot.protocol import events, messages
from psboot.protocol.node_facts import NodeFacts
from psboot.runs.view import RunView


class Node:
    """Its streams keep their order, as gRPC's do; all else may come at any time."""

    def __init__(self, world, report):
        self.world, self.report = world, report
        self.up, self.down = deque([messages.Joined(report, 0)]), deque()
        self.running, self.ready, self.asked = {}, set(), set()
        self.faults, self.lasting = {}, set()

    def obey(self, order):
        match order:
            case messages.Start():
                for task in order.tasks:
                    if task.name == self.world.held(order.attempt):
                        self.world.releases.append((order.attempt, set(self.world.said_ready)))
                    self.lasting |= {task.name} if task.own_role.lasts else set()
                    self.start(task.name, order.attempt)
            case messages.Check():
                self.world.sick_at[order.attempt] |= {self.report.name} if self.faults else set()
                self.up.append(messages.Checked(order.attempt, self.faults, self.world.checkpoints))
            case messages.Locate():
                self.up.append(
                    messages.Located(order.task.name, order.attempt, self.world.checkpoints)
                )
            case messages.Stop() | messages.Dump():
                self.asked |= self.running.keys() & order.tasks
            case messages.Freeze():
                self.up.append(messages.Frozen(order.tasks, order.attempt))
            case messages.Kill():
                self.kill(order.tasks)
            case messages.Clear():
                self.kill([name for name in self.running if name not in self.lasting])
                self.up.append(messages.Cleared(order.attempt, self.report.ports))

    def start(self, name, attempt):
        assert name not in self.running
        self.running[name] = attempt
        self.up.append(events.TaskStarted(name, attempt, 1))

    def kill(self, names):
        for name in sorted(self.running.keys() & names):
            self.asked.add(name)
            self.exit(name, -9)

    def become_ready(self, name):
        self.ready.add(name)
        self.world.said_ready.add((name, self.running[name]))
        self.up.append(events.TaskReady(name, self.running[name]))

    def exit(self, name, code, *lines):
        attempt, asked = self.running.pop(name), name in self.asked
        faults = self.faults if code and not asked else {}
        exited = messages.TaskExited(
            name, attempt, code, self.world.now, asked, lines, gpu_faults=faults
        )
        self.up.append(exited)
        self.world.exits.append((self, self.up[-1]))
        self.asked.discard(name)
        self.ready.discard(name)


class World:
    def __init__(self, settings, gpus, seed=0):
        self.random, self.now, self.settings = random.Random(seed), 0.0, settings
        self.nodes = {r.name: Node(self, r) for r in expected_reports(settings, gpus).values()}
        self.silent, self.said_ready = set(), set()
        # The tasks that print, and those that compute.
        self.active, self.busy = set(), set()
        self.checkpoints = Checkpoints()
        self.sick_at = defaultdict(set)
        self.events, self.releases, self.exits = [], [], []

        self.coordinator = Coordinator(settings, list(self.nodes), 0, RunView(), NodeFacts())

    def is_driver(self, name):
        framework = framework_of(self.settings)
        role = name.rpartition(".")[2].partition("-")[0]
        return any(each.drives for each in framework.roles if each.name == role)

    def held(self, attempt):
        return next(
            (e.held for e in self.of_kind(events.AttemptStarted) if e.attempt == attempt), ""
        )

    def reachable(self):
        return [node for name, node in self.nodes.items() if name not in self.silent]

    def node_of(self, task):
        return next(node for node in self.nodes.values() if task in node.running)

    def of_kind(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    def deliver(self, chance=1.0):
        """Pass on waiting messages and orders, stopping at random unless `chance` is 1."""
        while self.random.random() < chance:
            self.collect()
            busy = [(n, box) for n in self.reachable() for box in (n.up, n.down) if box]
            if not busy:
                return
            node, box = self.random.choice(busy)
            if box is node.up:
                self.coordinator.receive(self.now, node.report.name, box.popleft())
            else:
                node.obey(box.popleft())

    def tick(self, seconds=TICK_SECONDS):
        for _ in range(round(seconds / TICK_SECONDS)):
            self.now += TICK_SECONDS
            for node in self.reachable():
                active, busy = (tuple(node.running.keys() & s) for s in (self.active, self.busy))
                beat = messages.Heartbeat(self.now, active, (*busy, *active))
                self.coordinator.receive(self.now, node.report.name, beat)
            self.coordinator.tick(self.now)
            self.collect()

    def collect(self):
        state = self.coordinator.state
        for names, order in state.orders:
            for name in names:
                self.nodes[name].down.append(order)
        self.events += state.events
        state.orders.clear()
        state.events.clear()

    def wind_down(self):
        """Let the tasks that were asked to stop do so."""
        self.deliver()
        for node in self.reachable():
            for name in sorted(node.asked):
                node.exit(name, -15)
        self.deliver()
