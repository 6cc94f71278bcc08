"""Runs at the start of each Python process of a task, for `psboot stacks` and `psboot attach`.

It is found through PYTHONPATH, takes itself off the import path, and then runs the sitecustomize
that it stood in front of. It must work in any Python 3, with the standard library alone.
"""

import _signal  # type: ignore[import-not-found]  # `signal` would import much more.
import _thread
import faulthandler
import os
import sys

_HERE = os.path.dirname(__file__)
# psboot sends the first to the thread below alone, so no handler of the trainer's ever sees it.
# The second is for a process that never lets go of the interpreter's lock.
_ASK, _FORCE = _signal.SIGRTMAX - 1, _signal.SIGRTMAX - 2


def _answer_with_stacks() -> None:
    while True:
        _signal.sigwait({_ASK})
        scratch = os.path.dirname(os.environ.get("PSBOOT_NOTIFY", "").partition(":")[2])
        path = os.path.join(scratch or os.devnull, "stacks-" + str(os.getpid()))
        try:
            with open(path + ".partial", "wb") as file:
                faulthandler.dump_traceback(file, all_threads=True)
            os.replace(path + ".partial", path)
        except OSError:
            continue


def _start_thread() -> None:
    before = _signal.pthread_sigmask(
        _signal.SIG_BLOCK, {*range(1, 32), *range(_signal.SIGRTMIN, _signal.NSIG)}
    )
    try:
        _thread.start_new_thread(_answer_with_stacks, ())
    except RuntimeError:
        return
    finally:
        _signal.pthread_sigmask(_signal.SIG_SETMASK, before)


def _breakpoint(*arguments: object, **keywords: object) -> object:
    if os.environ.get("PYTHONBREAKPOINT") or "PSBOOT_NOTIFY" not in os.environ:
        return sys.__breakpointhook__(*arguments, **keywords)
    if not _prompts:
        import runpy

        _prompts.append(runpy.run_path(os.path.join(_HERE, "remote_prompt.py"))["RemotePrompt"]())
    return _prompts[0].set_trace(sys._getframe(1))  # noqa: SLF001


def _make_way() -> None:
    sys.path[:] = [entry for entry in sys.path if entry != _HERE]
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


_prompts = []  # type: ignore[var-annotated]
_start_thread()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_thread)
faulthandler.register(_FORCE, 2, all_threads=True)
sys.breakpointhook = _breakpoint
_make_way()
