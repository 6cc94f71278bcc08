"""`psboot install` on a cluster that has no psboot, and the whole way from there."""

import contextlib
import os
import subprocess
import sys
import sysconfig
import zipfile

import pytest

from tests.lab.hosts import REPOSITORY, wait_for
from tests.lab.laptop import Laptop

PACKAGE = """
[build-system]
requires = ["setuptools"]
[project]
name = "model"
version = "1"
requires-python = ">=3.10"
dependencies = [{}]
"""


@pytest.fixture(scope="module")
def index(public_folder):
    """The variables under which pip and uv install from a folder, since the lab has no network."""
    folder = public_folder / "wheels"
    lines = (REPOSITORY / "requirements.txt").read_text().splitlines()
    needed = [line for line in lines if not line.startswith(("#", "tensorflow"))]
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--dest", folder]
    subprocess.run([*download, *needed, "matplotlib", "setuptools", "uv"], check=True)
    # This one lends TensorFlow from the tests' own environment, which saves minutes.
    with zipfile.ZipFile(folder / "lent-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("lent.pth", sysconfig.get_path("purelib"))
        wheel.writestr("lent-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: lent\nVersion: 1")
        wheel.writestr(
            "lent-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any"
        )
        wheel.writestr("lent-1.dist-info/RECORD", "")
    return (
        f"PIP_NO_INDEX=1 PIP_COMPILE=0 PIP_FIND_LINKS={folder} UV_OFFLINE=1 UV_FIND_LINKS={folder}"
    )


@pytest.fixture
def newcomer(shared_cluster, index):
    laptop = Laptop(shared_cluster, "/bin/tcsh", has_psboot=False, has_jump_host=True)
    with (laptop.home / ".profile").open("a") as profile:
        profile.write(f"export {index} PIP_CONFIG_FILE=/dev/null\n")
    with contextlib.closing(laptop):
        yield laptop


def test_the_whole_way_through_a_jump_host_and_tcsh(newcomer, lean):
    laptop, flags = newcomer, ("--num_nodes=2", "--gres=gpu:1", "--max_steps=10000000")
    laptop.write({"requirements.txt": "lent\n", "note.sh": "echo first; exec sleep 999"})
    laptop.commit()
    assert "Type `psboot install`" in laptop.psboot("list").text
    installed = laptop.psboot("install")
    assert installed.code == 0, installed.text

    launcher = laptop.launch(
        *flags, "--sidecar=note=sh note.sh", f"--env=PYTHONPATH={lean['PYTHONPATH']}"
    )
    wait_for(lambda: "loss" in launcher.text or launcher.popen.poll(), 200)
    laptop.cut_connection()
    assert "`psboot logs x --follow`" in launcher.wait().text
    follower = laptop.start("psboot", "logs", "x", "--follow")
    laptop.write({"note.sh": "echo second; exec sleep 999"})
    assert laptop.psboot("restart", "x").code == 0
    assert laptop.login.path("code", "note.sh").read_text().startswith("echo second")
    wait_for(lambda: "loss" in follower.text.partition("psboot: attempt 1")[2], 200)
    assert laptop.psboot("cancel", "x").code == 0

    assert follower.wait() == (0, laptop.login.path("logs", "worker-0.log").read_text())
    assert laptop.psboot("fetch", "x").code == 0
    assert "data:image" in laptop.path("report.html").read_text()
    assert laptop.on_login_node() == []


def test_a_package_and_a_lock_file(newcomer, index):
    laptop, command = newcomer, ("--", "python", "-m", "model")
    laptop.write({"pyproject.toml": PACKAGE.format('"not-in-the-index"')})
    laptop.write({"src/model/__init__.py": "", "src/model/__main__.py": "print('installed')"})
    assert laptop.psboot("install").code == 2
    assert (os.listdir(laptop.there), os.listdir(laptop.home / "tmp")) == (["tmp"], [])

    for name, dependency in (("x", ""), ("y", '"setuptools"')):
        laptop.write({"pyproject.toml": PACKAGE.format(dependency)})
        if dependency:
            assert laptop.run("env", *index.split(), "uv", "lock", "--no-index").code == 0
            assert "have changed since" in laptop.submit("--dry_run", *command).wait().text
        installed = laptop.psboot("install")
        assert installed.code == 0, installed.text
        laptop.write({"src/model/__main__.py": f"print('edited for {name}')"})

        result = laptop.submit(*command, name=name).wait()

        assert f"edited for {name}" in result.text
        assert "have changed since" not in result.text
