"""The laptop's side of `psboot install`: says what to install, and packs this psboot as a wheel."""

import base64
import hashlib
import importlib.metadata
import io
import os
import zipfile
from pathlib import Path

from psboot import reference
from psboot.base.errors import Refused
from psboot.base.version import VERSION
from psboot.ssh.dependencies import read_dependencies
from psboot.ssh.session import Session

_WHEEL = b"Wheel-Version: 1.0\nGenerator: psboot\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def prepare_install(session: Session) -> bytes:
    """Add the dependencies to the session's request, and return the wheel. Raises Refused."""
    if extra := session.request.arguments[1:]:
        raise Refused(f"unexpected argument {extra[0]!r}. The form is `psboot install`.")
    if session.project:
        session.request.call.extend(read_dependencies(session.project.root))
    return own_wheel()


def own_wheel() -> bytes:
    """Return the installed psboot as a wheel, since the cluster may have no other source for it."""
    top, info = Path(__file__).parents[2], f"psboot-{VERSION}.dist-info"
    folders = {name: top / name for name in ("psboot", "hydra_plugins/psboot_launcher")}
    folders |= {f"psboot/_bundled/{n}": Path(reference.root(), n) for n in ("train", "flags")}
    files = {
        f"{name}/{path.relative_to(folder)}": path.read_bytes()
        for name, folder in folders.items()
        for path in sorted(folder.rglob("*"))
        if path.is_file() and "__pycache__" not in path.relative_to(folder).parts
    }
    try:
        installed = importlib.metadata.distribution("psboot")
    except importlib.metadata.PackageNotFoundError:
        raise Refused(f"this psboot is not installed. Type `pip install {top}` first.") from None
    for name in ("METADATA", "entry_points.txt"):
        files[f"{info}/{name}"] = (installed.read_text(name) or "").encode()
    files[f"{info}/WHEEL"] = _WHEEL
    lines = [f"{name},sha256={_digest(content)},{len(content)}" for name, content in files.items()]
    files[f"{info}/RECORD"] = os.fsencode("\n".join([*lines, f"{info}/RECORD,,", ""]))
    with zipfile.ZipFile(wheel := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return wheel.getvalue()


def _digest(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
