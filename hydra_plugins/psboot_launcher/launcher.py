"""Runs a batch of Hydra jobs as one psboot sweep.

Each trial runs the app's command line again. In the trial, Hydra builds this launcher too. It finds
the batch file in its environment, runs that one job and exits before Hydra starts to sweep.
"""

import contextlib
import json
import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from hydra.core.utils import JobReturn, configure_log, run_job, setup_globals
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf, open_dict

from hydra_plugins.psboot_launcher import _results
from psboot.base.errors import Refused
from psboot.spec.settings import Settings

_BATCH_VARIABLE = "PSBOOT_HYDRA_BATCH"


class PsbootLauncher(Launcher):
    """Hands each batch of jobs to psboot. See `config.PsbootLauncherConf` for the settings."""

    def __init__(self, flags: Sequence[str] = (), **keywords: object) -> None:
        self._keywords, self._flags = keywords, list(flags)
        # The run folder of the first batch, whose snapshot the later ones share.
        self._first_batch = ""

    def setup(
        self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig
    ) -> None:
        self._context, self._function, self._config = hydra_context, task_function, config
        if batch_file := os.environ.pop(_BATCH_VARIABLE, None):
            self._run_job_in_trial(batch_file)

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> Sequence[JobReturn]:
        from psboot.launcher.control.tracking import TrackedRun
        from psboot.runs.folder import RunFolder
        from psboot.runs.hints import error_line

        setup_globals()
        configure_log(self._config.hydra.hydra_logging, self._config.hydra.verbose)
        if not job_overrides:
            return []
        sweep_dir = os.path.abspath(self._config.hydra.sweep.dir)
        # Use a new run name each time: Hydra expects every job to run, even in a reused folder.
        name = f"{self._config.hydra.job.name}-{initial_job_idx}-{os.urandom(3).hex()}"
        batch = {
            "sweep_dir": sweep_dir,
            "first": initial_job_idx,
            "jobs": list(map(list, job_overrides)),
        }
        settings = self._run_sweep(name, batch)
        if settings.detach or settings.dry_run:
            return []  # No job has an outcome yet.

        folder = RunFolder(settings.run_dir)
        run, jobs = TrackedRun(folder), []
        for trial, overrides in zip(run.view.all_trials(run.settings), job_overrides, strict=True):
            config = self._job_config(overrides, initial_job_idx + trial.task.index, sweep_dir)
            hydra_config = OmegaConf.masked_copy(config, "hydra")
            app_config = OmegaConf.masked_copy(
                config, [str(key) for key in config if key != "hydra"]
            )
            job = JobReturn(overrides=list(overrides), cfg=app_config, hydra_cfg=hydra_config)
            failure = trial.failure or run.view.failure
            why_missing = (
                error_line(failure)
                if failure
                else f"the job did not finish: the run {run.view.state}"
            )
            _results.read_into(job, folder.trial(trial.task.index), why_missing)
            jobs.append(job)
        return jobs

    def _run_sweep(self, name: str, batch: dict[str, Any]) -> Settings:
        from hydra_plugins.psboot_launcher import _submitting
        from psboot.runs.snapshots.paths import words_for_copy

        record = os.path.join(batch["sweep_dir"], ".psboot", name)
        numbers = range(batch["first"], batch["first"] + len(batch["jobs"]))
        # Naming the placeholder keeps psboot from appending --job, which Hydra would refuse.
        app = [
            "env",
            f"{_BATCH_VARIABLE}={{psboot.sweep.job}}:{record}.json",
            sys.executable,
            *sys.orig_argv[1:],
        ]
        # A default flag file's --detach is for the command line, where a job id is expected.
        keywords = {**self._keywords, "detach": bool(self._keywords.get("detach"))}
        sweeper = self._config.hydra.sweeper.get("_target_", "")
        with (
            _submitting.errors_as_exit(),
            _submitting.read_batch(name, numbers, keywords, self._flags, app) as invocation,
        ):
            prepared = _submitting.prepare_and_show(invocation, self._first_batch)
            if prepared.settings.detach and not sweeper.endswith(".BasicSweeper"):
                raise Refused(
                    f"the sweeper {sweeper.rpartition('.')[2]} needs each job's return value, so "
                    "it cannot go with detach. Leave hydra.launcher.detach out."
                )
            if not prepared.settings.dry_run:
                self._first_batch = self._first_batch or prepared.settings.run_dir
                if prepared.snapshot:
                    batch["jobs"] = [
                        words_for_copy(prepared.snapshot, job) for job in batch["jobs"]
                    ]
                os.makedirs(os.path.dirname(record), exist_ok=True)
                with open(f"{record}.json", "w", encoding="utf-8") as file:
                    json.dump(batch, file)
                with contextlib.suppress(OSError):  # Some file systems have no links.
                    os.symlink(prepared.settings.run_dir, record)
                _submitting.submit_and_show(invocation, prepared)
        return prepared.settings

    def _job_config(self, overrides: Sequence[str], number: int, sweep_dir: str) -> DictConfig:
        config = self._context.config_loader.load_sweep_config(self._config, list(overrides))
        with open_dict(config):
            config.hydra.job.id, config.hydra.job.num = str(number), number
            config.hydra.sweep.dir = sweep_dir  # Its ${now:...} was resolved when the sweep began.
        return config

    def _run_job_in_trial(self, number_and_file: str) -> NoReturn:
        number, _, batch_file = number_and_file.partition(":")
        with open(batch_file, encoding="utf-8") as file:
            batch = json.load(file)
        setup_globals()
        folder = os.environ["PSBOOT_TRAIN_DIR"]
        _results.forget(folder)
        overrides = batch["jobs"][int(number) - batch["first"]]
        job = run_job(
            task_function=self._function,
            config=self._job_config(overrides, int(number), batch["sweep_dir"]),
            job_dir_key="hydra.sweep.dir",
            job_subdir_key="hydra.sweep.subdir",
            hydra_context=self._context,
        )
        if error := _results.write(folder, job):
            sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(1 if error else 0)
