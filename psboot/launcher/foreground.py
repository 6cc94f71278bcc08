"""A run that the user stays with."""

import signal
import time

from psboot.backends.agent_processes import Agents
from psboot.base.signals import USER_SIGNALS
from psboot.display.console import open_console
from psboot.display.summary import summary
from psboot.launcher.run import RunLock
from psboot.launcher.streams import Signals
from psboot.launcher.supervisor import Supervisor
from psboot.protocol import events
from psboot.protocol.messages import PassOn
from psboot.runs.conclusion import EXIT_CODES
from psboot.runs.folder import RunFolder
from psboot.spec.settings import Settings

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, *USER_SIGNALS)
_MAX_QUEUE_CHECK_SECONDS = 30


def run_foreground(
    settings: Settings, folder: RunFolder, agents: Agents, signals: Signals, lock: RunLock
) -> int:
    """Show the run until it ends, and return the exit status."""
    with open_console(settings) as console:
        supervisor = Supervisor(settings, folder, agents, signals, console.observe)
        view = supervisor.view
        next_check, pause, interrupts = 0.0, 1, 0
        while supervisor.running:
            for number in signals.take():
                interrupts += number == signal.SIGINT
                if number in USER_SIGNALS:
                    agents.tell(PassOn(number))
                elif not view.cancel_requested:
                    supervisor.stop(events.Interrupted("cancelled", by="user"))
                elif number == signal.SIGINT and interrupts > 1:
                    console.say("killing all tasks")
                    supervisor.kill()
            supervisor.step()
            if agents.job and not supervisor.has_agents and time.monotonic() > next_check:
                info = agents.job.info_if_known()
                if info and info.waiting and view.job and info.reason != view.job.reason:
                    supervisor.record(events.Queued(agents.job.id, reason=info.reason))
                next_check = time.monotonic() + pause
                pause = min(2 * pause, _MAX_QUEUE_CHECK_SECONDS)
            console.refresh(view)
        ended, _ = supervisor.conclusion()
        supervisor.record(ended)
        if problem := supervisor.finish_log():
            console.say(problem)
        console.end_view()
        console.write("".join(f"{line}\n" for line in summary(settings, view)))
        # All that is left is to wait for the reader, which must hold up nobody else.
        lock.release()
        signals.restore()
    return EXIT_CODES.get(ended.state, 1)
