"""`make gpu-bundle`: packs all that `make test-gpu` needs beside PyTorch, for a machine offline."""

import json
import platform
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

TOP = Path(__file__).resolve().parents[2]
WHEELS = TOP / "dist" / "gpu-wheels"
MAX_BYTES = 50_000_000
PYTHONS = ("3.10", "3.11", "3.12", "3.13")


def download(wheels, pythons=PYTHONS, machine=None):
    """Download psboot's dependencies, and write down which wheels each Python takes."""
    lines = (TOP / "requirements.txt").read_text().splitlines()
    needed = [line for line in lines if not line.startswith(("#", "tensorflow"))]
    platforms = [
        f"--platform=manylinux{age}_{machine or platform.machine()}" for age in ("2014", "_2_28")
    ]
    names = {}
    shutil.rmtree(wheels, ignore_errors=True)
    for python in pythons:
        with tempfile.TemporaryDirectory() as folder:
            options = ("--quiet", "--only-binary=:all:", f"--python-version={python}", *platforms)
            pip = (sys.executable, "-m", "pip", "download", f"--dest={folder}")
            subprocess.run([*pip, *options, *needed], check=True)
            names[python] = [path.name for path in Path(folder).iterdir()]
            shutil.copytree(folder, wheels, dirs_exist_ok=True)
    (wheels / "by_python.json").write_text(json.dumps(names))


def unpack(wheels, folder):
    """Unpack this Python's wheels, if there are any. That needs neither pip nor root."""
    listing = wheels / "by_python.json"
    names = json.loads(listing.read_text()) if listing.exists() else {}
    for name in names.get("{}.{}".format(*sys.version_info), ()):
        shutil.unpack_archive(wheels / name, folder, "zip")


def main():
    download(WHEELS, machine="".join(sys.argv[1:]))
    with tarfile.open(path := TOP / "dist" / "psboot-gpu-test.tar.gz", "w:gz") as archive:
        for name in ("Makefile", "LICENSE", "psboot", "tests/gpu", "dist/gpu-wheels"):
            archive.add(
                TOP / name,
                f"psboot-gpu-test/{name}",
                filter=lambda entry: None if "__pycache__" in entry.name else entry,
            )
    print(f"{path}: {path.stat().st_size / 1e6:.1f} MB")
    if path.stat().st_size > MAX_BYTES:
        sys.exit(f"That is more than {MAX_BYTES / 1e6:.0f} MB.")


if __name__ == "__main__":
    main()
