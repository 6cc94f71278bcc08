"""`psboot.Executor`: Python functions in the slots of one job."""

import re
import signal
import textwrap

import pytest

from tests.lab.hosts import REPOSITORY, wait_for

START = """
import concurrent.futures as cf, os, signal, sys, threading, time
import psboot, pytest

def executor(**flags):
    return psboot.Executor(run_name="x", backend=BACKEND, **flags)

def touch(path):
    open(path, "w").close()

def await_file(path):
    while not os.path.exists(path):
        time.sleep(0.01)

def block(name="a"):
    touch(f"began-{name}")
    await_file("go")
    return name
"""


def program(host, body):
    backend = f"BACKEND = {'slurm' if host.cluster else 'local'!r}\n"
    (host.folder / "drive.py").write_text(START + backend + textwrap.dedent(body))
    return host.start("python", "drive.py")


def succeeds(running):
    result = running.wait()
    assert result.code == 0, result.text
    return result.text


def await_file(host, name):
    wait_for((host.folder / name).exists)


@pytest.mark.quick
def test_results_and_exceptions_come_back_as_themselves(local):
    (local.folder / "lib").mkdir()
    (local.folder / "lib" / "helper.py").write_text("def double(n): return 2 * n")
    body = """
        class Odd(Exception):
            def __init__(self, a, b):
                super().__init__(f"{a} and {b}")
                self.a, self.lock = a, threading.Lock()

        def throw():
            raise Odd(1, 2)

        with executor(num_nodes=2) as pool:
            assert isinstance(pool, cf.Executor)
            factor = 3
            assert list(pool.map(lambda a, b: a * factor + b, range(500), iter(int, 1))) == [3 * n for n in range(500)]
            sys.path.append("lib")  # The workers have had calls by now.
            import helper
            assert pool.submit(helper.double, n=4).result() == 8
            assert list(pool.map(abs, [])) == []

            error = pool.submit(throw).exception()
            assert (type(error), str(error), error.a) == (Odd, "1 and 2", 1)
            assert "drive.py" in str(error.__cause__) and "raise Odd(1, 2)" in str(error.__cause__)
            assert pool.submit(sys.exit, 3).exception().code == 3
            assert "cannot pickle" in str(pool.submit(lambda: threading.Lock()).exception())
            with pytest.raises(TypeError, match="cannot pickle"):
                pool.submit(print, threading.Lock())
            with pytest.raises(TypeError, match="cannot pickle"):
                pool.map(print, [threading.Lock()])
            results = pool.map(str, [1, threading.Lock()])
            assert next(results) == "1"
            with pytest.raises(TypeError, match="cannot pickle"):
                next(results)
            after_the_block = pool.map(abs, [-1, -2])
        assert list(after_the_block) == [1, 2]
        assert pool.run.status().state == "succeeded"
        """
    succeeds(program(local, body))

    text = local.psboot("status", "x").text
    assert "508 calls: 504 succeeded, 4 failed" in text
    assert "drive.py" in text
    assert local.leftovers(10) == []


def test_exceptions_that_pickle_cannot_rebuild_come_back_as_themselves(local):
    body = """
        import dataclasses

        @dataclasses.dataclass(frozen=True)
        class Diverged(Exception):
            step: int

        class Missing(OSError):
            def __init__(self, path):
                super().__init__(2, "no data", path)

        def throw(kind, argument):
            raise kind(argument)

        with executor() as pool:
            frozen = pool.submit(throw, Diverged, 7).exception()
            missing = pool.submit(throw, Missing, "a.npy").exception()
        assert (frozen, "raise kind" in str(frozen.__cause__)) == (Diverged(7), True)
        assert (type(missing), str(missing)) == (Missing, "[Errno 2] no data: 'a.npy'")
        """
    succeeds(program(local, body))


