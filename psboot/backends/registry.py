"""The list of backends, and the choice of one for a run."""

from collections.abc import Callable

from psboot.backends.allocation import AllocationBackend
from psboot.backends.backend import Backend, Target
from psboot.backends.local import LocalBackend, no_cluster
from psboot.backends.sbatch import SbatchBackend
from psboot.backends.srun import SrunBackend
from psboot.base.errors import Refused
from psboot.runs.folder import RunFolder
from psboot.slurm.user_options import checked
from psboot.spec.arguments import Given
from psboot.spec.settings import Settings
from psboot.spec.submission import owner_of

# `choose` tries them in this order.
BACKENDS: tuple[Backend, ...] = (
    AllocationBackend(),
    SbatchBackend(),
    SrunBackend(),
    LocalBackend(),
)
BACKEND_CHOICES = ("auto", *dict.fromkeys(backend.name for backend in BACKENDS))


def choose(settings: Settings, own: Given) -> tuple[Backend, Target]:
    """Return the first backend that accepts the run, and its target. Raises Refused."""
    settings = checked(settings, own)
    for backend in BACKENDS:
        if settings.backend in ("auto", backend.name) and (
            target := backend.negotiate(settings, own)
        ):
            return backend, target
    raise no_cluster(f"--backend={settings.backend}")


def backend_of(settings: Settings) -> Backend:
    """Return the backend that a submitted run is on."""
    for backend in BACKENDS:
        if backend.has_run(settings):
            return backend
    raise Refused(f"this psboot has no backend {settings.backend!r}. Upgrade it.")


def find_running(folder: RunFolder) -> list[Callable[[], object]]:
    """Return a way to stop each thing that runs of a damaged run. Raises SchedulerError."""
    submission, backends = owner_of(folder.path), {backend.name: backend for backend in BACKENDS}
    found = (
        backend.find_running(submission, folder) for backend in backends.values() if submission
    )
    return [stop for stops in found for stop in stops]
