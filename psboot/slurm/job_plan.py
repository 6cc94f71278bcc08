"""A run's settings together with what was settled with Slurm, which only its backends can see."""

from msgspec.structs import asdict

from psboot.base import codec
from psboot.spec.settings import Settings


class JobPlan(Settings, frozen=True):
    """The request for a run's job. Its own fields are stored beside the other settings."""

    # The run is only a step of the user's own job.
    in_allocation: bool = False
    # psboot set `gres` only to get nodes with GPUs, so the run uses all GPUs that the job holds.
    takes_all_gpus: bool = False
    # The site enforces limits on jobs.
    has_limits: bool = False
    # psboot could read the job's limits, and no submit filter can change them.
    knows_limits: bool = False
    # psboot has added to the request, and will take that back if the job is over a limit.
    may_shrink: bool = False
    # After a larger request has met a limit: that job's QOS, or "" if its limits are of no help.
    limiting_qos: str | None = None
    # The site's Slurm lists no GPUs, so a job with a whole node may use all cards on that node.
    has_unlisted_gpus: bool = False
    # The site ends a whole step when one of its processes is out of memory, unless told not to.
    has_oom_kill_step: bool = False
    # The order of the nodes, from $SLURM_HOSTFILE.
    node_order: tuple[str, ...] = ()
    # The Slurm options of the job's second component, if --ps_nodes needs one.
    ps_options: tuple[str, ...] = ()

    @classmethod
    def of(cls, settings: Settings) -> "JobPlan":
        if isinstance(settings, JobPlan):
            return settings
        fields = asdict(settings) | dict(settings.backend_fields) | {"backend_fields": ()}
        plan: JobPlan = codec.convert(fields, cls)
        return plan
