"""A stand-in laptop beside a Slurm lab, and a real sshd on the lab's login host."""

import contextlib
import pwd
import shlex
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

import psutil

from tests.lab.hosts import HERE, Background, Cluster, Host, Result, wait_for

# What pip needs to reach an index, for the tests of `install`.
_PIP_VARIABLES = ("PIP_", "UV_", "SSL_CERT", "REQUESTS_CA")


class Laptop(Host):
    """A project folder whose psboot.flags names `hpc`, and which sees neither Slurm nor `there`.

    `login` is the plain user on the cluster, in the project's folder. That user's login shell
    prints a banner, and only it finds Slurm.
    """

    def __init__(
        self,
        cluster: Cluster,
        shell: str = "/bin/bash",
        *,
        has_psboot: bool = True,
        has_jump_host: bool = False,
    ) -> None:
        home = Host.of_plain_user(cluster)
        self.home, self.there = home.folder, home.folder / "project"
        self.there.mkdir()
        self.login = Host(self.there, cluster, user=home.env["USER"])
        self.own = Path(cluster.env["CLUSTER_DIR"], f"laptop-{uuid.uuid4().hex[:8]}")
        (self.own / "project").mkdir(parents=True)
        super().__init__(self.own, cluster)
        self.folder, self.enter[-1] = self.own / "project", str(self.own / "project")
        self._write_profile(has_psboot=has_psboot)
        self._set_up_ssh(shell, has_jump_host=has_jump_host)
        for name in ("SLURM_CONF", "LD_LIBRARY_PATH"):
            del self.env[name]
        self.env |= {"HOME": str(self.own), "PATH": f"{self.own}/bin:{self.env['PATH']}"}
        hide = 'mount -t tmpfs tmpfs "$0" && exec "$@"'
        self.enter += ["unshare", "--mount", "sh", "-c", hide, str(self.home)]
        self.write({"psboot.flags": f"--ssh=hpc:{self.there}\n", ".gitignore": "data\n.env\n"})

    def write(self, files: dict[str, str], *, on_cluster: bool = False) -> None:
        for name, text in files.items():
            if on_cluster:
                self.login.run(
                    "sh", "-c", 'mkdir -p "$(dirname "$0")"; printf %s "$1" >"$0"', name, text
                )
            else:
                (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                (self.folder / name).write_text(text)

    def commit(self) -> None:
        git = "git -c user.name=a -c user.email=a@b"
        assert self.run("sh", "-c", f"git init -q . && git add . && {git} commit -qm one").code == 0

    def submit(self, *arguments: object, name: str = "x") -> Background:
        return self.launch("--framework=plain", "--gres=gpu:1", *arguments, name=name)

    def as_on_a_mac(self, program: str, *arguments: str) -> Result:
        return self.run(sys.executable, HERE / "like_a_mac.py", program, *arguments)

    def set_ssh(self, body: str = 'exec "${real[@]}" "$@"') -> None:
        """Make this bash script the laptop's ssh. In it, the array `real` is the true one."""
        real = shlex.join([shutil.which("ssh") or "ssh", "-F", f"{self.own}/config_of_ssh"])
        (self.own / "bin").mkdir(exist_ok=True)
        (self.own / "bin" / "ssh").write_text(f"#!/bin/bash\nreal=({real})\n{body}\n")
        (self.own / "bin" / "ssh").chmod(0o755)

    def delay(self, round_trip: float) -> None:
        proxy = f"{sys.executable} -S {HERE / 'delay.py'} %h %p {round_trip / 2}"
        with (self.own / "config_of_ssh").open("a") as config:
            config.write(f"Host hpc\nProxyCommand {proxy}\n")

    def logins(self) -> int:
        return (self.own / "hpc.log").read_text().count("Accepted")

    def cut_connection(self) -> None:
        for process in self.processes():
            if process.name() == "ssh":
                process.kill()

    def on_login_node(self) -> list[str]:
        """Return the processes that a connection has left on the login host."""
        found = []
        for process in self.login.processes():
            with contextlib.suppress(psutil.Error):
                if "SLURM_JOB_ID" not in process.environ():
                    found.append(" ".join(process.cmdline()))
        return found

    def close(self) -> None:
        self.login.close()
        self.cluster = None
        super().close()

    def _write_profile(self, *, has_psboot: bool) -> None:
        env = self.login.env
        names = [
            name
            for name in env
            if name.startswith(("SLURM", "LD_", "LAB_", "FAKE_", "XDG_", *_PIP_VARIABLES))
        ]
        programs = Path(sys.executable).parent if has_psboot else Path(sys.base_prefix, "bin")
        values = {name: env[name] for name in names} | {
            "PATH": f"{programs}:/usr/bin:/bin",
            "TMPDIR": str(self.home / "tmp"),
        }
        exports = shlex.join(f"{name}={value}" for name, value in values.items())
        (self.home / ".profile").write_text(
            f"echo Welcome; echo Quota >&2; read -r _; export {exports}\n"
        )

    def _set_up_ssh(self, shell: str, *, has_jump_host: bool) -> None:
        own, user = self.own, pwd.getpwnam(self.login.env["USER"])
        for name in ("host_key", "key"):
            subprocess.run(["ssh-keygen", "-qN", "", "-t", "ed25519", "-f", own / name], check=True)
        entry = f"{user.pw_name}:x:{user.pw_uid}:{self.home.stat().st_gid}::{self.home}:{shell}\n"
        others = [
            line
            for line in Path("/etc/passwd").read_text().splitlines(keepends=True)
            if not line.startswith(f"{user.pw_name}:")
        ]
        (own / "passwd").write_text("".join([*others, entry]))
        (own / "known").write_text(f"* {(own / 'host_key.pub').read_text()}")
        config = ["Host hpc", "ProxyJump jump"] if has_jump_host else []
        start = f'mkdir -p /run/sshd && mount --bind {own}/passwd /etc/passwd && exec /usr/sbin/sshd "$@"'
        for index, name in enumerate(("hpc", "jump")[: 1 + has_jump_host]):
            # Each laptop has loopback addresses of its own.
            address = f"127.{int(own.name[-2:], 16)}.{int(own.name[-4:-2], 16)}.{2 + index}"
            options = (
                f"HostKey={own}/host_key",
                f"AuthorizedKeysFile={own}/key.pub",
                "StrictModes=no",
                "PidFile=none",
                f"ListenAddress={address}",
            )
            words = (
                "-D",
                "-f",
                "/dev/null",
                "-E",
                f"{own}/{name}.log",
                *(f"-o{option}" for option in options),
            )
            self.sshd = self.start("unshare", "--mount", "sh", "-c", start, "sshd", *words)
            log = own / f"{name}.log"
            wait_for(lambda log=log: log.exists() and "listening" in log.read_text())
            config += [f"Host {name}", f"HostName {address}"]
        config += [
            "Host *",
            f"User {user.pw_name}",
            f"IdentityFile {own}/key",
            f"UserKnownHostsFile {own}/known",
            "BatchMode yes",
        ]
        (own / "config_of_ssh").write_text("\n".join([*config, ""]))
        self.set_ssh()
