"""Preparing a run, recording it in its folder, and handing it to a backend."""
