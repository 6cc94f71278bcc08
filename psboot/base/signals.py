"""The signals that stop or cancel an agent, and those that it forwards to the trainer."""

import signal

# Slurm may signal every process of a step. SIGURG is ignored by default, so it harms no task.
CANCEL_SIGNAL = signal.SIGURG
STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, CANCEL_SIGNAL}
# psboot forwards these to the trainer.
USER_SIGNALS = {signal.SIGUSR1, signal.SIGUSR2}
# The supervisor of an attached run acts on these.
FOREGROUND_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, *USER_SIGNALS)
