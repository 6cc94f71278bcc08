"""A task forked by `--preload` must behave like one that was started fresh."""

import signal

import pytest

PLAIN = ("--framework=plain", "--workers_per_node=2")
RECORD_STATE = """
import atexit, random, threading, __main__
import numpy.random
import heavy
mark("random", [random.random(), numpy.random.random()])
varying = ("PSBOOT_NOTIFY", "PSBOOT_OWNER", "PSBOOT_ADDRESS", "PSBOOT_RUN_", "PSBOOT_TRAIN_DIR", "LAB_")
scratch = os.path.dirname(os.environ["PSBOOT_NOTIFY"].partition(":")[2])
mark("state", {
    "argv": sys.argv,
    "main": [__name__, globals().get("__file__"), __package__, __main__.NAME, sorted(vars(__main__))],
    "path": sys.path,
    "cwd": os.getcwd(),
    "env": {k: v.replace(scratch, "") for k, v in os.environ.items() if not k.startswith(varying)},
    "cpus": sorted(os.sched_getaffinity(0)),
    "signals": [str(signal.getsignal(n)) for n in sorted(signal.valid_signals())],
    "blocked": sorted(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
    "descriptors": sorted(os.listdir("/proc/self/fd")),
    "leader": os.getsid(0) == os.getpid(),
    "stdin": sys.stdin.read(),
})
mark("imported by", heavy.PID)
atexit.register(print, "exit handler")
threading.Timer(0.1, print, ["last thread"]).start()
print("to stderr", file=sys.stderr)
"""


# Each case has fixed ports, since automatic ones would depend on the tests running in parallel.
@pytest.mark.parametrize(("form", "port"), [("script", 18300), ("module", 18310), ("code", 18320)])
def test_a_forked_task_is_like_a_fresh_one(local, driver, form, port):
    (local.folder / "heavy.py").write_text("import os\nPID = os.getpid()\nos.environ['SET'] = '1'")
    local.probe(RECORD_STATE)
    code = (local.folder / "task.py").read_text()
    target = {"script": ["task.py"], "module": ["-m", "task"], "code": ["-c", code]}[form]
    for name, modules in (("fresh", ""), ("forked", "heavy,numpy.random")):
        flags = (*PLAIN, f"--preload={modules}", f"--worker_port_min={port}")
        arguments = (*flags, "--", "python", *target, "a b", "")
        result = local.launch(*arguments, name=name, **driver, CUDA_VISIBLE_DEVICES="4,5").wait()
        assert result.code == 0, result.text
        log = local.path("logs", "worker-1.log", name=name).read_text()
        assert log == "to stderr\nlast thread\nexit handler\n"

    assert local.marks("state", "forked") == local.marks("state", "fresh")
    assert len(set(local.marks("imported by", "forked").values())) == 1
    assert len({x for pair in local.marks("random", "forked").values() for x in pair}) == 4


@pytest.mark.quick
def test_exit_codes_and_tracebacks_match_those_of_a_fresh_task(local):
    probe = local.probe("""
        [lambda: sys.exit(7), lambda: 1 / 0, lambda: os.kill(os.getpid(), 15),
         lambda: sys.exit("words"), lambda: os.kill(os.getpid(), 2) or forever()][TASK]()
    """)
    for name, modules in (("fresh", ""), ("forked", "json")):
        run = local.launch("--sweep=a=0,1,2,3,4", f"--preload={modules}", *probe, name=name)
        assert "--preload is off" not in run.wait().text
        codes = [task["exit_code"] for task in local.status(name)["tasks"]]
        assert codes == [7, 1, -signal.SIGTERM, 1, -signal.SIGINT]

    for log in ("trial-1.log", "trial-3.log"):
        fresh, forked = (local.path("logs", log, name=n).read_text() for n in ("fresh", "forked"))
        assert fresh == forked != ""


def test_restarts_reuse_the_preloaded_modules(local):
    (local.folder / "heavy.py").write_text("open('imports', 'a').write('x')")
    probe = local.probe("import heavy; sys.exit(ATTEMPT < 2)")

    assert local.launch(*PLAIN, "--preload=heavy", "--max_restarts=2", *probe).wait().code == 0
    assert (local.folder / "imports").read_text() == "x"


@pytest.mark.parametrize(
    ("module", "why"),
    [
        ("import ctypes; ctypes.CDLL('./libcuda.so.1').cuInit(0)", "initialised CUDA"),
        ("device = open('kfd', 'w')", "initialised CUDA or ROCm"),
        ("import ctypes; ctypes.CDLL('./libcuda.so.1')", None),
        ("import threading, time; threading.Timer(99, id).start()", "started a Python thread"),
        ("import no_such_module", "raised ModuleNotFoundError"),
        ("import os; os._exit(1)", "the preloading process ended"),
    ],
)
@pytest.mark.usefixtures("libcuda")
def test_what_cannot_be_forked_starts_the_plain_way(local, module, why):
    (local.folder / "heavy.py").write_text(module)
    probe = local.probe("mark('warm', 'heavy' in sys.modules)")
    result = local.launch(*PLAIN, "--preload=heavy", *probe).wait()

    assert result.code == 0, result.text
    assert list(local.marks("warm").values()) == [why is None] * 2
    assert why in result.text if why else "--preload is off" not in result.text


def test_a_command_that_is_not_python_starts_the_plain_way(local):
    result = local.launch(*PLAIN, "--preload=json", "--", "echo", "hello").wait()

    assert result.code == 0
    assert "tasks start the plain way: the command is not `python" in result.text
    assert "hello\n" in result.text


def test_a_task_with_its_own_variable_for_python_starts_the_plain_way(local):
    probe = local.probe("mark('hash', hash('text'))")
    flags = ("--preload=json", "--env=PYTHONHASHSEED={psboot.task}")

    assert local.launch(*PLAIN, *flags, *probe).wait().code == 0
    fresh = [local.run("python", "-c", "print(hash('text'))", PYTHONHASHSEED=n) for n in "01"]
    assert list(local.marks("hash").values()) == [int(result.text) for result in fresh]