def test_a_crash_costs_one_call_even_among_short_ones(local):
    body = """
        def work(n):
            with open("calls", "a") as file:
                print(n, file=file)
            return os.kill(os.getpid(), 9) if n == 150 else n

        with executor() as pool:
            futures = [pool.submit(work, n) for n in range(148, 153)]
            assert [future.exception() is None for future in futures] == [True, True, False, True, True]
            assert "worker-0 on local0 was killed by SIGKILL" in str(futures[2].exception())
            assert "exited with code 0" in str(pool.submit(os._exit, 0).exception())
            os.remove("calls")
            results = pool.map(work, range(300))
        assert open("calls").read().split() == [str(n) for n in range(300)]
        assert [next(results) for _ in range(150)] == list(range(150))
        with pytest.raises(RuntimeError, match="SIGKILL"):
            next(results)
        """
    succeeds(program(local, body))


@pytest.mark.usefixtures("libcuda")
def test_a_call_that_breaks_cuda_gets_its_error_and_the_others_a_new_worker(local):
    body = """
        import ctypes

        def work(n):
            cuda = ctypes.CDLL("./libcuda.so.1")
            if cuda.cuStreamQuery(None) == 710:
                raise ValueError("CUDA is still broken")
            cuda.cuInit(0)
            with open("calls", "a") as file:
                print(n, os.getpid(), file=file)
            if n == 150:
                cuda.fail_kernel(710)
            return 1 / (n not in (100, 150))

        with executor() as pool:
            futures = [pool.submit(work, n) for n in (99, 100, 101, 150, 151)]
            errors = [type(future.exception()) for future in futures]
            assert errors == [type(None), ZeroDivisionError] * 2 + [type(None)]
            results = pool.map(work, range(101, 300))
        numbers, pids = zip(*map(str.split, open("calls")))
        assert list(map(int, numbers[5:])) == list(range(101, 300))
        # Only the errors that leave CUDA broken end a worker.
        assert [pids.count(pid) for pid in dict.fromkeys(pids)] == [4, 51, 149]
        """
    succeeds(program(local, body))


def test_calls_that_wait_behind_a_long_one_go_to_a_free_worker(local):
    body = """
        def work(n):
            if n == 100:  # It ends only once all the others have.
                while len(os.listdir("done")) < 399:
                    time.sleep(0.01)
            touch(f"done/{n}")

        os.mkdir("done")
        with executor(workers_per_node=2) as pool:
            assert len(list(pool.map(work, range(400), timeout=100))) == 400
        """
    succeeds(program(local, body))


@pytest.mark.parametrize(("keywords", "seeds"), [("", 1), ("preload=''", 2)])
def test_a_nodes_workers_are_forked_from_one_process(local, keywords, seeds):
    body = f"""
        def seed(name, other):
            touch(name)
            await_file(other)
            return hash("the same in all forks of one process")

        with executor(workers_per_node=2, {keywords}) as pool:
            assert len(set(pool.map(seed, "ab", "ba"))) == {seeds}
        """
    succeeds(program(local, body))


def test_files_in_the_working_folder_replace_no_standard_module(local):
    (local.folder / "work").mkdir()
    for name in ("copy", "json", "logging", "select"):
        (local.folder / "work" / f"{name}.py").write_text("open('imported', 'w')")
    body = """
        os.chdir("work")
        with executor() as pool:
            assert pool.submit(lambda: __import__("copy").deepcopy([1])).result() == [1]
        assert not os.path.exists("imported")
        """
    succeeds(program(local, body))


def test_the_runs_notes_go_to_the_logger(local):
    body = """
        import logging
        logging.basicConfig(level=logging.INFO)
        with executor(preload="nunpy") as pool:
            await_file("go")
        """
    running = program(local, body)
    wait_for(lambda: "importing nunpy raised ModuleNotFoundError" in running.text)
    (local.folder / "go").touch()
    succeeds(running)


def test_cancel_timeout_and_shutdown_work_as_in_the_standard_library(local):
    body = """
        pool = executor()
        running, cancelled, waiting = pool.submit(block), pool.submit(touch, "no"), pool.submit(touch, "no")
        await_file("began-a")
        assert (running.running(), running.cancel(), cancelled.cancel()) == (True, False, True)
        with pytest.raises(cf.TimeoutError):
            next(pool.map(touch, ["no"], timeout=0.05, chunksize=10))
        with pytest.raises(ValueError, match="chunksize"):
            pool.map(touch, ["no"], chunksize=0)
        results = pool.map(touch, ["no"])
        pool.shutdown(wait=False, cancel_futures=True)
        assert waiting.cancelled() and not running.done()
        with pytest.raises(cf.CancelledError):
            next(results)
        with pytest.raises(RuntimeError, match="after shutdown"):
            pool.submit(print)
        touch("go")
        pool.shutdown()
        assert (running.result(0), os.path.exists("no")) == ("a", False)
        """
    succeeds(program(local, body))
    assert "5 calls: 1 succeeded, 4 cancelled" in local.psboot("status", "x").text


