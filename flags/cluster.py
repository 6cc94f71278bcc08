"""The reference trainer's flags for a task's place in the cluster. psboot sets these."""

from absl import flags

JOB_NAME = flags.DEFINE_enum(
    "job_name", "worker", ["worker", "ps", "evaluator"], "This task's role."
)
TASK = flags.DEFINE_integer("task", 0, "This task's index within its role.", lower_bound=0)
PS_TASKS = flags.DEFINE_integer("ps_tasks", 0, "The number of parameter servers.", lower_bound=0)
PS_HOSTS = flags.DEFINE_list("ps_hosts", [], "host:port of each ps. None: train in one process.")
WORKER_HOSTS = flags.DEFINE_list("worker_hosts", [], "host:port of each worker.")
TRAIN_DIR = flags.DEFINE_string("train_dir", None, "Where checkpoints and results go.")
