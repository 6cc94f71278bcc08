"""Runs the probe on every node and gathers what it finds."""

import contextlib
import json
import math
import os
import tempfile
import time
from collections.abc import Iterator

from msgspec import to_builtins

from psboot.backends.backend import Backend, Target
from psboot.base import codec, locks
from psboot.base.text import counted
from psboot.display.console import say
from psboot.doctor.findings import Finding
from psboot.doctor.probe import Done, Listening
from psboot.launcher.supervising.streams import Line, Streams
from psboot.slurm import srun_messages
from psboot.transport.wire import candidate_ports

_ROUND_SECONDS = 60


def check_cluster(backend: Backend, target: Target, base_folder: str) -> list[Finding]:
    """Run the probe on the target's nodes, and return their findings."""
    with _token_file(base_folder) as token:
        probes = _Probes(backend, target, token)
        try:
            probes.wait_for(probes.listening, target.settings.num_nodes)
            probes.tell(json.dumps(to_builtins(list(probes.listening.values()))))
            probes.wait_for(probes.done, len(probes.listening))
        finally:
            probes.close()
    findings = sorted(probes.findings, key=lambda finding: finding.subject)
    if missing := target.settings.num_nodes - len(probes.done):
        text = "\n      | ".join(
            [f"{counted(missing, 'node')} did not run the check", *probes.output[-10:]]
        )
        fix = f"Every node must see {target.settings.python}, with psboot installed for it."
        findings.append(Finding("FAIL", "nodes", text, fix))
    return findings


@contextlib.contextmanager
def _token_file(folder: str) -> Iterator[str]:
    """Create a file in the base folder for the nodes to look for, and yield its path.

    Afterwards, remove the file and any folders that were created for it.
    """
    missing, path = [], folder
    while not os.path.exists(path):
        missing.append(path)
        path = os.path.dirname(path)
    os.makedirs(folder, exist_ok=True)
    try:
        with tempfile.NamedTemporaryFile(dir=folder, prefix=".psboot-doctor-") as token:
            locks.try_lock(token.fileno())  # The nodes check that they see this lock.
            yield token.name
    finally:
        for path in missing:
            with contextlib.suppress(OSError):
                os.rmdir(path)


class _Probes:
    """The running probes, one on each node, and their answers so far."""

    def __init__(self, backend: Backend, target: Target, token: str) -> None:
        self.findings: list[Finding] = []
        self.output: list[str] = []
        self.listening: dict[int, Listening] = {}
        self.done: dict[int, Done] = {}
        settings = target.settings
        self._ended_nodes: set[str] = set()
        probe = [settings.python, "-m", "psboot.doctor.probe", token, settings.host_suffix]
        probe += map(str, candidate_ports(token, settings.control_ports))
        request = backend.request(target, probe)
        self._agents = backend.start(
            settings, request.argv, {**backend.environment(os.environ), **request.variables}
        )
        self._processes = self._agents.processes
        self._streams = Streams(self._processes)

    def wait_for(self, answers: dict[int, Listening] | dict[int, Done], count: int) -> None:
        """Wait until `count` probes have either answered or ended."""
        deadline = math.inf
        self._ended_nodes.clear()
        while self._streams.open and time.monotonic() < deadline:
            if len({self.listening[rank].node for rank in answers} | self._ended_nodes) >= count:
                return
            for line in self._streams.read(1):
                self._read(line)
            if self.findings:  # Time in the queue does not count towards the deadline.
                deadline = min(deadline, time.monotonic() + _ROUND_SECONDS)

    def tell(self, line: str) -> None:
        for process in self._processes:
            with contextlib.suppress(OSError):
                if process.stdin:
                    process.stdin.write(line.encode() + b"\n")

    def close(self) -> None:
        self.tell("")
        deadline = time.monotonic() + (2 if self.findings or self.output else 0)
        while self._streams.open and time.monotonic() < deadline:
            for line in self._streams.read(0.2):
                self._read(line)
        for process in self._processes:
            process.terminate()

    def _read(self, line: Line) -> None:
        if line.text is None:
            self._ended_nodes.update(filter(None, [self._agents.node_of(line.source)]))
            return
        text = line.text.decode(errors="replace")
        try:
            answer = codec.decode(text, Finding | Listening | Done)
        except ValueError:
            if job := srun_messages.queued_job(text):
                if "queued" in text:
                    say(f"job {job} is waiting in the queue; Ctrl-C gives up")
            elif not srun_messages.is_routine(text):
                self.output.append(text)
                self._ended_nodes.update(node for node, _ in srun_messages.ended_agents(text))
            return
        if isinstance(answer, Finding):
            self.findings.append(answer)
        elif isinstance(answer, Listening):
            self.listening[answer.rank] = answer
        else:
            self.done[answer.rank] = answer
