"""Places to run psboot: this machine, or the login host of a throw-away Slurm cluster."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import psutil
import pytest

from psboot.runs.event_log import EventLog
from psboot.runs.folder import RunFolder
from psboot.runs.view import RunView

T = TypeVar("T")
HERE = Path(__file__).parent
REPOSITORY = HERE.parent.parent
PREEMPTION = ("--conf", "PreemptType=preempt/partition_prio", "--conf", "PreemptMode=REQUEUE")
# For a lab of four nodes. Only the backfill scheduler starts a heterogeneous job.
CPU_PARTITION = (
    *("--conf", "PartitionName=cpu Nodes=gpu04"),
    *("--conf", "SchedulerParameters=bf_interval=1,batch_sched_delay=0"),
)
ACCOUNTING = ("--accounting", "limits,qos")
# With these flags, a job stops at `Host.reach_time_limit`, and not after a fixed time.
ON_CUE = ("--time=30", "--warn_before=59")
_PLAIN_USER = "daemon"  # Slurm 26.05 gives `nobody` no account.
_OWNER_VARIABLE = "LAB_OWNER"
_NSENTER = shutil.which("nsenter") or "nsenter"  # Some tests empty PATH.
_TOOLS = ("slurmctld", "slurmd", "srun", "munged", "ip", "gcc", "nsenter", "pgrep", "slurmdbd")


def wait_for(condition: Callable[[], T | None], seconds: float = 120, every: float = 0.02) -> T:
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"still not so after {seconds} s")
        time.sleep(every)
    return value


def pids_named(processes: list[psutil.Process], name: str) -> set[int]:
    """Return the pids of the processes called `name`, skipping any that exit meanwhile."""
    matches: set[int] = set()
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.name() == name:
                matches.add(process.pid)
    return matches


class Result(NamedTuple):
    code: int
    text: str


class Background:
    """A command that is still running. Its stdout and stderr go to one file."""

    def __init__(self, argv: Sequence[str], env: Mapping[str, str], folder: Path) -> None:
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as this object
        self._is_wrapped = argv[0] == _NSENTER
        self.popen = subprocess.Popen(
            argv,
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=subprocess.STDOUT,
            cwd=folder,
            env=env,
        )

    @property
    def text(self) -> str:
        return os.pread(self._output.fileno(), 2**26, 0).decode(errors="replace")

    @property
    def process(self) -> psutil.Process:
        outer = psutil.Process(self.popen.pid)
        return wait_for(outer.children)[0] if self._is_wrapped else outer

    def resume(self) -> None:
        self.process.resume()
        self.popen.send_signal(signal.SIGCONT)  # nsenter stops when its child does.

    def wait(self, seconds: float = 240) -> Result:
        # Popen's own timed wait sleeps up to 50 ms at a time, which a benchmark would see.
        try:
            wait_for(lambda: self.popen.poll() is not None, seconds, every=0.005)
        except TimeoutError:
            raise TimeoutError(f"{self.popen.args!r} did not end:\n{self.text}") from None
        return Result(self.popen.returncode, self.text)


class Host:
    """Runs commands in one folder, and finds their descendants by an environment variable."""

    def __init__(
        self,
        folder: Path,
        cluster: "Cluster | None" = None,
        namespace: int | None = None,
        user: str = "",
    ) -> None:
        self.folder, self.cluster = folder, cluster
        init = cluster.pid if cluster else namespace
        self.is_isolated = init is not None
        # The prefix that runs a command in this host's namespaces.
        self.enter = [_NSENTER, f"--target={init}", "-m", "-u", "-n", "-p"] if init else []
        if user:
            self.enter += [
                "/usr/bin/setpriv",
                f"--reuid={user}",
                "--regid=nogroup",
                "--clear-groups",
            ]
        # Signals that nohup or a background shell ignores must not stay ignored.
        self.enter += ["/usr/bin/env", "--default-signal", "-C", str(folder)]
        self._owner = uuid.uuid4().hex
        (folder / "tmp").mkdir(exist_ok=True)
        for path in (folder, folder / "tmp") if user and folder.owner() == "root" else ():
            shutil.chown(path, user, "nogroup")
        inherited = ("SLURM", "PSBOOT", "CUDA", "PYTHONUNBUFFERED", "OMP_", "TF_")
        self.env = {
            **{name: value for name, value in os.environ.items() if not name.startswith(inherited)},
            **(cluster.env if cluster else {"CUDA_VISIBLE_DEVICES": ""}),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "XDG_CONFIG_HOME": str(folder / "config"),
            "XDG_STATE_HOME": str(folder / "state"),
            "TMPDIR": str(folder / "tmp"),
            **({"HOME": str(folder), "USER": user, "LOGNAME": user} if user else {}),
            _OWNER_VARIABLE: self._owner,
        }

    @classmethod
    def of_plain_user(cls, cluster: "Cluster") -> "Host":
        """Return the login host as a plain user sees it, in a new folder that others can read."""
        folder = Path(tempfile.mkdtemp(dir=cluster.env["CLUSTER_DIR"]))
        folder.chmod(0o755)
        return cls(folder, cluster, user=_PLAIN_USER)

    def as_user(self, user: str = "") -> "Host":
        """Return the same folder and cluster for another user, or else for root."""
        return Host(self.folder, self.cluster, user=user)

    def set_qos(self, *limits: str) -> None:
        """Make a new QOS with these limits the plain user's only one, in a lab with ACCOUNTING."""
        root, name = self.as_user(), f"site{uuid.uuid4().hex[:6]}"
        for change in (
            ("add", "qos", name, *limits),
            ("modify", "user", _PLAIN_USER, "set", f"qos={name}", f"defaultqos={name}"),
        ):
            if (result := root.run("sacctmgr", "-i", *change)).code:
                raise RuntimeError(result.text)
        wait_for(lambda: not self.run("sbatch", "--test-only", f"--qos={name}", "--wrap=:").code)

    def reconfigure(self, *lines: str) -> None:
        """Add to slurm.conf. From Slurm 23.11, the daemons start anew for that."""
        with Path(self.env["SLURM_CONF"]).open("a") as conf:
            conf.writelines(f"{line}\n" for line in lines)
        root, logs = self.as_user(), Path(self.env["CLUSTER_DIR"], "log")
        sizes = {log: log.stat().st_size for log in logs.glob("gpu*.log")}
        root.run("scontrol", "reconfigure")
        wait_for(lambda: all(log.stat().st_size > size for log, size in sizes.items()))
        wait_for(lambda: root.run("sinfo", "--all", "-ho%T").text.split() == ["idle"], every=0.1)

    def stand_in(self, **bodies: str) -> None:
        """Put a bash script in the place of each named command. In it, $real is the true one."""
        (folder := self.folder / "bin").mkdir(exist_ok=True)
        for name, body in bodies.items():
            (folder / name).write_text(f"#!/bin/bash\nreal={shutil.which(name)}\n{body}\n")
            (folder / name).chmod(0o755)
        self.env["PATH"] = f"{folder}:{self.env['PATH']}"

    def start(self, *argv: object, **env: str) -> Background:
        return Background([*self.enter, *map(str, argv)], {**self.env, **env}, self.folder)

    def run(self, *argv: object, **env: str) -> Result:
        return self.start(*argv, **env).wait()

    def run_on(self, node: str, *argv: object) -> Result:
        """Run a command in a node's mount namespace."""
        slurmd = Path(self.env["CLUSTER_DIR"], f"{node}.pid").read_text().strip()
        return self.run("nsenter", "-m", f"--target={slurmd}", *argv)

    def psboot(self, *arguments: object, **env: str) -> Result:
        return self.run(sys.executable, "-m", "psboot", *arguments, **env)

    def launch(self, *arguments: object, name: str = "x", **env: str) -> Background:
        backend = () if self.cluster else ("--backend=local",)
        flags = (*backend, f"--run_name={name}")
        return self.start(sys.executable, "-m", "psboot", *flags, *arguments, **env)

    def probe(self, body: str, file: str = "task.py") -> list[str]:
        """Write a tiny trainer, with the helpers of prelude.py, and return `-- python FILE`."""
        prelude = (HERE / "prelude.py").read_text()
        (self.folder / file).write_text(f"{prelude}\n{textwrap.dedent(body)}")
        return ["--", "python", file]

    def path(self, *parts: str, name: str = "x") -> Path:
        return self.folder.joinpath("runs", name, *parts)

    def result(self, folder: str = "train", name: str = "x") -> Any:
        return json.loads(self.path(folder, "result.json", name=name).read_text())

    def marks(self, label: str, name: str = "x") -> dict[str, Any]:
        """Return what each task passed to `mark(label, ...)`."""
        files = sorted(self.path("marks", label, name=name).glob("*.json"))
        return {file.stem: json.loads(file.read_text()) for file in files}

    def wait_for_marks(self, label: str, count: int, name: str = "x") -> dict[str, Any]:
        wait_for(lambda: len(self.marks(label, name)) >= count)
        return self.marks(label, name)

    def view(self, name: str = "x") -> RunView:
        return RunView(EventLog(RunFolder(str(self.path(name=name)))).read())

    def wait_for_state(self, *states: str, name: str = "x", attempt: int = -1) -> RunView:
        def reached() -> RunView | None:
            view = self.view(name)
            return view if view.state in states and view.attempt >= attempt else None

        return wait_for(reached, 200)

    def wait_for_end(self, name: str = "x") -> RunView:
        return wait_for(lambda: None if (view := self.view(name)).live else view, 200)

    def status(self, name: str = "x") -> Any:
        return json.loads(self.psboot("status", name, "--json").text)

    def processes(self) -> list[psutil.Process]:
        matches, mark = [], f"{_OWNER_VARIABLE}={self._owner}".encode()
        for pid in psutil.pids():
            with (
                contextlib.suppress(psutil.Error, OSError),
                open(f"/proc/{pid}/environ", "rb", 0) as file,
            ):
                if mark in file.read():
                    matches.append(psutil.Process(pid))
        return matches

    def process(self, pid: int | None) -> psutil.Process:
        """Find a process by the id that it has on this host."""
        for process in self.processes():
            with contextlib.suppress(OSError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                if status.split("NSpid:")[1].splitlines()[0].split()[-1] == str(pid):
                    return process
        raise psutil.NoSuchProcess(pid or 0)

    def agents(self) -> dict[str, psutil.Process]:
        matches: dict[str, psutil.Process] = {}
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                if process.cmdline()[1:5] == ["-m", "psboot", "--role", "node"]:
                    env = process.environ()
                    rank = env.get("PSBOOT_LOCAL_NODE", "").partition("/")[0]
                    matches.setdefault(f"local{rank}" if rank else env["SLURMD_NODENAME"], process)
        return matches

    def batch_script(self) -> psutil.Process:
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                if process.cmdline()[3:5] == ["--role", "batch"]:
                    return process
        raise psutil.NoSuchProcess(0)

    def leftovers(self, seconds: float = 0) -> list[str]:
        """Return the processes and temporary files that are still there after `seconds`."""

        def remains() -> list[str]:
            matches = [path.name for path in (self.folder / "tmp").glob("psboot-*")]
            for process in self.processes():
                with contextlib.suppress(psutil.Error):
                    matches.append(" ".join(process.cmdline()))
            return matches

        with contextlib.suppress(TimeoutError):
            wait_for(lambda: not remains(), seconds)
        return remains()

    def slurm_release(self) -> tuple[int, ...]:
        return tuple(map(int, self.run("sinfo", "--version").text.split()[-1].split(".")[:2]))

    def queue(self) -> list[str]:
        words = self.run("squeue", "--all", "--noheader", "--format=%T").text.split()
        return list(filter(str.isupper, words))  # Under PrivateData, squeue also prints a warning.

    def reach_time_limit(self, attempt: int) -> None:
        """Cut the time limit of a detached run with ON_CUE, until the attempt begins to stop."""
        before = self.wait_for_state("running", attempt=attempt)
        job = before.job_ids[0]
        self.as_user().run("scontrol", "update", f"JobId={job}", "TimeLimit=1")
        self.run("scancel", "--batch", "--signal=USR1", job)
        wait_for(lambda: (now := self.view()).interrupted or now.requeues > before.requeues)
        # A requeued job would keep the short limit, and be stopped again within a second.
        self.as_user().run("scontrol", "update", f"JobId={job}", "TimeLimit=30")

    def set_link(self, node: str, state: str) -> None:
        if (result := self.run("ip", "-n", node, "link", "set", "eth0", state)).code:
            raise RuntimeError(f"cannot set the link of {node} {state}: {result.text}")

    def set_down(self, node: str) -> None:
        self.run("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=fault")

    def drain(self, node: str) -> None:
        change = (f"NodeName={node}", "State=DRAIN", "Reason=repair")
        assert self.as_user().run("scontrol", "update", *change).code == 0

    def lose_node(self, node: str) -> None:
        """Cut a node off, and have Slurm give it up for good."""
        self.set_link(node, "down")
        # Slurm 26.05 may count the node's last answer late, and would then give it the next job.
        self.drain(node)
        self.set_down(node)

    def set_card(self, node: str, state: str, *, is_on: bool = True) -> None:
        """Set or clear a GPU state that fake_nvml.c defines, such as `sick_1`."""
        self.run_on(node, "touch" if is_on else "rm", f"{self.env['FAKE_NVML_COUNT_FILE']}.{state}")

    def add_priority_partition(self) -> None:
        """Add the partition `hi`, whose jobs preempt others in a lab started with PREEMPTION."""
        self.run("scontrol", "create", "PartitionName=hi", "Nodes=ALL", "PriorityTier=10")

    def controller(self) -> psutil.Process:
        init = psutil.Process(self.cluster.pid if self.cluster else None)
        return psutil.Process(min(pids_named(init.children(), "slurmctld")))

    def state_folder(self) -> str:
        lines = Path(self.env["SLURM_CONF"]).read_text().splitlines()
        return next(line for line in lines if line.startswith("StateSaveLoc")).partition("=")[2]

    def stop_controller(self) -> None:
        self.run("scontrol", "shutdown", "slurmctld")
        wait_for(lambda: self.run("pgrep", "-x", "slurmctld").code, every=0.1)

    def start_controller(self, *options: str) -> None:
        self.run("slurmctld", *options)
        wait_for(lambda: self.run("scontrol", "ping").code == 0, every=0.1)

    def close(self) -> None:
        if self.cluster and (jobs := self.run("squeue", "-ah", "--format=%i").text.split()):
            self.run("scancel", *jobs)
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.send_signal(signal.SIGKILL)


class Cluster(NamedTuple):
    """A running lab."""

    pid: int
    env: dict[str, str]


@contextlib.contextmanager
def pid_namespace() -> Iterator[int | None]:
    """Yield the init pid of a new PID namespace, which confines signals, or None without root."""
    if os.geteuid() != 0:
        yield None
        return
    # The shell reaps orphans only while it waits for a child.
    argv = [
        "unshare",
        "--pid",
        "--fork",
        "--kill-child",
        "--mount-proc",
        "sh",
        "-c",
        "echo; cat; :",
    ]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not (holder.stdout and holder.stdout.readline()):
            raise RuntimeError("cannot make a PID namespace")
        yield psutil.Process(holder.pid).children()[0].pid


def why_no_cluster() -> str | None:
    if os.geteuid() != 0:
        return "the Slurm lab needs root, for its namespaces"
    if missing := [tool for tool in _TOOLS if not shutil.which(tool)]:
        return f"the Slurm lab needs {', '.join(missing)}; `make test` installs them as root"
    return None


@contextlib.contextmanager
def cluster(gpus: str, *options: str) -> Iterator[Cluster]:
    """Start a Slurm lab. `gpus` lists each node's GPUs, and `options` go to slurm-cluster."""
    names = ("SLURM_CONF", "LD_LIBRARY_PATH", "CLUSTER_DIR", "FAKE_NVML_COUNT_FILE")
    hold = f"printenv {' '.join(names)}; read -r _"
    needed = (sys.base_prefix, sys.prefix, str(REPOSITORY))
    options = (*options, *(word for folder in needed for word in ("--share", folder)))
    argv = ["bash", str(HERE / "slurm-cluster"), "--gpus", gpus, *options, "--", "sh", "-c", hold]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as lab:
        values = [lab.stdout.readline().strip() if lab.stdout else "" for _ in names]
        if not all(values):
            raise RuntimeError("the Slurm lab did not start")
        init = psutil.Process(lab.pid).children()[0].children()[0]
        yield Cluster(init.pid, dict(zip(names, values, strict=True)))


def require(program):
    if not shutil.which(program):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"this test needs {program} on PATH")
