"""A seeded world for the real lifecycle: a stand-in scheduler, batch scripts, users and faults.

Every process is a generator that yields the seconds until its next action, and may die there.
"""

import heapq
import itertools
import math
import random

from msgspec import Struct
from msgspec.structs import replace

from psboot.base.errors import SchedulerError
from psboot.lifecycle.actions import Actor, Awaited, Purpose
from psboot.lifecycle.conclusion import conclude
from psboot.lifecycle.loop import Lifecycle
from psboot.lifecycle.scheduler import FORGOTTEN, NO_ANSWER, JobEnd, JobPhase, JobState
from psboot.protocol import events
from psboot.protocol.events import Failure, Interrupted, Outcome, Record
from psboot.runs.view import RunView
from psboot.spec.settings import Settings

PROCESS = events.Process("host", 1, 0)
# How long cut-off tasks take to notice their mark, and how long a fence waits for that.
NOTICING_SECONDS, FENCE_SECONDS = 4, 7
BUG = Failure("task", "raised", "n1", "worker", 0, 1)
LOST_NODE = Failure("node", "node n2 was lost", "n2")


class Job(Struct, frozen=True):
    phase: JobPhase = JobPhase.QUEUED
    after: tuple[str, ...] = ()
    cause: JobEnd | None = None
    # Tells one start of the job from another.
    start: int = 0
    may_requeue: bool = True
    ended: float = math.inf


class Script:
    """One start of a batch job."""

    def __init__(self, job, start):
        self.job, self.start = job, start
        self.launch = f"s.{job}.{start}"
        self.is_alive = True
        self.is_cut_off = self.is_signalled = self.is_preempted = False


class Cluster:
    """The scheduler's own state, which it may lose the last seconds of."""

    def __init__(self, world):
        self.world, self.jobs, self.last_id, self.back_at = world, {}, 0, 0
        self._saved = [(-math.inf, {}, 0)]
        self._starts = itertools.count(1)

    def change(self, job, **fields):
        self.jobs = self.jobs | {job: replace(self.jobs.get(job, Job()), **fields)}
        self._saved.append((self.world.now, self.jobs, self.last_id))

    def submit(self, after):
        self.last_id += 1
        self.change(job := str(self.last_id), after=tuple(after), may_requeue=self.world.requeues)
        self.schedule()
        return job

    def phase_of(self, job):
        known = self.jobs.get(job)
        is_kept = known and self.world.now < known.ended + self.world.memory
        return known.phase if is_kept else JobPhase.FORGOTTEN

    def queued(self):
        return [job for job in self.jobs if self.phase_of(job) is JobPhase.QUEUED]

    def runs(self, script):
        job = self.jobs.get(script.job)
        return (
            job and job.start == script.start and job.phase in (JobPhase.RUNNING, JobPhase.ENDING)
        )

    def schedule(self):
        self.world.spawn(self._start_jobs(), self.world.random.choice((0.1, 2, 400)))

    def _start_jobs(self):
        yield max(0, self.back_at - self.world.now)
        is_free = (JobPhase.OVER, JobPhase.FORGOTTEN)
        for job in self.queued():
            if all(self.phase_of(other) in is_free for other in self.jobs[job].after):
                self.change(job, phase=JobPhase.RUNNING, start=next(self._starts), cause=None)
                self.world.start_script(Script(job, self.jobs[job].start))

    def finish(self, job, cause=None):
        self.change(job, phase=JobPhase.OVER, cause=cause, ended=self.world.now)
        self.schedule()

    def stop(self, job, cause, *, requeues=False):
        """End or requeue a job, and signal its script."""
        scripts = [s for s in self.world.scripts if s.job == job and s.is_alive and self.runs(s)]
        if requeues and self.jobs[job].may_requeue:
            self.change(job, phase=JobPhase.QUEUED)
            self.world.spawn(self._start_jobs(), 40)
        elif scripts and not scripts[0].is_cut_off:
            self.change(job, phase=JobPhase.ENDING, cause=cause)
        else:
            self.finish(job, cause)
        for script in scripts:
            script.is_signalled = not script.is_cut_off

    def go_back(self, seconds, away):
        """Crash, and come back after `away` seconds with the state of some seconds before."""
        self._saved = [state for state in self._saved if state[0] <= self.world.now - seconds]
        _, self.jobs, self.last_id = self._saved[-1]
        self.back_at = self.world.now + away
        yield away + 1
        scripts = [script for script in self.world.scripts if script.is_alive]
        for script in (script for script in scripts if not self.runs(script)):
            script.is_signalled = True
        self.schedule()
        yield self.world.random.choice((0, 1800))  # It may take long to miss a job's script.
        scripts = [script for script in self.world.scripts if script.is_alive]
        for job in list(self.jobs):
            is_running = self.phase_of(job) in (JobPhase.RUNNING, JobPhase.ENDING)
            if is_running and not any(s.job == job and self.runs(s) for s in scripts):
                self.stop(job, JobEnd.NODE_FAILURE, requeues=True)
        self.schedule()


