"""A call of srun, sbatch or salloc as a value, which is turned into words only to be run."""

import itertools
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

# The options of one component. A job has a second one only for --ps_nodes.
Component = tuple[str, ...]


class JobRequest(Struct, frozen=True):
    """`command` is the Slurm client. srun runs `program` once on each node of every component."""

    command: str
    components: tuple[Component, ...]
    program: tuple[str, ...] = ()

    @classmethod
    def parse(cls, words: Sequence[str]) -> "JobRequest":
        """Read the srun of a batch script: one component, and then `PYTHON -m psboot...`."""
        pairs = enumerate(itertools.pairwise(words[1:]))
        start = next(at for at, (flag, name) in pairs if flag == "-m" and name.startswith("psboot"))
        return cls(words[0], (tuple(words[1:start]),), tuple(words[start:]))

    @property
    def options(self) -> Component:
        """Return the options of the first component, which holds the workers."""
        return self.components[0]

    def with_defaults(self, *options: str) -> "JobRequest":
        """Add options to the first component. Those that it has already come later, and win."""
        return replace(self, components=((*options, *self.options), *self.components[1:]))

    def with_component(self, options: Component) -> "JobRequest":
        return replace(self, components=(*self.components, options)) if options else self

    def words(self) -> tuple[str, ...]:
        parts = [word for options in self.components for word in (":", *options, *self.program)]
        return (self.command, *parts[1:])
