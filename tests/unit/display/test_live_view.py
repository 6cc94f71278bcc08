"""The live view of a large run on a small terminal."""

import io

from rich.console import Console, Group

from psboot.display.live import render
from psboot.plan.tasks import Task
from psboot.protocol import events
from psboot.runs.view import RunView
from psboot.spec.settings import Settings


def test_a_thousand_tasks_fit_80_by_24_and_the_late_node_comes_first():
    nodes = tuple(f"a-long-node-name-{rank:03}" for rank in range(125))
    tasks = tuple(Task("worker", n, nodes[n // 8], n // 8, gpus=(str(n % 8),)) for n in range(1000))
    uses = tuple(events.GpuUse(t.node, t.gpus[0], t.name, 93, 2**35, 80 * 2**30) for t in tasks)
    process = events.Process("login", 1, 0)
    happened = [
        events.Launched(nodes, "7", "0", 0, process),
        *(events.NodeJoined(node, 8) for node in nodes),
        events.AttemptStarted(0, tasks, held="worker-0"),
        *(events.TaskStarted(task.name, 0, 1) for task in tasks[1:]),
        *(events.TaskReady(task.name, 0) for task in tasks[1:] if task.index != 777),
        events.GpuReport(uses),
    ]
    view = RunView([events.Record.now(events.Submitted("s", process))])
    view.update(events.Record.now(event, "s.0") for event in happened)
    screen = io.StringIO()
    parts = render(Settings("[big]", "/runs/big", num_nodes=125), view, rows=16)
    Console(file=screen, width=80).print(Group(*parts))
    lines = screen.getvalue().splitlines()

    assert len(lines) <= 24
    assert "…" not in screen.getvalue()
    assert lines[0].startswith("[big] (starting, job 7")
    assert lines[1] == "holding worker-0; waiting for worker-777 to be ready"
    assert [line.split()[0] for line in lines[3:5]] == [nodes[0], nodes[97]]
    assert lines[3].split()[-5:] == ["93%", "256.0", "/", "640.0", "GiB"]
    assert lines[-1] == "all 125 nodes: 1 waiting, 1 running, 998 ready; GPU use 93%"
