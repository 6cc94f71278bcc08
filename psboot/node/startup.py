"""What an agent reads before anything else: its settings, its key and its place."""

import os
import signal
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass, replace

from psboot.control import credentials
from psboot.errors import UsageError
from psboot.node.identity import Identity, find_hosts
from psboot.plan.settings import Settings
from psboot.runs.folder import RunFolder

# Slurm may deliver a signal to every process of a step, and this one is ignored by default.
CANCEL_SIGNAL = signal.SIGURG
STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, CANCEL_SIGNAL}
# NFS can hide a new file for a minute.
_VISIBLE_SECONDS = 70


@dataclass(frozen=True)
class Startup:
    """`environ` is the environment as the agent got it."""

    settings: Settings
    credentials: bytes
    identity: Identity
    environ: Mapping[str, str]
    hosts: "Future[tuple[str, str]]"

    @property
    def launch(self) -> str:
        return f"{self.settings.submission}.{self.identity.restarts}"

    def log(self, stream: str) -> str:
        folder = RunFolder(self.settings.run_dir)
        return folder.agent_log(self.identity.name, self.identity.job_id, stream)


def read_startup(run_dir: str, submission: str, identity: Identity) -> Startup:
    settings, pem = read_submission(run_dir, submission)
    if not settings.detach:
        identity = replace(identity, restarts=0)  # Those of an enclosing job are not ours.
    environ = dict(os.environ)
    hosts: Future[tuple[str, str]] = Future()
    # Slurm answers while gRPC is being imported.
    threading.Thread(
        target=lambda: hosts.set_result(find_hosts(settings, identity, environ)), daemon=True
    ).start()
    return Startup(settings, pem, identity, environ, hosts)


def read_submission(run_dir: str, submission: str) -> tuple[Settings, bytes]:
    folder = RunFolder(run_dir)
    deadline, pause = time.monotonic() + _VISIBLE_SECONDS, 0.05
    while True:
        try:
            _refresh_listings(folder)
            settings, pem = folder.read_settings(), credentials.load(folder, submission)
            if settings.submission == submission and pem:
                return settings, pem
            problem = "it belongs to another submission"
        except (OSError, UsageError) as error:
            problem = str(error)
        if time.monotonic() > deadline or signal.sigtimedwait(STOP_SIGNALS, pause):
            raise UsageError(
                f"cannot use the run folder {run_dir}: {problem}. "
                "--base_folder must be on a file system that all nodes share."
            )
        pause = min(2 * pause, 2)


def _refresh_listings(folder: RunFolder) -> None:
    """Open the folders on the way, which makes NFS drop what it remembers of them."""
    for path in (os.path.dirname(folder.path), folder.path, folder.meta):
        os.close(os.open(path, os.O_RDONLY))
