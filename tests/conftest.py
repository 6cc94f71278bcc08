"""Fixtures: hosts to run psboot on (local or in a Slurm lab), and a stand-in GPU driver."""

import contextlib
import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.lab import hosts
from tests.lab.laptop import Laptop


def pytest_itemcollected(item):
    if item.path.is_relative_to(hosts.HERE.parent / "unit"):
        item.add_marker(pytest.mark.quick)
    if {"shared_cluster", "own_slurm", "user_slurm"} & set(getattr(item, "fixturenames", ())):
        item.add_marker(pytest.mark.slurm)


def _require_cluster():
    if reason := hosts.why_no_cluster():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def shared_cluster():
    _require_cluster()
    with hosts.cluster("2,2,2,2") as cluster:
        yield cluster


@pytest.fixture
def local(tmp_path):
    """This machine with the local backend, in a PID namespace when run as root."""
    with (
        hosts.pid_namespace() as namespace,
        contextlib.closing(hosts.Host(tmp_path, namespace=namespace)) as host,
    ):
        yield host


@pytest.fixture
def slurm(tmp_path, shared_cluster):
    """A shared lab of four nodes with two GPUs each. A test that changes it takes `own_slurm`."""
    with contextlib.closing(hosts.Host(tmp_path, shared_cluster)) as host:
        yield host


@pytest.fixture
def own_slurm(tmp_path):
    """A function that starts a lab for this test alone. It takes `hosts.cluster`'s arguments."""
    _require_cluster()
    with contextlib.ExitStack() as stack:
        yield lambda *options: hosts.Host(tmp_path, stack.enter_context(hosts.cluster(*options)))


@pytest.fixture
def user_slurm():
    """Like `own_slurm`, for a plain user. Root sees hidden things, and may do what others may not."""
    _require_cluster()
    with contextlib.ExitStack() as stack:
        yield lambda *args: hosts.Host.of_plain_user(stack.enter_context(hosts.cluster(*args)))


@pytest.fixture
def user(shared_cluster):
    """Like `slurm`, for a plain user."""
    with contextlib.closing(hosts.Host.of_plain_user(shared_cluster)) as host:
        yield host


@pytest.fixture
def laptop(shared_cluster):
    """A laptop from which a plain user reaches the shared lab over ssh."""
    with contextlib.closing(Laptop(shared_cluster)) as host:
        yield host


@pytest.fixture(params=["local", pytest.param("slurm", marks=pytest.mark.slurm)])
def host(request):
    """Runs a test twice: on `local` and on `slurm`."""
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def public_folder():
    """A temporary folder that every user can read, unlike pytest's own."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        yield Path(folder)


@pytest.fixture(scope="session")
def driver(public_folder):
    """The variables under which pynvml finds the stand-in driver on this machine."""
    folder = public_folder / "driver"
    folder.mkdir()
    _compile("fake_nvml.c", folder / "libnvidia-ml.so.1")
    return {"LD_LIBRARY_PATH": str(folder), "FAKE_NVML_COUNT": "8"}


@pytest.fixture
def libcuda(tmp_path):
    """The stand-in for CUDA's driver, which a task can load as ./libcuda.so.1."""
    _compile("fake_cuda.c", tmp_path / "libcuda.so.1")


@pytest.fixture
def local_locks(tmp_path):
    """The variables under which no process sees another's file locks."""
    _compile("local_locks.c", tmp_path / "local_locks.so")
    return {"LD_PRELOAD": str(tmp_path / "local_locks.so")}


def _compile(source, library):
    options = ("-shared", "-fPIC", f"-Wl,-soname,{library.name}")
    subprocess.run(["gcc", *options, "-o", library, hosts.HERE / source], check=True)


@pytest.fixture(scope="session")
def lean(public_folder):
    """The variables under which TensorFlow starts as if installed alone, in far less time.

    TensorFlow imports these packages if it finds them. The README's test does not hide them.
    """
    folder = public_folder / "lean"
    folder.mkdir()
    for name in ("jax", "matplotlib", "scipy"):
        (folder / f"{name}.py").write_text(f"raise ModuleNotFoundError(name={name!r})")
    return {"PYTHONPATH": str(folder)}


def pytest_collection_modifyitems(items):
    """Start with the tests that need a longer time limit, so that none runs alone at the end."""
    items.sort(key=lambda item: item.get_closest_marker("timeout") is None)
