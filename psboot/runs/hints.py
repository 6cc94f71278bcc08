"""Matches a failed task's last lines against known errors, to give advice and assign blame."""

import re
import signal
from collections.abc import Collection, Sequence

from psboot.plan.cluster_flags import FLAG_VALUES, MASTER, SPELLINGS, flag_words
from psboot.protocol.events import Failure
from psboot.spec.settings import Settings

TRACEBACK = "Traceback (most recent call last)"
_BROKEN_GPU = (
    r"uncorrectable (ECC|NVLink) error|ECC_UNCORRECTABLE|GPU is lost|fallen off the bus"
    r"|GPU requires reset"
)
# A trainer's own mistake can cause these too. An illegal memory access is its bug more often than not.
_BAD_GPU = rf"{_BROKEN_GPU}|busy or unavailable|no CUDA-capable device"
_FULL_DISK = r"No space left on device|Disk quota exceeded"
_HINTS = (
    (
        _BAD_GPU,
        "The GPU seems faulty: tell your admins, and keep off it with --slurm_arg=--exclude=NODE.",
    ),
    (
        r"CUDA out of memory|CUDA_ERROR_OUT_OF_MEMORY|CUDA error: out of memory"
        r"|OOM when allocating(?!.*CPU)|(CUBLAS|CUDNN)_STATUS_ALLOC_FAILED",
        "The GPU ran out of memory: lower the batch size, or put fewer tasks on each GPU.",
    ),
    (
        r"\bMemoryError|bad_alloc|annot allocate memory|can't allocate memory|oom[-_]kill"
        r"|Out Of Memory|OOM when allocating|Unable to allocate [0-9]",
        "The host ran out of memory: raise --mem, or load less data at once.",
    ),
    (
        r"ResourceExhaustedError(?!.*No space)",
        "The GPU or the host ran out of memory: lower the batch size.",
    ),
    (
        r"(?i)address already in use|EADDRINUSE|Could not start gRPC server",
        "A port is in use: leave --ps_port and --worker_port_min unset, and use psboot's ports. "
        "Under a TensorFlow framework, a server that sets no SO_REUSEPORT needs --open_ports.",
    ),
    (
        r"ModuleNotFoundError|No module named",
        "A Python module is missing: install it for the interpreter that the nodes run.",
    ),
    (
        r"When connecting to an existing cluster",
        "psboot has started Ray with the job's resources: call ray.init() without arguments for them.",
    ),
    (
        _FULL_DISK,
        "A disk is full or over quota: free some space, or use another --base_folder.",
    ),
    (
        r"execve\(\)|couldn't chdir",
        "The nodes must see the same interpreter and folder: check with `psboot doctor --num_nodes N`.",
    ),
)

_CLUSTER_FLAG = (
    r"(job_name|task_index|ps_tasks|ps_hosts|worker_hosts)\b"
    r"|'(task|train_dir|master)'|--(task|train_dir|master)\b"
)
_FLAG_REJECTED = (
    r"(?i)unknown|unrecogni[sz]ed|no such|not used|unexpected|invalid|could not (consume|override)"
)
_SIGKILL_HINT = (
    "SIGKILL often means that the host ran out of memory: check --mem and the node's log."
)
_COLLECTIVE_TIMEOUT = r"Timed out waiting \d+ms for|collective operation timeout"
_LOST_PEER = (
    rf"{_COLLECTIVE_TIMEOUT}|UnavailableError|\bAbortedError|UNAVAILABLE|Socket closed|[Cc]onnection (reset|closed|refused)"
    r"|Connection(Reset|Refused|Aborted)Error|BrokenPipeError|ncclRemoteError|remote process exited"
    r"|DistNetworkError|DistStoreError|NCCL communicator was aborted"
    r"|LocalRayletDiedError|NodeDiedError|[Rr]aylet (has )?died|node (has )?died|connect to GCS"
)


def hint_for(lines: Sequence[str], exit_code: int | None = None) -> str | None:
    """Return advice for the last known error in `lines`, or else for a SIGKILL."""
    for line in reversed(lines):
        for pattern, hint in _HINTS:
            if re.search(pattern, line):
                return hint
    return _SIGKILL_HINT if exit_code in (-signal.SIGKILL, 128 + signal.SIGKILL) else None