def test_a_program_without_a_shutdown_finishes_its_calls_and_can_run_again(local):
    (local.folder / "psboot.flags").write_text("--detach\n--framework=torch\n--hang_timeout=1\n")
    for turn in range(2):
        succeeds(program(local, f"executor().submit(print, 'turn', {turn})"))
        assert local.status()["state"] == "succeeded"
    (local.folder / "psboot.flags").unlink()

    assert re.findall(r"turn \d", local.psboot("logs", "x").text) == ["turn 0", "turn 1"]
    for result in (local.psboot("rerun", "x", "--run_name=y"), local.launch("--", "true").wait()):
        assert (result.code, "the run of a psboot.Executor" in result.text) == (2, True)
    assert local.psboot("report", "x").code == 0


def test_keywords_that_do_not_apply_are_refused(local):
    body = """
        for flags, words in (
            (dict(detach=True), "does not take detach: it ends with your program"),
            (dict(framework="torch"), "does not take framework"),
            (dict(num_node=2), "Did you mean num_nodes"),
            (dict(num_nodes=0), "num_nodes cannot be"),
        ):
            with pytest.raises(psboot.Refused, match=words):
                executor(**flags)
        assert not os.path.exists("runs")
        """
    succeeds(program(local, body))


def test_status_shows_progress_and_a_cancel_fails_the_futures(local):
    body = """
        with executor() as pool:
            futures = [pool.submit(abs, 1), pool.submit(block), pool.submit(block)]
            results = pool.map(abs, [1])
            for future in futures[1:]:
                assert isinstance(future.exception(), cf.BrokenExecutor)
            for attempt in (lambda: next(results), lambda: pool.submit(print)):
                with pytest.raises(cf.BrokenExecutor, match="the run x was cancelled"):
                    attempt()
        """
    running = program(local, body)
    await_file(local, "began-a")
    wait_for(lambda: local.status()["phase"] == "4 calls: 1 succeeded, 3 unfinished; 1 worker")
    restart = local.psboot("restart", "x")
    assert (restart.code, "the run of a psboot.Executor" in restart.text) == (2, True)

    assert local.psboot("cancel", "x").code == 0
    succeeds(running)


def test_workers_that_cannot_start_fail_the_futures(local):
    (local.folder / "broken").mkdir()
    (local.folder / "broken" / "cloudpickle.py").write_text("raise ImportError('it is broken')")
    body = """
        with executor(env={"PYTHONPATH": "broken"}) as pool:
            with pytest.raises(cf.BrokenExecutor, match="it is broken"):
                pool.submit(print).result()
        """
    succeeds(program(local, body))
    assert local.status()["state"] == "failed"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=lambda number: number.name)
def test_ctrl_c_or_the_callers_death_frees_the_nodes(host, number):
    running = program(host, "with executor() as pool:\n    pool.submit(block).result()")
    await_file(host, "began-a")

    running.process.send_signal(number)

    assert running.wait().code != 0
    assert host.wait_for_end().state == "cancelled"
    assert host.leftovers(20) == []
    assert not host.cluster or wait_for(lambda: not host.queue())


def test_ctrl_c_under_asyncio_stops_the_calls(local):
    body = """
        import asyncio

        async def main():
            with executor() as pool:
                await asyncio.get_running_loop().run_in_executor(pool, block)

        asyncio.run(main())
        """
    running = program(local, body)
    await_file(local, "began-a")
    running.process.send_signal(signal.SIGINT)

    assert "KeyboardInterrupt" in running.wait().text
    assert local.wait_for_end().state == "cancelled"


