"""The threads in the calling program that send an Executor's calls and take in their outcomes."""

import contextlib
import copy
import logging
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor

from psboot.base.errors import Refused, Unreachable
from psboot.executor import pickling
from psboot.executor.batches import Batch
from psboot.executor.callers_script import find_script
from psboot.executor.dispatcher import Call, Dispatcher
from psboot.executor.link import Link, connect
from psboot.launcher.control import cancelling
from psboot.launcher.control.tracking import TrackedRun
from psboot.protocol import calls, events
from psboot.protocol.worker_frames import FUNCTION, IMPORT_PATH
from psboot.runs.folder import RunFolder

_COUNTS_SECONDS = 0.5
_WATCH_SECONDS, _ENDING_WATCH_SECONDS = 0.5, 0.02
# How long the run's log gets to show why the link has ended.
_EXPLAIN_SECONDS = 5
_log = logging.getLogger("psboot")


class Exchange:
    """Runs batches of calls on one run. Every call gets an outcome, however the run ends."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._dispatcher = Dispatcher()
        # Guards the dispatcher. Futures are completed outside it, since their callbacks may submit.
        self._changed = threading.Condition()
        self._is_shut_down = self._has_closed = False
        self._problem = ""
        # Set when the link is no longer needed, or no longer there.
        self._is_ending = threading.Event()
        self._link: Link | None = None
        self._has_connected = threading.Event()
        self._hung_up_at: float | None = None
        self._is_over = threading.Event()
        # For each worker: the parts of its next result, the batch whose function it has, and the
        # import path that it was last given.
        self._parts: dict[str, list[bytes]] = {}
        self._functions: dict[str, weakref.ref[Batch]] = {}
        self._import_paths: dict[str, list[str]] = {}
        self._script = find_script()
        self._threads = [self._start(work) for work in (self._watch, self._send, self._receive)]

    def add(self, batch: Batch) -> None:
        with self._changed:
            if self._is_shut_down:
                raise RuntimeError("cannot schedule new futures after shutdown")
            if self._problem:
                raise BrokenExecutor(self._problem)
            self._dispatcher.add(batch)
            self._changed.notify()

    def cancel(self) -> None:
        """Cancel the calls that no worker has."""
        with self._changed:
            batches = self._dispatcher.batches()
        for batch in batches:
            batch.cancel()
        with self._changed:
            self._drop_cancelled()

    def refuse_more(self) -> None:
        """Take no more calls, and end the run after the last one."""
        with self._changed:
            self._is_shut_down = True
            self._drop_cancelled()

    def wait(self) -> None:
        """Wait until the run has ended."""
        if threading.current_thread() in self._threads:
            raise RuntimeError("a future's callback cannot wait for its executor to shut down")
        self._is_over.wait()

    def abort(self, problem: str) -> None:
        """Fail all unfinished calls, and have the run cancelled."""
        with self._changed:
            if self._problem or self._has_closed:
                return
            self._dispatcher.drop_cancelled()
            self._problem, batches = problem, self._dispatcher.batches()
            self._changed.notify()
        for batch in batches:
            batch.fail(BrokenExecutor(problem))
        self._is_ending.set()

    def _drop_cancelled(self) -> None:
        if not self._problem:  # After that, `abort` deals with all calls that are left.
            self._dispatcher.drop_cancelled()
            self._changed.notify()

    @property
    def _is_done(self) -> bool:
        return self._is_shut_down and not self._dispatcher.unfinished

    def _start(self, work: Callable[[], None]) -> threading.Thread:
        def run() -> None:
            try:
                work()
            except BaseException as error:
                self.abort(f"the Executor has failed: {error!r}")
                raise

        thread = threading.Thread(target=run, name=f"psboot{work.__name__}", daemon=True)
        thread.start()
        return thread

    def _watch(self) -> None:
        """Connect to the run, follow it to its end, and fail the calls that are left."""
        try:
            run = TrackedRun(self._folder)
            self._link = connect(run, self._is_ending)
            self._has_connected.set()
            with self._changed:
                self._changed.notify()
            self._follow(run)
        except (Refused, Unreachable, OSError) as error:
            self.abort(f"the run {self._folder.name} cannot be followed: {error}")
            with contextlib.suppress(Refused, Unreachable, OSError):
                cancelling.cancel(self._folder)
        finally:
            self._has_connected.set()
            if self._link:
                self._link.close()
            self._is_over.set()

    def _follow(self, run: TrackedRun) -> None:
        view, submission, logged = run.view, run.settings.submission, 0
        while view.live and run.settings.submission == submission:
            for note in view.notes[logged:]:
                _log.log(logging.WARNING if note in view.warnings else logging.INFO, "%s", note)
            logged = len(view.notes)
            is_stopping = view.interrupted or (view.launch and view.launch.outcome)
            is_cut_off = self._hung_up_at and time.monotonic() > self._hung_up_at + _EXPLAIN_SECONDS
            if self._link and is_cut_off and not is_stopping:
                errors = self._link.errors or "no reason was given"
                self.abort(f"the connection to the run {run.folder.name} has ended: {errors}")
            if self._problem or (is_cut_off and not is_stopping):
                cancelling.cancel(run.folder)
                return
            if self._is_ending.wait(_WATCH_SECONDS):
                time.sleep(_ENDING_WATCH_SECONDS)
            if not run.folder.exists():
                raise Refused("its folder was removed or moved")
            run.refresh()
        ending = {"cancelled": "was cancelled", "preempted": "was preempted"}.get(view.state)
        ending = ending or ("has ended" if view.live else view.state.replace("_", " "))
        cause = f": {_describe(view.failure)}" if view.failure else ""
        self.abort(f"the run {run.folder.name} {ending}{cause}")

    def _send(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._link or self._problem or self._is_done)
        if not (link := self._link):
            self.abort("the Executor was shut down before its run had started")
            return
        sent_counts, counts_due = events.CallCounts(), 0.0
        while True:
            with self._changed:
                if self._problem:
                    return
                given, counts = self._dispatcher.hand_out(), copy.copy(self._dispatcher.counts)
                self._has_closed = self._is_done
                wait = None if counts == sent_counts else counts_due - time.monotonic()
                has_news = wait is not None and (wait <= 0 or self._has_closed)
                if not (given or has_news or self._has_closed):
                    self._changed.wait(wait)
                    continue
            while given:
                self._send_calls(link, *given.popitem())
            if has_news:
                link.send(counts)
                sent_counts, counts_due = counts, time.monotonic() + _COUNTS_SECONDS
            if self._has_closed:
                link.send(calls.Close())
                self._is_ending.set()
                return

    def _send_calls(self, link: Link, worker: str, given: list[Call]) -> None:
        parts, size = [], 0
        for number, data in self._pickles(worker, given):
            for part in calls.parts_of(number, data):
                parts.append(part)
                size += part.size
                if size >= calls.PART_BYTES:
                    link.send(calls.Calls(worker, parts))
                    parts, size = [], 0
        if parts:
            link.send(calls.Calls(worker, parts))

    def _pickles(self, worker: str, given: list[Call]) -> Iterator[tuple[int, bytes]]:
        """Yield the calls' pickles, each after what the worker still needs for it."""
        if self._import_paths.get(worker) != sys.path:
            path = self._import_paths[worker] = sys.path.copy()
            yield IMPORT_PATH, pickling.dump((path, self._script), "the import path")
        for call in given:
            batch, known = call.batch, self._functions.get(worker)
            if batch.function and not (known and known() is batch):
                self._functions[worker] = weakref.ref(batch)
                yield FUNCTION, batch.function
            try:
                data = batch.pickled(call.position)
            except Exception as error:  # noqa: BLE001 - it goes to the call's outcome
                self._finish(worker, call, None, error)
            else:
                batch.observe(size=len(data))
                yield call.number, data

    def _receive(self) -> None:
        self._has_connected.wait()
        for message in self._link.receive() if self._link else ():
            if isinstance(message, calls.Results):
                self._take_results(message)
            elif isinstance(message, calls.WorkerLeft):
                self._take_exit(message)
            else:
                with self._changed:
                    self._dispatcher.add_worker(message.worker)
                    self._changed.notify()
        self._hung_up_at = time.monotonic()
        self._is_ending.set()

    def _take_results(self, results: calls.Results) -> None:
        worker = results.worker
        for part in results.parts:
            self._parts.setdefault(worker, []).append(part.data)
            if part.is_last:
                data = b"".join(self._parts.pop(worker))
                if call := self._dispatcher.call_of(worker, part.call):
                    call.batch.observe(part.seconds, len(data))
                    self._finish(worker, call, *pickling.load_outcome(data))
        with self._changed:
            for number in results.returned:
                self._dispatcher.put_back(worker, number)
            self._changed.notify()

    def _take_exit(self, left: calls.WorkerLeft) -> None:
        self._parts.pop(left.worker, None)
        if left.failure and (call := self._dispatcher.call_of(left.worker, left.call)):
            error = RuntimeError(f"the call ended its worker: {_describe(left.failure)}")
            self._finish(left.worker, call, None, error)
        with self._changed:
            self._dispatcher.remove_worker(left.worker)
            self._changed.notify()

    def _finish(self, worker: str, call: Call, value: object, error: BaseException | None) -> None:
        # The outcome comes first, so that it is there when `shutdown` returns.
        call.batch.finish(call.position, value, error)
        with self._changed:
            self._dispatcher.end(worker, call.number, has_failed=error is not None)


def _describe(failure: events.Failure) -> str:
    lines = [failure.reason, *(f"  | {line}" for line in failure.last_lines)]
    lines += [f"  log: {failure.log}"] if failure.log else []
    return "\n".join(lines + ([f"  hint: {failure.hint}"] if failure.hint else []))
