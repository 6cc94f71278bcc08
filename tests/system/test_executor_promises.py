"""`psboot.Executor` behaves as the executors of Python's standard library do."""

import pytest

from tests.system.test_executor import program, succeeds


def test_futures_can_be_cancelled_after_the_run_has_ended(local):
    body = """
        with executor() as pool:
            futures = [pool.submit(block) for _ in range(5)]
            futures[0].add_done_callback(lambda _: [future.cancel() for future in futures[1:]])
            await_file("began-a")
            pool.run.cancel()
            assert isinstance(futures[0].exception(), cf.BrokenExecutor)
        pool.shutdown(cancel_futures=True)
        assert [future.cancelled() for future in futures] == [False] + [True] * 4
        """
    assert "Traceback" not in succeeds(program(local, body))


@pytest.mark.quick
def test_calls_that_are_pending_at_exit_finish(local):
    succeeds(program(local, 'executor().submit(touch, "done")'))
    assert ((local.folder / "done").exists(), local.status()["state"]) == (True, "succeeded")


def test_map_reads_only_a_buffer_of_inputs_ahead(local):
    body = """
        import itertools
        inputs = itertools.count()
        with executor() as pool:
            results = pool.map(lambda n: 2 * n, inputs, buffersize=3)
            assert [next(results) for _ in range(5)] == [0, 2, 4, 6, 8]
            assert next(inputs) == 8
            assert list(pool.map(pow, [2, 3], [3, 2, 1], buffersize=9)) == [8, 9]
            for size, error in ((0, ValueError), (2.0, TypeError)):
                with pytest.raises(error):
                    pool.map(abs, [1], buffersize=size)
        """
    succeeds(program(local, body))


def test_an_outcome_does_not_rewrite_the_callers_classes(local):
    body = """
        RATE = 2

        class Config(Exception):
            made = 0
            def rate(self):
                return RATE

        def throw():
            raise Config

        with executor() as pool:
            futures = [pool.submit(lambda: block() and Config()), pool.submit(throw)]
            Config.made = 7
            touch("go")
            assert {type(futures[0].result()), type(futures[1].exception())} == {Config}
            RATE = 3
            assert (Config.made, Config().rate()) == (7, 3)
            assert pool.submit(lambda: Config.made).result() == 7
            assert pool.submit(lambda: type("New", (), {"size": 4})()).result().size == 4
        """
    succeeds(program(local, body))


CARD = """
import gc, weakref
held = weakref.WeakSet()
full_collections = []
gc.callbacks.append(lambda phase, facts: facts["generation"] == 2 and full_collections.append(phase))

class Model:
    def __init__(self):
        self.trainer = self
        held.add(self)
"""


def test_a_call_starts_in_the_working_folder_without_the_last_calls_garbage(local):
    (local.folder / "card.py").write_text(CARD)
    body = """
        import card, gc, tempfile

        def train(how):
            model = card.Model()
            if how == "collects":
                gc.collect()
            if how == "is long":
                time.sleep(0.3)
            if how in ("is long", "allocates"):
                rows = [[] for _ in range(100_000)]
            with tempfile.TemporaryDirectory() as folder:
                os.chdir(folder)
            assert how != "fails"

        with executor() as pool:
            for how in ("returns", "fails", "collects", "allocates", "is long") * 2:
                pool.submit(train, how).exception()
                found = pool.submit(lambda: (len(card.held), os.getcwd())).result()
                assert found == (0, os.getcwd()), how
            counts = list(pool.map(lambda _: len(card.full_collections), range(2000)))
            # Full collections take a share of the time, so a busy machine makes more of them.
            assert counts[-1] - counts[0] < len(counts) / 4
        """
    succeeds(program(local, body))


@pytest.mark.usefixtures("libcuda")
def test_a_worker_is_replaced_although_the_call_has_caught_its_cuda_error(local):
    body = """
        import ctypes

        def work(error):
            if error is not None:
                ctypes.CDLL("./libcuda.so.1").fail_kernel(error)
            return os.getpid()

        with executor() as pool:
            pids = list(pool.map(work, (None, 0, 226, 721, 600, None)))
        assert [pids.count(pid) for pid in dict.fromkeys(pids)] == [3, 1, 2]
        """
    succeeds(program(local, body))


SPAWNS = """
    import dataclasses, multiprocessing

    @dataclasses.dataclass
    class Score:
        value: int

    def prepare(number):
        global offset
        offset = number

    def score(given):
        return Score(given.value + offset)

    def train(method):
        context = multiprocessing.get_context(method)
        with cf.ProcessPoolExecutor(1, context, prepare, (10,)) as children:
            return children.submit(score, Score(1)).result()

    def spawn_a_builtin():
        with cf.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as children:
            return children.submit(abs, -3).result()
"""


def test_a_call_can_spawn_the_scripts_own_functions_and_classes(local):
    body = """
    if __name__ == "__main__":
        with executor() as pool:
            assert list(pool.map(train, ("spawn", "fork", "forkserver"))) == [Score(11)] * 3
            assert pool.submit(train, "spawn").result() == Score(11)
    """
    succeeds(program(local, SPAWNS + body))


def test_only_a_script_whose_own_functions_are_spawned_needs_a_main_guard(local):
    body = """
    with executor() as pool:
        assert pool.submit(spawn_a_builtin).result() == 3
        assert isinstance(pool.submit(train, "spawn").exception(), cf.BrokenExecutor)
        assert "Put that part of it under" in pool.run.logs()
    """
    succeeds(program(local, SPAWNS + body))
