"""The agents that one srun starts, and the meaning of what that srun prints."""

import contextlib
import signal
from collections.abc import Mapping, Sequence

from psboot.backends.agent_processes import AgentProcesses, start_process
from psboot.backends.exit_signal import ExitSignal
from psboot.backends.slurm_scheduler import SlurmScheduler
from psboot.base.signals import CANCEL_SIGNAL
from psboot.lifecycle.scheduler import Notice
from psboot.protocol.events import Failure
from psboot.runs.record import KnownRun
from psboot.slurm import hostlist, srun_messages
from psboot.slurm.commands import SlurmError, tells_of_outage
from psboot.slurm.job_plan import JobPlan
from psboot.slurm.jobs import Job
from psboot.slurm.pending import names_a_size_limit
from psboot.slurm.refusals import policy_advice


def notice_of(line: str, *, may_shrink: bool = False) -> Notice:
    if nodes := srun_messages.failed_nodes(line):
        return Notice(down_nodes=hostlist.expand(nodes))
    if job_id := srun_messages.queued_job(line):
        return Notice(job_id=job_id)
    if srun_messages.step_waits(line):
        return Notice(note="waiting for the job's other steps to free their nodes")
    if srun_messages.is_routine(line):
        return Notice()
    refusal = None
    if words := srun_messages.refusal(line):
        refusal = Failure("setup", f"Slurm refused the request: {words}")
    return Notice(
        problem=line,
        exits=srun_messages.ended_agents(line),
        stop=srun_messages.stop_cause(line),
        is_revoked=srun_messages.is_revocation(line),
        is_outage=tells_of_outage(line),
        failed_prolog=srun_messages.failed_prolog(line) or "",
        over_memory=srun_messages.over_memory(line),
        refusal=refusal,
        advice=policy_advice(line),
        is_too_large=may_shrink and names_a_size_limit(line),
    )


class SrunAgents(AgentProcesses):
    """Agents started by one srun. Without `owns_job`, only the step is ever cancelled."""

    def __init__(self, argv: Sequence[str], env: Mapping[str, str], *, owns_job: bool) -> None:
        # If this process is killed, srun gets SIGALRM, which makes a waiting srun leave the queue.
        # A running srun ignores it, and the coordinator stops the run cleanly when its stdin
        # closes. A second SIGALRM could kill a waiting srun before it has withdrawn its job.
        self._exit_signal = ExitSignal(signal.SIGALRM)

        def before_exec() -> None:
            self._exit_signal.arm()
            # Slurm 26.05's srun would kill the tasks as soon as its output has no reader.
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGPIPE})

        srun = start_process(argv, env, before_exec, [self._exit_signal.reader.fileno()])
        super().__init__([srun])
        self._owns_job = owns_job
        self._run: KnownRun | None = None

    def belong_to(self, run: KnownRun) -> None:
        self._run = run

    def notice_of(self, line: str) -> Notice:
        return notice_of(
            line, may_shrink=bool(self._run and JobPlan.of(self._run.settings).may_shrink)
        )

    def _job(self) -> Job | None:
        if not (self._run and self.job_id):
            return None
        inside = self.job_id if self._run.settings.detach else ""
        return SlurmScheduler(self._run, inside=inside).job(self.job_id)

    def ask_to_leave(self) -> None:
        if (job := self._job()) and self.step:
            # The timeout is short because scancel, after signalling the other nodes, waits a long
            # time for one that is unreachable.
            with contextlib.suppress(SlurmError):
                job.signal(str(int(CANCEL_SIGNAL)), self.step, timeout=2)

    def end(self) -> None:
        self.processes[0].terminate()  # srun then has Slurm kill them.

    def abandon(self) -> None:
        super().abandon()  # srun would wait for ever for an unreachable node.
        if (job := self._job()) and (self._owns_job or self.step):
            with contextlib.suppress(SlurmError):
                job.cancel("" if self._owns_job else self.step)
