"""Loads what an agent needs first: the run's settings, the TLS key and the node's identity."""

import os
import signal
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future

from msgspec import Struct
from msgspec.structs import replace

from psboot.backends.identity import Identity, find_hosts
from psboot.base.errors import Refused
from psboot.base.signals import STOP_SIGNALS
from psboot.protocol.node_facts import LAUNCH_VARIABLE, NodeFacts
from psboot.runs.folder import RunFolder
from psboot.spec.settings import Settings
from psboot.spec.submission import made_at

# NFS can hide a new file for a minute.
_NFS_WAIT_SECONDS = 70
_MIN_WAIT_SECONDS = 3


class AgentConfig(Struct, frozen=True):
    """An agent's inputs. `environ` is the environment that the agent was started with."""

    settings: Settings
    credentials: bytes
    folder: RunFolder
    identity: Identity
    environ: Mapping[str, str]
    hosts: "Future[tuple[str, str]]"

    @property
    def launch(self) -> str:
        """Return the name of this stay on the nodes. An attached run has only one."""
        return self.environ.get(LAUNCH_VARIABLE) or f"{self.settings.submission}.0"

    @property
    def facts(self) -> NodeFacts:
        return NodeFacts.read(self.environ)

    def log(self, stream: str) -> str:
        return self.folder.agent_log(self.identity.name, self.identity.job_id, stream)


def read_agent_config(
    run_dir: str, submission: str, identity: Identity, environ: Mapping[str, str]
) -> AgentConfig:
    settings, pem, folder = read_submission(run_dir, submission)
    settings = settings.on_nodes(identity.names)
    if not settings.detach:
        identity = replace(identity, restarts=0)  # Ignore the requeues of an enclosing job.
    hosts: Future[tuple[str, str]] = Future()

    def look_up_hosts() -> None:
        try:
            hosts.set_result(find_hosts(settings, identity, environ))
        except Exception as error:  # noqa: BLE001 - raised again where it is awaited
            hosts.set_exception(error)

    # In a thread, Slurm can answer while gRPC is being imported.
    threading.Thread(target=look_up_hosts, daemon=True).start()
    return AgentConfig(settings, pem, folder, identity, environ, hosts)


def read_submission(run_dir: str, submission: str) -> tuple[Settings, bytes, RunFolder]:
    """Return a submission's settings, key and pinned folder. Raises Refused."""
    settings, pem, folder = _wait_for_submission(run_dir, submission)
    folder.require_mine("start")  # A colleague may have replaced `meta` while the job was queued.
    return settings, pem, folder


def _wait_for_submission(run_dir: str, submission: str) -> tuple[Settings, bytes, RunFolder]:
    """Read the submission again and again, since NFS may show new files late."""
    folder, submitted_at = RunFolder(run_dir), made_at(submission)
    age = max(0, time.time() - submitted_at) if submitted_at else 0
    deadline, pause = time.monotonic() + max(_NFS_WAIT_SECONDS - age, _MIN_WAIT_SECONDS), 0.05
    while True:
        try:
            _refresh_listings(folder)
            settings, pem = folder.read_settings(), folder.read_key(submission)
            if settings.submission == submission and pem:
                return settings, pem, folder.pinned()
            if made_at(settings.submission) > submitted_at:
                break
            problem = "it belongs to another submission"
        except (OSError, Refused) as error:
            problem = str(error)
        if time.monotonic() > deadline or signal.sigtimedwait(STOP_SIGNALS, pause):
            raise Refused(
                f"cannot use the run folder {run_dir}: {problem}. It must stay where it is, "
                "on a file system that all nodes share (--base_folder)."
            )
        pause = min(2 * pause, 2)
    raise Refused(f"the run folder {run_dir} belongs to a later submission now.")


def _refresh_listings(folder: RunFolder) -> None:
    """Open the run folder, its parent and `meta`, so that NFS drops its cached listings."""
    for path in (os.path.dirname(folder.path), folder.path, folder.meta):
        os.close(os.open(path, os.O_RDONLY))
