import itertools
import os
import sys
from types import SimpleNamespace

import pytest

from psboot.backends.agent_processes import AgentProcesses, start_process
from psboot.launcher.supervising.supervisor import Supervisor
from psboot.protocol import events
from psboot.runs.event_log import EventLog
from psboot.runs.folder import RunFolder
from psboot.spec.settings import Settings

NODE_DOWN = (
    "salloc: error: Node failure on gpu02",
    "salloc: Job allocation 7 has been revoked.",
    "slurmstepd-gpu01: error: *** STEP 7.0 ON gpu01 CANCELLED AT 2025-01-01T00:00:00 ***",
)


class Recorded(AgentProcesses):
    def ask_to_leave(self):
        self.abandon()

    def end(self):
        self.abandon()


@pytest.mark.parametrize("lines", list(itertools.permutations(NODE_DOWN)))
def test_a_node_failure_is_no_cancel_in_whatever_order_slurm_tells_it(tmp_path, lines):
    folder = RunFolder(str(tmp_path))
    folder.create()
    EventLog(folder, "s").add(events.Submitted("s", events.Process.current(), (), ""))
    srun = start_process(
        [sys.executable, "-c", "import sys; sys.exit(sys.argv[1])", "\n".join(lines)], {}
    )
    agents = Recorded([srun])
    agents.job = SimpleNamespace(info_if_known=lambda: None)
    viewer = SimpleNamespace(observe=lambda *_: None)
    signals = SimpleNamespace(descriptor=os.pipe()[0])
    supervisor = Supervisor(
        Settings("x", str(tmp_path), submission="s"), folder, agents, signals, viewer
    )
    while supervisor.running:
        supervisor.step()

    ended, _ = supervisor.conclusion()

    assert (ended.state, ended.failure.reason) == (
        "failed",
        "node gpu02 was lost: Slurm set it DOWN",
    )
