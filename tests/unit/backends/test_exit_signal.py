"""A child gets one signal when its parent ends. A second one could leave srun's job queued."""

import subprocess
import sys

# Real-time signals are queued and not merged, so the child can count them.
CHILD = """
import signal, sys
def count():
    return len(list(iter(lambda: signal.sigtimedwait({signal.SIGRTMIN}, 0), None)))
print(count(), flush=True)
sys.stdin.read()
print(count())
"""
# The thread that starts the child ends first, and the process then ends with many threads.
PARENT = """
import os, signal, subprocess, sys, threading
from psboot.backends.exit_signal import ExitSignal
signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGRTMIN})
exit_signal = ExitSignal(signal.SIGRTMIN)
def start():
    child = [sys.executable, "-c", sys.argv[1]]
    subprocess.Popen(child, pass_fds=[exit_signal.reader.fileno()], preexec_fn=exit_signal.arm)
starter = threading.Thread(target=start)
starter.start()
starter.join()
for _ in range(8):
    threading.Thread(target=signal.pause).start()
signal.pause()
"""


def test_a_child_gets_one_signal_when_a_parent_with_threads_is_killed():
    argv = [sys.executable, "-c", PARENT, CHILD]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        while_alive = parent.stdout.readline()
        parent.kill()
        parent.wait()
        parent.stdin.close()

        assert (while_alive, parent.stdout.read()) == (b"0\n", b"1\n")
