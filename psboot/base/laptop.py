"""What the psboot on a login node knows of the laptop that it works for, under `--ssh`.

Such a process serves one command, so this is global, as its working folder is.
"""

from collections.abc import Callable, Mapping, Sequence

from msgspec import Struct

# It is set for all that starts on the cluster, whose copy of psboot.flags still holds --ssh.
ON_CLUSTER_VARIABLE = "PSBOOT_ON_CLUSTER"
# The text, source and layer of a word from a flag file.
FlagWord = tuple[str, str, int]


class Laptop(Struct):
    """The laptop's part of a command."""

    # Its name for the cluster, and the project's folder there.
    host: str
    folder: str
    # The words of its default flag files, and those of each file that --flagfile names.
    default_flags: Sequence[FlagWord]
    flag_files: Mapping[str, Sequence[FlagWord]]
    # The --ssh flags that were typed, which a suggested command needs too.
    typed_flags: Sequence[str]
    # Sends files of a run to the laptop, given the run's name and their paths by name.
    send_files: Callable[[str, Mapping[str, str]], object]
    # Tells the laptop that the run of this name is in the queue.
    confirm: Callable[[str], object]
    # It is the same when a submission is repeated because its answer was lost.
    token: str = ""
    code_version: tuple[str | None, bool | None, str] = (None, None, "")
    # The laptop's files lie in `mirror + folder`. Git tracks those whose value is true.
    mirror: str = ""
    is_tracked: Mapping[str, bool] = {}


served: Laptop | None = None
