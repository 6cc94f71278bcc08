"""Finds the best request that Slurm will grant, by trying candidates with `--test-only`.

The resources that psboot adds to the user's request are dropped if Slurm refuses them.
"""

import bisect
import re
from collections.abc import Callable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from psboot.base.errors import Refused
from psboot.base.text import counted, duration
from psboot.slurm.accounting import Accounting
from psboot.slurm.candidates import (
    binding_caps,
    candidates,
    fitting,
    gpus_needed,
    leaves_gpus_open,
)
from psboot.slurm.commands import SlurmError
from psboot.slurm.demand import caps_for, least_seconds, why_over_limit
from psboot.slurm.job_plan import JobPlan
from psboot.slurm.limits import CPU, GPU, MEMORY, Cap, Limits
from psboot.slurm.refusals import FlagNames, refusal
from psboot.slurm.site import Site
from psboot.slurm.user_options import has_cpus, passed_on

# Returns the output of `--test-only` for a request, or raises SlurmError.
Test = Callable[[JobPlan], str]
# Slurm 26.05 prints a stray "a" after the time.
_START = re.compile(
    r"(?:at ([0-9]+) (?:a )?)?using ([0-9]+) processors on nodes .*? in partition (\S+)"
)
# Slurm also gives this error when the nodes are only drained for a while.
_NO_NODES = "node configuration is not available"
_TEMPORARILY_UNAVAILABLE = re.compile(
    r"Required node not available|Required partition not available|nodes are busy"
)


class Grant(Struct, frozen=True):
    """A request that can run, now or later."""

    settings: JobPlan
    partitions: Sequence[str]
    # The total CPUs that Slurm would allocate, if it reported them.
    cpus: int | None = None
    # When Slurm expects it to start, as a Unix time.
    start: int | None = None


