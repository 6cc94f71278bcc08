"""`psboot cancel`: stops runs cleanly and waits for them to end."""

import asyncio

from psboot.base.errors import Refused, Unreachable
from psboot.base.threads import in_thread
from psboot.cli.verbs.verb import Verb, run_folders
from psboot.display.console import say
from psboot.launcher.control.cancelling import cancel
from psboot.runs.folder import RunFolder
from psboot.spec.arguments import Given

# Each cancel polls Slurm, and some sites limit the rate of a user's calls.
_MOST_AT_ONCE = 8


def _cancel(given: Given) -> int:
    folders = {folder.path: folder for folder in run_folders(given)}
    return max(asyncio.run(_cancel_all(list(folders.values()))))


async def _cancel_all(folders: list[RunFolder]) -> list[int]:
    """Cancel the runs side by side, since each may take its whole grace. Returns exit statuses."""
    turns = asyncio.Semaphore(_MOST_AT_ONCE)

    async def cancel_one(folder: RunFolder) -> int:
        async with turns:
            try:
                say(await in_thread(cancel, folder))
            except (Refused, Unreachable, OSError) as error:
                say(str(error), descriptor=2)
                return 1 if isinstance(error, Unreachable) else 2
        return 0

    return await asyncio.gather(*map(cancel_one, folders))


VERB = Verb(
    "cancel",
    "Stop runs in good order, and wait for them to end.",
    _cancel,
    only_reads=False,
    runs="RUN...",
)
