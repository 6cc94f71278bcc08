"""Runs at the start of each Python process of a task, for `psboot stacks` and `psboot attach`.

It is found through PYTHONPATH, takes itself off the import path, and then runs any sitecustomize
that it has shadowed. It must work in any Python 3, with the standard library alone.
"""

import _signal  # type: ignore[import-not-found]  # `signal` would import much more.
import _thread
import faulthandler
import os
import sys

_HERE = os.path.dirname(__file__)
# psboot sends the first signal to the thread below alone, so no handler of the trainer's sees it.
# The second is for a process that has no such thread, or never releases the interpreter's lock.
_TO_THREAD, _TO_FAULT_HANDLER = _signal.SIGRTMAX - 1, _signal.SIGRTMAX - 2
# gevent and eventlet replace this function with one that starts no real thread.
_start_new_thread = _thread.start_new_thread


def _answer_with_stacks() -> None:
    while _signal.sigwait({_TO_THREAD}) and _threads:
        scratch = os.path.dirname(os.environ.get("PSBOOT_NOTIFY", "").partition(":")[2])
        path = os.path.join(scratch or os.devnull, "stacks-" + str(os.getpid()))
        try:
            with open(path + ".partial", "wb") as file:
                faulthandler.dump_traceback(file, all_threads=True)
            os.replace(path + ".partial", path)
        except OSError:
            continue


def start_thread() -> None:
    """Start the thread that answers `psboot stacks`. A task that `--preload` forks calls this too.

    Other forked children get none, since a program may count on their having a single thread.
    """
    before = _signal.pthread_sigmask(
        _signal.SIG_BLOCK, {*range(1, 32), *range(_signal.SIGRTMIN, _signal.NSIG)}
    )
    try:
        _threads[os.getpid()] = _start_new_thread(_answer_with_stacks, ())
    except RuntimeError:
        return
    finally:
        _signal.pthread_sigmask(_signal.SIG_SETMASK, before)


def _end_thread_before_fork() -> None:
    """End the thread if it alone would make Python warn of a fork in a multi-threaded process."""
    try:
        if os.getpid() in _threads and len(os.listdir("/proc/self/task")) == 2:
            thread = _threads[os.getpid()]
            _threads.clear()
            _signal.pthread_kill(thread, _TO_THREAD)
            while len(os.listdir("/proc/self/task")) == 2:
                os.sched_yield()
    except OSError:
        return


def _breakpoint(*arguments: object, **keywords: object) -> object:
    if os.environ.get("PYTHONBREAKPOINT") or "PSBOOT_NOTIFY" not in os.environ:
        return sys.__breakpointhook__(*arguments, **keywords)
    if not _prompts:
        import runpy

        _prompts.append(runpy.run_path(os.path.join(_HERE, "remote_prompt.py"))["RemotePrompt"]())
    return _prompts[0].set_trace(sys._getframe(1))  # noqa: SLF001


def _report_uncaught_error(
    kind: "type[BaseException]", error: BaseException, trace: object
) -> None:
    """Tell the agent that the main thread has died, since another may keep the process alive."""
    _print_error(kind, error, trace)  # type: ignore[arg-type]
    sender, _, path = os.environ.get("PSBOOT_NOTIFY", "").partition(":")
    # A program may call this hook itself, only to print an error. Python sets this name first.
    if path and getattr(sys, "last_value", None) is error:
        try:
            pipe = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
            os.write(pipe, (sender + " died " + str(os.getpid()) + "\n").encode())
            os.close(pipe)
        except OSError:
            return


def _run_users_sitecustomize() -> None:
    sys.path[:] = [entry for entry in sys.path if entry != _HERE]
    this_module = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this_module)


_prompts = []  # type: ignore[var-annotated]
# The thread's id, under the id of the process that has it.
_threads = {}  # type: ignore[var-annotated]
start_thread()
if sys.version_info >= (3, 12):
    os.register_at_fork(before=_end_thread_before_fork)
faulthandler.register(_TO_FAULT_HANDLER, 2, all_threads=True)
sys.breakpointhook = _breakpoint
# Both names, since some libraries do without their own hook if they find that one has been set.
_print_error = sys.excepthook
sys.excepthook = sys.__excepthook__ = _report_uncaught_error
sys.modules["_psboot_hook"] = sys.modules[__name__]
if "PSBOOT_SNAPSHOT_COPY" in os.environ:
    __import__("_psboot_snapshot").import_from_copy()
if "TF_GRPC_REUSE_PORT" in os.environ:
    __import__("_psboot_port").share_the_port()
_run_users_sitecustomize()