def test_a_long_map_needs_little_more_memory_than_its_inputs_and_results(local):
    body = """
        def resident(key):
            return int(open("/proc/self/status").read().split(key)[1].split()[0]) * 1024

        inputs = list(range(100_000))
        with executor(workers_per_node=2) as pool:
            pool.submit(abs, 0).result()
            before = resident("VmRSS:")
            assert list(pool.map(abs, inputs)) == inputs
            # The results take 4 MB. A future for each call would take over 100 MB.
            assert resident("VmHWM:") - before < 12e6
        """
    succeeds(program(local, body))
    assert local.path("meta", "events.jsonl").stat().st_size < 100_000


def test_each_gpu_has_one_warm_worker_and_large_arrays_pass_both_ways(user):
    body = """
        def place(n):
            touch(f"at-{n}")
            for other in range(4):
                await_file(f"at-{other}")
            return os.environ["PSBOOT_NODE"], os.environ["CUDA_VISIBLE_DEVICES"], os.getpid()

        def reverse(data):
            return data[::-1]

        with executor(num_nodes=2) as pool:
            places = set(pool.map(place, range(4)))
            assert len({place[:2] for place in places}) == 4
            assert set(pool.map(place, range(100))) <= places

            data = os.urandom(10**8)
            assert pool.submit(reverse, data).result() == reverse(data)
            with pytest.raises(psboot.Refused, match="the call takes 257 MiB .* limit is 256 MiB"):
                pool.submit(len, bytes(2**28))
            with pytest.raises(psboot.Refused, match="the result takes 257 MiB"):
                pool.submit(bytes, 2**28).result()
            pool.submit(block).result()
        """
    running = program(user, body)
    wait_for(lambda: (user.folder / "began-a").exists() or running.popen.poll() is not None)
    node, joined = next(iter(user.view().launch.nodes.items()))
    visit = ("--role", "visit", '{"purpose": "calls"}', f"{node}={joined.scratch}")
    colleague = user.as_user("bin")
    refused, listing = colleague.psboot(*visit), colleague.run("ls", joined.scratch)
    (user.folder / "go").touch()

    succeeds(running)
    assert (refused.code, "Permission denied" in listing.text) == (1, True)
    assert wait_for(lambda: not user.queue())


def test_the_calls_of_a_lost_node_run_elsewhere_until_the_first_node_is_lost(own_slurm):
    slurm = own_slurm("1,1,1")
    body = """
        def work(_):
            return block(os.environ["PSBOOT_NODE"])

        with executor(num_nodes=3, node_timeout=5, grace=1) as pool:
            futures = [pool.submit(work, n) for n in range(3)]
            nodes = {future.result() for future in futures}
            assert nodes == {"gpu01", "gpu03"}, nodes
            os.remove("go")
            with pytest.raises(cf.BrokenExecutor, match="gpu01"):
                pool.submit(block).result()
        """
    running = program(slurm, body)
    wait_for(lambda: len(list(slurm.folder.glob("began-gpu*"))) == 3)

    slurm.set_down("gpu02")
    wait_for(lambda: slurm.view().launch.left == ["gpu02"])
    (slurm.folder / "go").touch()
    wait_for(lambda: (slurm.folder / "began-a").exists() or running.popen.poll() is not None)
    slurm.set_down("gpu01")

    succeeds(running)
    assert slurm.status()["state"] == "failed"


def test_the_manuals_example(slurm):
    page = (REPOSITORY / "docs" / "python.md").read_text().partition("## Running functions")[2]
    example = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]

    assert succeeds(program(slurm, example)) == "[4, 5, 6] 6\n"


def test_optuna_tunes_the_reference_trainer_in_one_job(slurm, lean):
    example = REPOSITORY / "examples" / "optuna_search.py"
    # Optuna needs SciPy, so only the trainers may do without it.
    (slurm.folder / "psboot.flags").write_text(f"--env=PYTHONPATH={lean['PYTHONPATH']}\n")

    text = succeeds(slurm.start("python", example, "--trials=3"))

    assert float(re.search(r"learning rate \S+: accuracy (\S+)", text)[1]) > 0.9
    assert len(slurm.status("search")["jobs"]) == 1
    assert "3 calls: 3 succeeded" in slurm.psboot("status", "search").text