class Negotiation:
    """Tests requests on one site. `must_be_whole` means that the user asked for whole nodes.

    For the ps component of a job, `whole_job` is the request that it is a part of.
    """

    def __init__(
        self,
        site: Site,
        test: Test,
        accounting: Accounting,
        *,
        must_be_whole: bool = False,
        whole_job: JobPlan | None = None,
    ) -> None:
        self._site, self._test, self._must_be_whole = site, test, must_be_whole
        self._accounting, self._whole_job = accounting, whole_job
        self._flags = FlagNames("--ps_nodes", "--ps_partition") if whole_job else FlagNames()
        self._answers: dict[JobPlan, Grant | str] = {}

    def limits(self, asked: JobPlan, partitions: Sequence[str]) -> Limits:
        account = passed_on(asked, "--account", "-A") or asked.account
        qos = asked.limiting_qos or passed_on(asked, "--qos", "-q") or asked.qos
        return self._accounting.limits(self._site, account, qos, partitions)

    def caps(self, asked: JobPlan, partitions: Sequence[str]) -> dict[str, Cap]:
        """Return the most that psboot may ask for on each node, where the user has left it open."""
        kinds, nodes = self._site.kinds_in(partitions), (self._whole_job or asked).all_nodes
        caps = caps_for(asked, kinds, self.limits(asked, partitions), nodes)
        if asked.limiting_qos == "" or (asked.limiting_qos and not binding_caps(caps, kinds)):
            # A limit that we cannot see has stopped a larger request, so add nothing to this one.
            return {CPU: Cap(0), MEMORY: Cap(0), GPU: Cap(gpus_needed(asked))}
        return caps

    def most_nodes(self, asked: JobPlan, partitions: Sequence[str], high: int) -> int:
        """Return the highest node count up to `high` that the limits allow with as much on each."""
        kinds, low = self._site.kinds_in(partitions), asked.num_nodes

        def per_node(count: int) -> dict[str, int]:
            caps = binding_caps(self.caps(replace(asked, num_nodes=count), partitions), kinds)
            return {resource: cap.amount for resource, cap in caps.items()}

        def is_too_many(count: int) -> bool:
            more, limits = replace(asked, num_nodes=count), self.limits(asked, partitions)
            is_over = why_over_limit(more, kinds, limits, must_be_whole=self._must_be_whole)
            return bool(is_over) or (asked.exclusive and per_node(count) != per_node(low))

        return low + bisect.bisect_left(range(low + 1, high + 1), True, key=is_too_many)  # noqa: FBT003

    def settle(self, asked: JobPlan) -> Grant:
        """Return the best request that Slurm accepts. Raises Refused if none could ever run."""
        site = self._site
        named = passed_on(asked, "--partition", "-p") or asked.partition
        partitions = named.split(",") if named else list(filter(None, [site.default_partition]))
        visible = site.kinds_in(partitions)
        may_have_gpus = not visible or any(kind.gpus for kind in visible)
        if leaves_gpus_open(asked) and not site.lists_no_gpus:
            if named and not may_have_gpus:
                asked = replace(asked, gres="none")
            elif not asked.exclusive:
                raise Refused(
                    "--noexclusive shares nodes, so say how many GPUs to take on each: "
                    "--gres=gpu:1, or --gres=none."
                )
        result = self._best(asked, partitions)
        if isinstance(result, str) and not named and not may_have_gpus and asked.gres != "none":
            result = self._in_a_gpu_partition(asked) or result
        if isinstance(result, str) and leaves_gpus_open(asked) and not site.kinds_in(partitions):
            # No GPU nodes are visible, so try without GPUs.
            without_gpus = self._best(replace(asked, gres="none"), partitions)
            result = result if isinstance(without_gpus, str) else without_gpus
        self._check_limits(asked, partitions if isinstance(result, str) else result.partitions)
        if isinstance(result, str):
            raise self._refusal(asked, partitions, result)
        return result

    def tried(self, candidate: JobPlan, partitions: Sequence[str]) -> Grant | str:
        """Test one request, once, and return its grant or Slurm's refusal. Raises Refused."""
        if candidate not in self._answers:
            try:
                start = _START.search(self._test(candidate))
            except SlurmError as error:
                if error.unanswered:
                    raise Refused(f"Slurm does not answer: {error}. Try again later.") from None
                self._answers[candidate] = str(error)
            else:
                chosen = [start[3]] if start and start[3] not in partitions else partitions
                cpus, when = (int(start[n]) if start and start[n] else None for n in (2, 1))
                self._answers[candidate] = Grant(candidate, chosen, cpus, when)
        return self._answers[candidate]

    def _best(
        self, asked: JobPlan, partitions: Sequence[str], *, may_move: bool = True
    ) -> Grant | str:
        """Return the grant for the best candidate that Slurm accepts, or the reason for refusal."""
        reason, fallback, caps = "", None, self.caps(asked, partitions)
        for candidate in candidates(
            asked, self._site, partitions, caps, must_be_whole=self._must_be_whole
        ):
            answer = self.tried(candidate, partitions)
            if isinstance(answer, str):
                answer = self._grant_for_later(candidate, partitions, answer) or answer
            if isinstance(answer, str):
                reason = answer  # Keep the last: psboot added the least to that candidate.
            elif answer.partitions != partitions and may_move:
                # A submit filter chose another partition, which has other nodes and limits.
                redirected = self._best(asked, answer.partitions, may_move=False)
                return answer if isinstance(redirected, str) else redirected
            elif exceeded := self._exceeded_limit(candidate, answer.partitions):
                return exceeded
            elif self._is_doubtful(answer):
                fallback = fallback or answer
            elif not (fallback and fallback.cpus) or (answer.cpus or 0) > fallback.cpus:
                return answer
        return fallback or reason

    def _check_limits(self, asked: JobPlan, partitions: Sequence[str]) -> None:
        """Refuse what the user's limits never allow, since `--test-only` does not look at them."""
        if self._site.has_submit_filter:  # It may give the job another account or QOS.
            return
        kinds, limits = self._site.kinds_in(partitions), self.limits(asked, partitions)
        if why := why_over_limit(asked, kinds, limits, must_be_whole=self._must_be_whole):
            raise Refused(why)

    def _grant_for_later(
        self, candidate: JobPlan, partitions: Sequence[str], reason: str
    ) -> Grant | None:
        """Return a grant if the request may run once drained or reserved nodes are back."""
        # This is what --test-only says of a reservation that has yet to begin.
        is_early = "Invalid time specified" in reason and passed_on(candidate, "--reservation")
        if is_early or _TEMPORARILY_UNAVAILABLE.search(reason):
            return Grant(candidate, partitions)
        if _NO_NODES not in reason:
            return None
        on_one = self._on_one_node(candidate, partitions)
        partitions = on_one.partitions if isinstance(on_one, Grant) else partitions
        # No nodes are visible, so only submitting can tell.
        if not (kinds := self._site.kinds_in(partitions)):
            may_run = isinstance(on_one, Grant) or not (
                candidate.takes_all_gpus or self._site.kinds
            )
            return Grant(candidate, partitions) if may_run else None
        usable = [
            kind
            for kind in fitting(candidate, kinds)
            if kind.cpus >= (candidate.cpus_per_node or 0)
        ]
        is_enough = sum(kind.count for kind in usable) >= candidate.worker_nodes
        may_run = is_enough and not all(kind.is_available for kind in usable)
        return Grant(candidate, partitions) if may_run else None

    def _on_one_node(self, candidate: JobPlan, partitions: Sequence[str]) -> Grant | str:
        """Test the request on one node, to learn its validity and partition when too few are up."""
        if candidate.node_order or passed_on(candidate, "--nodelist", "-w"):
            return ""
        return self.tried(
            replace(candidate, num_nodes=1, spare_nodes=0, min_nodes=None), partitions
        )

    def _is_doubtful(self, grant: Grant) -> bool:
        """Tell whether a later candidate may serve better."""
        candidate = grant.settings
        kinds = fitting(candidate, self._site.kinds_in(grant.partitions))
        if grant.cpus is None:
            is_one_up = any(kind.is_available for kind in kinds)
            return is_one_up and _NO_NODES in str(self._on_one_node(candidate, grant.partitions))
        # A submit filter or --exclusive=user can undo --exclusive, leaving one core per node.
        is_one_core = (
            grant.cpus / candidate.worker_nodes <= 2 < min((k.cpus for k in kinds), default=0)
        )
        return candidate.exclusive and is_one_core and not has_cpus(candidate)

    def _exceeded_limit(self, candidate: JobPlan, partitions: Sequence[str]) -> str | None:
        """Return the partition limit that the request exceeds, as Slurm would queue it forever.

        The flags of a QOS can lift the node and time limits.
        """
        site, name = self._site, ",".join(partitions)
        totals = site.partition_limits(partitions, "TotalNodes")
        if all(total and total < candidate.worker_nodes for total in totals) and len(totals) == 1:
            return f"partition {name} has {counted(totals[0] or 0, 'node')}"
        flags = self.limits(candidate, partitions).qos_flags
        has_qos = "qos" in site.config.get("AccountingStorageEnforce", "")
        if has_qos and (flags is None or site.has_submit_filter):
            return None
        max_nodes, max_time = (
            site.partition_limits(partitions, key) for key in ("MaxNodes", "MaxTime")
        )
        nodes = 0 if "PartitionMaxNodes" in (flags or ()) else candidate.worker_nodes
        seconds = 0 if "PartitionTimeLimit" in (flags or ()) else least_seconds(candidate)
        if all(limit and limit < nodes for limit in max_nodes):
            return f"partition {name} allows a job {counted(max_nodes[0] or 0, 'node')}"
        if all(limit and limit < seconds for limit in max_time):
            return f"partition {name} allows a job {duration(max_time[0] or 0)} (--time)"
        return None

    def _in_a_gpu_partition(self, asked: JobPlan) -> Grant | None:
        """Return the grant in the only GPU partition that accepts the job. Several are refused."""
        site = self._site
        names = sorted({kind.partition for kind in site.kinds if kind.gpus})
        shown = [name for name in names if site.partitions.get(name, {}).get("Hidden") != "YES"]
        tries = {
            name: self._best(replace(asked, partition=name), [name]) for name in shown or names
        }
        grants = {name: result for name, result in tries.items() if isinstance(result, Grant)}
        if len(grants) > 1:
            raise Refused(
                f"the default partition has no GPUs, and several others do: {', '.join(grants)}. "
                "Choose one with --partition, or run on CPUs with --gres=none."
            )
        if not grants and len(tries) == 1:
            ((name, reason),) = tries.items()
            raise self._refusal(asked, [name], str(reason))
        return next(iter(grants.values()), None)

    def _refusal(self, asked: JobPlan, partitions: Sequence[str], reason: str) -> Refused:
        return refusal(
            asked,
            partitions,
            reason,
            site=self._site,
            accounting=self._accounting,
            flags=self._flags,
        )
