"""Gives a dead task's pid to bystanders, and lets psboot loose. Run it in a PID namespace."""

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
    known_as = procfs.stat(task.pid).id
    task.kill()
    task.wait()
    time.sleep(2 / os.sysconf("SC_CLK_TCK"))  # Pids never come round within one clock tick.
    return known_as


first, second = ended_task(), ended_task()
leader = in_session("exec sleep 300", first.pid)
# A daemon keeps the session of a leader that has exited.
parent = in_session("sleep 300 >/dev/null 2>&1 & echo $!", second.pid)
daemon = int(parent.communicate()[0])
task = in_session("env -i sleep 300 & echo $!; sleep 300", PSBOOT_OWNER="ours/worker-0/0/")
ours = int(task.stdout.readline())

procfs.send(first, signal.SIGKILL)
kill_remains("ours", [first, second, procfs.stat(task.pid).id])
fates = {"leader": leader.pid, "daemon": daemon, "ours": ours}
fates = {name: "alive" if procfs.stat(pid) else "gone" for name, pid in fates.items()}
print(json.dumps({"same pid": (leader.pid, parent.pid) == (first.pid, second.pid), **fates}))
