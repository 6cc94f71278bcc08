"""`make test-gpu`: runs the checks in a temporary folder, with the bundle's packages if there are any."""

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import bundle


def has_card():
    if not shutil.which("nvidia-smi"):
        return False
    return b"GPU-" in subprocess.run(["nvidia-smi", "-L"], capture_output=True, check=False).stdout


def main():
    if not has_card():
        sys.exit("test-gpu has NOT PASSED: nvidia-smi finds no NVIDIA card on this machine.")
    if not importlib.util.find_spec("torch"):
        sys.exit(
            f"test-gpu has NOT PASSED: {sys.executable} has no PyTorch. Name another, as PYTHON=PATH."
        )
    with tempfile.TemporaryDirectory(prefix="test-gpu-") as folder:
        site = Path(folder, "site-packages")
        bundle.unpack(Path(sys.argv[1]) if sys.argv[1:] else bundle.WHEELS, site)
        paths = [str(bundle.TOP), str(site), *filter(None, [os.environ.get("PYTHONPATH")])]
        # The user's flag files and remembered nodes stay out of it.
        env = {
            **os.environ,
            "PYTHONPATH": ":".join(paths),
            "XDG_CONFIG_HOME": folder,
            "XDG_STATE_HOME": folder,
        }
        if subprocess.run(
            [sys.executable, "-c", "import grpc, msgspec, pynvml"],
            env=env,
            capture_output=True,
            check=False,
        ).returncode:
            sys.exit(
                "test-gpu has NOT PASSED: psboot's dependencies are missing. Run `make gpu-bundle` first."
            )
        checks = Path(__file__).resolve().with_name("checks.py")
        sys.exit(
            subprocess.run([sys.executable, checks], cwd=folder, env=env, check=False).returncode
        )


if __name__ == "__main__":
    main()