class Client:
    """One process's `Journal`, `Scheduler` and `Surroundings`."""

    def __init__(self, world, script=None):
        self._world, self._cluster, self._script = world, world.cluster, script
        self.settings, self.view, self._read = world.settings, RunView(), 0
        self.lifecycle, self.is_reading = Lifecycle(self, self, self), False

    def catch_up(self):
        self.view.update(self._world.log[self._read :])
        self._read = len(self._world.log)

    def log(self, event, turn=None):
        self._world.append(Record(self._world.now, "", event, "s", turn))
        self.catch_up()

    def _reach(self):
        if self._world.now < self._cluster.back_at or (self._script and self._script.is_cut_off):
            raise SchedulerError("no answer", unanswered=True)

    def _answer(self):
        """Lose the answer to a request that has been carried out, or die before it comes."""
        if self._world.strikes("lost answer", 0.15):
            raise SchedulerError("timed out", unanswered=True)
        if self._world.strikes("death", 0.02):
            raise GeneratorExit

    def describe(self, job):
        self._reach()
        if (phase := self._cluster.phase_of(job)) is JobPhase.FORGOTTEN:
            return FORGOTTEN
        known, is_own = self._cluster.jobs[job], self._script and self._script.job == job
        is_restarted = is_own and (phase is JobPhase.QUEUED or known.start != self._script.start)
        return JobState(phase, known.cause, is_restarted=bool(is_restarted))

    def find(self):
        self._reach()
        return [
            job for job, known in self._cluster.jobs.items() if known.phase is not JobPhase.OVER
        ]

    def submit(self, after):
        self._reach()
        if self._world.strikes("refusal", 0.3):
            raise SchedulerError("too many jobs")
        job = self._cluster.submit(after)
        self._answer()
        return job

    def cancel(self, job):
        self._reach()
        assert not self.is_reading, "a verb that only reads has cancelled a job"
        if self._cluster.phase_of(job) in (JobPhase.QUEUED, JobPhase.RUNNING):
            self._cluster.stop(job, JobEnd.CANCELLED)
        self._answer()

    def requeue(self, job):
        self._reach()
        if not (self._cluster.runs(self._script) and self._cluster.jobs[job].may_requeue):
            raise SchedulerError("requeue is disabled")
        self._cluster.stop(job, None, requeues=True)
        self._answer()

    def change(self, job, change):
        self._reach()
        if change.forbids_requeue and job in self._cluster.jobs:
            self._cluster.change(job, may_requeue=False)

    def now(self):
        return self._world.now

    def last_output(self):
        return ()

    def progress(self, _view):
        return str(self._world.saves)

    def awaited(self):
        return Awaited()

    def pass_on_waiters(self, job):
        pass

    def fence(self, view):
        if view.last_claim in (writers := self._world.writers):
            writers[view.last_claim] = min(writers[view.last_claim], self.now() + NOTICING_SECONDS)
        self._world.replaced.add(view.last_claim)
        return FENCE_SECONDS


