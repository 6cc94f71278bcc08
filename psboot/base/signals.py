"""What each signal means to an agent."""

import signal

# Slurm may deliver a signal to every process of a step, and this one is ignored by default.
CANCEL_SIGNAL = signal.SIGURG
STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, CANCEL_SIGNAL}
# These are the trainer's, and psboot passes them on.
USER_SIGNALS = {signal.SIGUSR1, signal.SIGUSR2}
