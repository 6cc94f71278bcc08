"""Checks that psboot's cleanup spares processes that reuse a dead task's pid.

It prints which processes survived. Run it only in a PID namespace.
"""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

from psboot.agent.processes.watchdog import kill_remains
from psboot.base import procfs


def in_session(script, pid=None, **env):
    if pid:
        Path("/proc/sys/kernel/ns_last_pid").write_text(str(pid - 1))
    return subprocess.Popen(
        ["sh", "-c", script], start_new_session=True, stdout=subprocess.PIPE, env=os.environ | env
    )


def ended_task():
    task = in_session("exec sleep 300")
    process_id = procfs.stat(task.pid).id
    task.kill()
    task.wait()
    time.sleep(2 / os.sysconf("SC_CLK_TCK"))  # Pids are never reused within one clock tick.
    return process_id


first, second = ended_task(), ended_task()
leader = in_session("exec sleep 300", first.pid)
# A daemon keeps the session of a leader that has exited.
parent = in_session("sleep 300 >/dev/null 2>&1 & echo $!", second.pid)
daemon = int(parent.communicate()[0])
task = in_session("env -i sleep 300 & echo $!; sleep 300", PSBOOT_OWNER="ours/worker-0/0/")
task_child = int(task.stdout.readline())

procfs.send(first, signal.SIGKILL)
kill_remains("ours", [first, second, procfs.stat(task.pid).id])
states = {"leader": leader.pid, "daemon": daemon, "task child": task_child}
states = {name: "alive" if procfs.stat(pid) else "gone" for name, pid in states.items()}
print(json.dumps({"same pid": (leader.pid, parent.pid) == (first.pid, second.pid), **states}))
