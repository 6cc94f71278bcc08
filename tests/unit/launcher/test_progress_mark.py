"""What counts as progress from one job of a chain to the next."""

from psboot.launcher.control.surroundings import progress_mark
from psboot.plan.tasks import Task
from psboot.runs.view import RunView, TaskView
from psboot.spec.grid import Axis
from psboot.spec.settings import Settings


def test_a_trial_that_has_failed_makes_progress_when_it_saves_or_succeeds(tmp_path):
    sweep, glob = (Axis("a", ("1",)),), "{psboot.train_dir}/*.pt"
    settings = Settings("x", str(tmp_path), max_jobs=9, checkpoint=glob, sweep=sweep)
    view, marks = RunView(), []

    def run_trial(state):
        view.trials[0] = trial = TaskView(Task("trial", 0, "n1"))
        trial.state = state
        view.history.append(trial)
        marks.append(progress_mark(settings, view))

    run_trial("failed")
    run_trial("failed")
    (tmp_path / "trials" / "0").mkdir(parents=True)
    (tmp_path / "trials" / "0" / "step-1.pt").write_text("weights")
    run_trial("stopped")
    run_trial("succeeded")
    assert marks[0] == marks[1]
    assert len(set(marks)) == 3
