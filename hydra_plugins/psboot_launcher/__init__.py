"""The Hydra plugin that `hydra/launcher=psboot` selects. It runs a multirun as a psboot sweep."""
