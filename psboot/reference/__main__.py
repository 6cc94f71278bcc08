"""Runs the reference trainer."""

import runpy

from psboot.reference import put_on_path

put_on_path()
runpy.run_module("train", run_name="__main__", alter_sys=True)
