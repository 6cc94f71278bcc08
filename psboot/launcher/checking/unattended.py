"""Works out the options that --unattended stands for."""

from psboot import reference
from psboot.spec.arguments import Given
from psboot.spec.run_options import MAX_JOBS
from psboot.spec.value_types import HANG_TIMEOUT


def imply_unattended(given: Given, *, is_reference: bool) -> None:
    """Set the options that --unattended implies, but for those that were given beside it."""
    if not given["unattended"]:
        return

    def is_given(name: str) -> bool:
        # What is typed wins over a flag file, whichever of the two holds --unattended.
        is_beside = name in given.assignments and not given.on_command_line("unattended")
        return is_beside or given.on_command_line(name)

    implied = {"detach": True, "max_jobs": MAX_JOBS, "hang_timeout": HANG_TIMEOUT.parse("auto")}
    given.values |= {name: value for name, value in implied.items() if not is_given(name)}
    given.values["restarts_by_cause"] = not is_given("max_restarts")
    if is_reference and not given["checkpoint"]:
        given.values["checkpoint"] = reference.CHECKPOINTS
    if not given["checkpoint"]:
        raise given.error(
            "unattended",
            "--unattended must know where the trainer saves, to resume it and to see that it gains. "
            "Add a glob, as in --checkpoint 'out/checkpoint-*'.",
        )
