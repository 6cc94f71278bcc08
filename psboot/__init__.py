"""One command to a running, supervised training cluster on Slurm.

`psboot.client` is the only public module; all others are internal.
"""

__version__ = "0.1.0"