def fitting_cluster_flags(defined: Collection[str]) -> str | None:
    """Return the --cluster_flags that passes only flags that a trainer defines, if there is one."""
    return next((name for name, flags in SPELLINGS.items() if set(flags) <= set(defined)), None)


def cluster_flags_hint(lines: Sequence[str], settings: Settings) -> str | None:
    """Return a hint if the trainer rejected the cluster flags that tf_ps appends."""
    rejections = [
        line
        for line in lines[-12:]
        if re.search(_FLAG_REJECTED, line) and re.search(_CLUSTER_FLAG, line)
    ]
    if not rejections:
        return None
    given = SPELLINGS[settings.cluster_flags]
    rejected = set(given).intersection(
        re.findall(r"\w+", re.split("(?i)did you", rejections[-1])[0])
    )
    in_usage = re.findall(r"--(\w+) [A-Z{]", " ".join(lines))
    defined = {*settings.defined_flags, *in_usage} - rejected
    if not defined and rejected == {"task"} and "job_name" in given:
        # absl stops at the first unknown flag, so the trainer knows --job_name.
        defined = set(SPELLINGS["task_index"])
    return f"The trainer does not take the cluster flags: {_flags_fix(defined, settings)}."


def _flags_fix(defined: Collection[str], settings: Settings) -> str:
    if spelling := fitting_cluster_flags(defined):
        return f"use --cluster_flags {spelling}"
    names = [name for name in FLAG_VALUES if name in defined]
    if {"job_name", "master"} & set(names) and {"task", "task_index"} & set(names):
        server = "" if "job_name" in names else f"--cluster_flags {MASTER} "
        return (
            f"use {server}--noappend_flags, and end its command with {' '.join(flag_words(names))}"
        )
    if settings.likely_framework not in ("", "tf_ps"):
        return (
            f"its imports suggest --framework {settings.likely_framework} (or use --noappend_flags)"
        )
    others = " or ".join(name for name in SPELLINGS if name != settings.cluster_flags)
    return f"use --cluster_flags {others}, --noappend_flags, or another --framework"


def blames_the_node(lines: Sequence[str]) -> bool:
    """Tell whether the lines point to a faulty GPU or a full disk."""
    return bool(re.search(f"{_BAD_GPU}|{_FULL_DISK}", "\n".join(lines[-12:])))


def blames_the_gpu(lines: Sequence[str], *, for_certain: bool = False) -> bool:
    return bool(re.search(_BROKEN_GPU if for_certain else _BAD_GPU, "\n".join(lines[-12:])))


def lost_a_peer(lines: Sequence[str], exit_code: int | None) -> bool:
    """Tell whether a task seems to have died only because another one did."""
    if exit_code is not None and exit_code < 0 and exit_code != -signal.SIGABRT:
        return False
    # Judge by the final exception alone: an earlier network warning proves nothing.
    raised = [
        index for index, line in enumerate(lines) if re.match(r"[\w.]*(Error|Exception)\b", line)
    ]
    return bool(re.search(_LOST_PEER, "\n".join(lines[raised[-1] :] if raised else lines[-12:])))


def waited_in_vain(lines: Sequence[str]) -> bool:
    """Tell whether a collective has timed out, which means that some other rank never came."""
    return bool(re.search(_COLLECTIVE_TIMEOUT, "\n".join(lines)))


def error_line(failure: Failure) -> str:
    """Return a failure's reason in one line, with the task's last exception or last line."""
    raised = [line for line in failure.last_lines if re.match(r"[\w.]*(Error|Exception)\b", line)]
    lines = raised or failure.last_lines
    # The last output of a task that was killed from outside does not explain its failure.
    explains = failure.kind == "task" and failure.exit_code != -signal.SIGKILL
    return failure.reason + (f": {lines[-1]}" if lines and explains else "")


def error_signature(failure: Failure) -> str:
    """Return what failures that are alike have in common: their error, less its particulars."""
    line = error_line(failure)
    line = line.replace(failure.node, "") if failure.node and failure.kind != "node" else line
    return f"{failure.exit_code} " + re.sub(r"0x[0-9a-f]+|-?\d[\d.,]*(e[-+]?\d+)?|/\S+", "#", line)
