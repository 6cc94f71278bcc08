"""The real coordinator, in a process of its own, against made-up agents over real gRPC."""

import asyncio
import os
import resource
import sys
import tempfile
import time
from collections import Counter

import psutil
from msgspec.structs import replace

from psboot.agent.tasks.task_progress import sample_interval
from psboot.base import codec, procfs
from psboot.coordinator.recorder import Recorder
from psboot.coordinator.runtime import CoordinatorRuntime
from psboot.plan.tasks import NodeReport
from psboot.protocol import events, messages
from psboot.protocol.node_facts import NodeFacts
from psboot.protocol.packed_cluster import PackedCluster
from psboot.runs.event_log import EventLog
from psboot.runs.folder import RunFolder
from psboot.runs.view import RunView
from psboot.spec.settings import Settings
from psboot.transport import credentials
from psboot.transport.client import Client

_GPUS = tuple("01234567")
_IDLE_SECONDS = 20


def _settings(run_dir: str, size: int) -> Settings:
    settings = Settings("scale", run_dir, num_nodes=size, synchronous=True)
    return replace(settings, node_timeout=settings.usual_node_timeout)


def _names(size: int) -> list[str]:
    return [f"gpu-node-{rank:04}" for rank in range(size)]


async def _coordinate(run_dir: str, size: int) -> None:
    folder = RunFolder(run_dir)
    recorder = Recorder(run_dir, EventLog(folder), len)
    service = CoordinatorRuntime(
        _settings(run_dir, size), _names(size), recorder, RunView(), NodeFacts()
    )
    print(await service.server.listen("127.0.0.1", folder.read_key("") or b""), flush=True)
    await service.finished()
    await asyncio.to_thread(sys.stdin.read)  # Stay to be measured.
    os._exit(0)


class _Fleet:
    """Counts the orders that all agents got."""

    def __init__(self) -> None:
        self.orders: Counter[type] = Counter()
        self.spec: PackedCluster | None = None
        self.news = asyncio.Event()

    async def got(self, kind: type, count: int) -> float:
        while self.orders[kind] < count:
            self.news.clear()
            await self.news.wait()
        return time.monotonic()


class _Agent:
    """Says all that a real agent would, at once."""

    def __init__(self, name: str, launch: str, pem: bytes, fleet: _Fleet, nodes: int) -> None:
        self.link = Client(messages.Hello(launch, name), pem, self._obey, nodes)
        self.tasks: list[str] = []
        self._report = NodeReport(name, name, _GPUS, tuple(range(2220, 2229)))
        self._fleet = fleet

    async def run(self, port: int, settings: Settings) -> None:
        name = self._report.name
        uses = tuple(events.GpuUse(name, gpu, "worker", 90, 2**33, 2**35) for gpu in _GPUS)
        self.link.send(messages.Joined(self._report, time.time()))
        talking = asyncio.create_task(self.link.run("127.0.0.1", [port]))
        next_sample, next_vitals, next_step, step = 0.0, 0.0, 0.0, 0
        try:
            while True:
                self.link.beat(messages.Heartbeat(time.time(), tuple(self.tasks)))
                if self.tasks and time.monotonic() > next_sample:
                    next_sample = time.monotonic() + max(
                        settings.gpu_log_interval, settings.report_interval
                    )
                    self.link.send(events.GpuReport(uses))
                if self.tasks and time.monotonic() > next_vitals:
                    next_vitals = time.monotonic() + settings.report_interval
                    self.link.send(
                        events.Vitals(
                            tuple(events.TaskVitals(task, 0, step=step) for task in self.tasks)
                        )
                    )
                if self.tasks and time.monotonic() > next_step:
                    next_step, step = time.monotonic() + sample_interval(settings), step + 1
                    for task in self.tasks:
                        self.link.send(
                            messages.Sample(task, 0, step, 0, {"loss": 0.5}, time.time())
                        )
                await asyncio.sleep(settings.heartbeat_interval)
        finally:
            talking.cancel()

    def _obey(self, order: messages.Order) -> None:
        match order:
            case PackedCluster():
                self._fleet.spec = order
            case messages.Start():
                self.tasks += [task.name for task in order.tasks]
                for name in (task.name for task in order.tasks):
                    self.link.send(events.TaskStarted(name, 0, 1))
                    self.link.send(events.TaskReady(name, 0))
            case messages.Stop():
                for name in order.tasks:
                    self.link.send(messages.TaskExited(name, 0, -15, time.time(), asked=True))
            case messages.Clear():
                self.link.send(messages.Cleared(0, self._report.ports))
        self._fleet.orders[type(order)] += 1
        self._fleet.news.set()


async def measure(size: int) -> dict[str, float]:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with tempfile.TemporaryDirectory() as run_dir:
        folder, pem, pipe = RunFolder(run_dir), credentials.generate(), asyncio.subprocess.PIPE
        folder.create()
        folder.write_key("", pem)
        command = (sys.executable, "-m", "benchmarks.simulated_agents", run_dir, str(size))
        child = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe)
        port = int(await child.stdout.readline() if child.stdout else 0)
        fleet = _Fleet()
        agents = [_Agent(name, run_dir, pem, fleet, size) for name in _names(size)]
        work = [asyncio.create_task(agent.run(port, _settings(run_dir, size))) for agent in agents]
        try:
            return await asyncio.wait_for(_phases(psutil.Process(child.pid), agents, fleet), 900)
        finally:
            child.kill()
            for task in work:
                task.cancel()
            await child.wait()


async def _phases(process: psutil.Process, agents: list[_Agent], fleet: _Fleet) -> dict[str, float]:
    def cpu() -> float:
        return sum(process.cpu_times()[:2])

    size, began, at_first, empty = len(agents), time.monotonic(), cpu(), process.memory_info().rss
    # The last start is that of the chief.
    released, at_release = await fleet.got(messages.Start, size + 1), cpu()
    idle_seconds = max(_IDLE_SECONDS, _settings("", size).report_interval)
    await asyncio.sleep(idle_seconds)
    if fleet.orders[messages.Stop]:
        raise RuntimeError("the coordinator stopped a healthy run")
    failed, at_failure = time.monotonic(), cpu()
    agents[-1].link.send(messages.TaskExited(agents[-1].tasks.pop(), 0, 1, time.time()))
    stopped = await fleet.got(messages.Stop, size)
    finished = await fleet.got(messages.Finish, size)
    peak = 1024 * int(procfs.read(process.pid, "status").split(b"VmHWM:")[1].split()[0])
    return {
        "spec sent to each agent (kB)": len(codec.encode(fleet.spec)) / 1e3,
        "first dial to the chief's release (s)": released - began,
        "failure to Stop on every node (s)": stopped - failed,
        "failure to the end (s)": finished - failed,
        "CPU per agent, start-up (ms)": 1e3 * (at_release - at_first) / size,
        "CPU per agent, idle (ms per s)": 1e3 * (at_failure - at_release) / size / idle_seconds,
        "CPU per agent, failure (ms)": 1e3 * (cpu() - at_failure) / size,
        "peak memory (MB)": peak / 1e6,
        "memory per agent (kB)": (peak - empty) / 1e3 / size,
    }


if __name__ == "__main__":
    asyncio.run(_coordinate(sys.argv[1], int(sys.argv[2])))
