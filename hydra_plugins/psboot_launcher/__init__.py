"""Hydra's `hydra/launcher=psboot`."""
