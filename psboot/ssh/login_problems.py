"""Explains why no psboot has answered on the login node."""

import re
import shlex

from psboot.base.errors import Refused
from psboot.base.text import printable
from psboot.base.version import VERSION
from psboot.ssh.target import Target

_SSH_ADVICE = {
    "Could not resolve hostname": "Check the name in --ssh, and ~/.ssh/config. On the cluster itself, add --ssh=.",
    "Host key verification failed": "Type `{ssh}`, and check the host's key with the site's.",
    "Permission denied|authentication failures": "Check your user name and key with `{ssh}`.",
    "": "Check the network and any VPN with `{ssh}`.",
}
_SCRIPT_PROBLEMS = {
    "folder": "{host} has no folder {folder} that you can enter. Check --ssh, or make it: {mkdir}",
    "python": "{host} has no Python {python}. Check --ssh_python, or type `{install}`.",
    "old_python": (
        "psboot needs Python 3.10 or later, and found none on {host}. Load one in your login "
        "shell's profile there, or name it with --ssh_python."
    ),
    "disk": "the temporary folder on {host} is full. Free some space, or set TMPDIR there.",
}


def login_problem(target: Target, output: str, ssh_errors: str, version: str = "") -> Refused:
    """Return the error, given what the login shell and ssh have printed, and psboot's version."""
    tried = re.search(r"^psboot tries (.*)\n((?s:.*))", output, re.MULTILINE)
    python = tried[1] if tried else target.python or "python3"
    names = {
        "host": target.host,
        "folder": target.folder,
        "python": python,
        "ssh": shlex.join(["ssh", target.host]),
        "mkdir": shlex.join(
            ["ssh", target.host, f"mkdir -p {shlex.quote(target.folder.removeprefix('~/'))}"]
        ),
        "install": install_command(target),
    }
    fix = f"Type `{names['install']}`" + (", and leave --ssh_python out." if target.python else ".")
    if problem := re.search(r"^psboot cannot start: (\w+)$", output, re.MULTILINE):
        message = _SCRIPT_PROBLEMS.get(problem[1], "").format_map(names)
    elif version or (tried and tried[2].startswith("psboot: ")):
        theirs = f"psboot {version}" if version else "an older psboot"
        message = f"{python} on {target.host} has {theirs}, and this is psboot {VERSION}. {fix}"
    elif tried and "No module named psboot" in tried[2]:
        message = f"{python} on {target.host} has no psboot. {fix}"
    elif tried and tried[2].strip():
        message = (
            f"psboot does not start with {python} on {target.host}: {_last_line(tried[2])}. {fix}"
        )
    elif not output.strip():
        advice = next(text for sign, text in _SSH_ADVICE.items() if re.search(sign, ssh_errors))
        said = _last_line(ssh_errors) or "the connection closed"
        message = f"cannot log in to {target.host}: {said}. {advice.format_map(names)}"
    else:
        message = (
            f"the login shell on {target.host} ended after: {_last_line(output)}. Its profile must "
            "not exit, or start another shell, unless it is interactive."
        )
    return Refused(printable(message))


def install_command(target: Target) -> str:
    flags = (flag for flag in target.typed_flags if flag.startswith("--ssh="))
    return shlex.join(["psboot", "install", *flags])


def _last_line(text: str) -> str:
    # Behind a jump host, ssh ends with a line that hides the cause.
    lines = [line for line in text.splitlines() if line.strip()]
    causes = [line for line in lines if not re.search(r"closed by|kex_exchange|forwarding", line)]
    return "".join((causes or lines)[-1:]).strip().removeprefix("ssh: ").rstrip(".")