class World:
    """One run's history. `faults` are the kinds that may strike it."""

    def __init__(self, seed, faults, max_jobs=30):
        self.random, self.faults = random.Random(seed), faults
        self.settings = Settings(
            "x", "/x", submission="s", detach=True, max_jobs=max_jobs, checkpoint="*"
        )
        self.now, self._agenda, self._order = 0.0, [], itertools.count()
        self.requeues = not self.strikes("refusal", 0.3)
        self.memory = self.random.choice((2, 300)) if "short memory" in faults else 300
        self.cluster, self.scripts = Cluster(self), []
        self.log, self.truth = [], RunView()
        # For each launch, until when its tasks may write.
        self.writers, self.replaced = {}, set()
        self.saves, self._jobs_needed = 0, self.random.randint(1, 3)
        self.ends, self.end_commands = [], []
        self._last_crash, self._is_submitting = -math.inf, True
        self.has_finished = self.is_cancelled = False

    def strikes(self, fault, chance):
        return fault in self.faults and self.random.random() < chance

    def spawn(self, process, delay=0.0):
        heapq.heappush(self._agenda, (self.now + delay, next(self._order), process))

    def append(self, record):
        was_live = self.truth.live
        self.log.append(record)
        self.truth.apply(record)
        assert was_live or not self.truth.live, "a run that had ended goes on"
        if not self.truth.live and (was_live or self.truth.state != self.ends[-1]):
            self.ends.append(self.truth.state)

    def run(self):
        """Play the history to its end, and then let the user `wait`."""
        self.append(Record(0, "", events.Submitted("s", PROCESS)))
        self.spawn(self._launcher(self.cluster.submit(())), self.random.choice((0, 0, 3)))
        self._play()
        self.faults = ()
        self.spawn(self._verb(Purpose.WAIT), max(0, self.cluster.back_at - self.now))
        self._play()

    def _play(self):
        for _ in range(20_000):
            if not self._agenda:
                return
            self.now, _, process = heapq.heappop(self._agenda)
            seconds = next(process, None)
            if seconds is not None:
                self.spawn(process, seconds + self.random.random() / 10)
        raise AssertionError("the history does not end")

    def _launcher(self, job):
        self._is_submitting = False
        if self.strikes("death", 0.1):
            self.is_cancelled = True  # Killing the launcher may count as a cancel.
        else:
            self.append(Record(self.now, "", events.Queued(job), "s"))
        yield 0

    def _mortal(self, process):
        """Run a process, which may die between any two of its actions."""
        try:
            for seconds in process:
                if self.strikes("death", 0.01):
                    return
                yield seconds
        except GeneratorExit:
            return

    def _verb(self, purpose):
        client = Client(self)
        yield 3 * self._is_submitting  # The launcher's lock shows that it watches the run.
        if purpose is Purpose.CANCEL:
            self.is_cancelled = True
            client.log(Interrupted("cancelled", by="user"))
            yield self.random.choice((0, 1, 30))
        client.is_reading = purpose is Purpose.READ
        yield from client.lifecycle.steps(Actor(purpose))
        if not client.is_reading:
            self._run_end_command(client)

    def _run_end_command(self, client):
        if not (client.view.live or self.end_commands):
            self.end_commands.append(client.view.state)

    def _disturb(self):
        """Let users and the scheduler do something soon after a job has started or stopped."""
        delay = self.random.choice((0, 0.3, 1, 3, 8))
        if self.strikes("reader", 0.4):
            self.spawn(
                self._mortal(self._verb(self.random.choice((Purpose.READ, Purpose.WAIT)))), delay
            )
        if self.strikes("cancel", 0.15):
            self.spawn(self._mortal(self._verb(Purpose.CANCEL)), delay)
        if self.strikes("scancel", 0.1):
            self.spawn(self._scancel(), delay)
        if self.strikes("outage", 0.2):
            self.spawn(self.cluster.go_back(0, self.random.choice((3, 20))), delay)
        if self.now > self._last_crash + 30 and self.strikes("going back", 0.3):
            self._last_crash = self.now
            self.spawn(self.cluster.go_back(self.random.uniform(0, 5), 3), delay)

    def _scancel(self):
        if self.now >= self.cluster.back_at and (jobs := Client(self).find()):
            self.is_cancelled = True
            self.cluster.stop(self.random.choice(jobs), JobEnd.CANCELLED)
        yield 0

    def start_script(self, script):
        self.scripts.append(script)
        self.spawn(self._job(script))
        self._disturb()

    def _job(self, script):
        yield from self._mortal(self._batch_script(script))
        script.is_alive = False
        if script.launch in self.writers and not script.is_cut_off:
            self.writers[script.launch] = min(self.writers[script.launch], self.now + 40)
        yield max(0, self.cluster.back_at - self.now)
        if self.cluster.runs(script):
            self.cluster.finish(script.job, self.cluster.jobs[script.job].cause)

    def _batch_script(self, script):
        """Do as launcher/supervising/batch.py does."""
        client, actor = (
            Client(script=script, world=self),
            Actor(Purpose.START_JOB, script.job, script.launch),
        )
        yield from client.lifecycle.steps(actor)
        if client.view.live and client.view.claim == script.launch:
            yield from self._train(client, script, replace(actor, purpose=Purpose.RUN_JOB))
            client.catch_up()
            try:
                state = client.describe(script.job)
            except SchedulerError:
                state = NO_ANSWER
            self._disturb()
            actor = replace(actor, purpose=Purpose.END_JOB, ending=conclude(client.view, state))
            for seconds in client.lifecycle.steps(actor):
                if client.view.live and script.launch in self.replaced:
                    return
                yield 200 if script.is_cut_off and seconds else seconds
        self._run_end_command(client)

    def _train(self, client, script, actor):
        def log(event):
            self.append(Record(self.now, script.launch, event))

        def must_stop():
            return (
                script.is_signalled or self.truth.cancel_requested or script.launch in self.replaced
            )

        log(events.Launched(("n1", "n2"), script.job, "0", 0, PROCESS))
        if not must_stop():
            assert max(self.writers.values(), default=0) <= self.now, "two launches write"
            self.writers[script.launch] = math.inf
            for seconds in self.random.choice(((1,), (2, 4, 8), (2, 4, 8, 60))):
                yield seconds
                if must_stop():
                    break
                if seconds == 60:
                    yield from client.lifecycle.steps(actor)
        outcome = Outcome("interrupted") if must_stop() else self._end_of_training(client, script)
        if script.is_signalled and script.launch not in self.replaced:
            client.log(Interrupted("preempted" if script.is_preempted else "cancelled", by="slurm"))
        if script.launch in self.writers and outcome.failure is not LOST_NODE:
            self.writers[script.launch] = min(self.writers[script.launch], self.now)
        yield 20 * script.is_cut_off
        log(outcome)

    def _end_of_training(self, client, script):
        if (
            self.strikes("preemption", 0.4)
            and self.now >= self.cluster.back_at
            and self.cluster.runs(script)
        ):
            script.is_preempted = True
            self.cluster.stop(script.job, JobEnd.PREEMPTED, requeues=True)
            return Outcome("interrupted")
        if self.strikes("lost node", 0.2):
            return Outcome("failed", LOST_NODE)
        if self.strikes("cut-off script", 0.2) and self.cluster.runs(script):
            script.is_cut_off = True
            self.cluster.stop(script.job, JobEnd.NODE_FAILURE, requeues=True)
            return Outcome("failed", LOST_NODE)
        if self.strikes("bug", 0.1):
            return Outcome("failed", BUG)
        self.saves += not self.strikes("no save", 1)
        if self.saves >= self._jobs_needed:
            self.has_finished = True
            return Outcome("succeeded")
        client.log(Interrupted("timed_out", by="psboot"))
        return Outcome("interrupted")
