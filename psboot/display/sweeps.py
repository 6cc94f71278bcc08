"""Describes a sweep's trials and failures, in a screenful however many there are."""

from collections import Counter
from collections.abc import Sequence

from psboot.base.text import counted, listed
from psboot.display.tables import earlier_code_line, measures_of, result_problems, table, trial_rows
from psboot.protocol.events import Failure
from psboot.runs.folder import RunFolder
from psboot.runs.hints import error_line, error_signature
from psboot.runs.ranking import metrics_first, ranking_of
from psboot.runs.results import trial_results
from psboot.runs.view import RunView, TaskView
from psboot.spec.settings import Settings

# A sweep of more trials than this shows only its best ones, and its failures by cause.
MAX_LISTED = 16
_BEST, _MAX_CAUSES, _MAX_MEASURES, _MAX_CAUSE_LETTERS = 8, 4, 5, 160


def trial_lines(
    settings: Settings, view: RunView, trials: Sequence[TaskView], sort: str | None = None
) -> list[str]:
    """Return a table of the trials that have begun, or of the best of many. Raises Refused."""
    begun = {trial.task.index: trial for trial in trials if trial.task.node}
    results = trial_results(RunFolder(settings.run_dir), begun.values())
    is_large = len(trials) > MAX_LISTED
    ranking = ranking_of(results, sort) if sort or is_large else None
    ordered = [begun[number] for number in (ranking.order(results) if ranking else begun)]
    problems = [f"psboot: {p}" for p in result_problems(results, 1 if is_large else 5)]
    earlier_code = earlier_code_line(view, trials)
    problems += [f"psboot: {earlier_code}"] if earlier_code else []
    if not is_large:
        rows = trial_rows(settings, ordered, results, shows_code=bool(earlier_code))
        return [*table(rows), *problems]
    if not ranking:
        return problems
    best = [trial for trial in ordered if ranking.key in results[trial.task.index].numbers][:_BEST]
    others = (name for name in metrics_first(measures_of(results)) if name != ranking.key)
    measures = [ranking.key, *others][:_MAX_MEASURES]
    advice = "" if sort else " (`psboot status --sort KEY` ranks by another number)"
    heading = f"the {counted(len(best), 'trial')} with the {ranking}{advice}:"
    rows = trial_rows(settings, best, results, measures, shows_code=bool(earlier_code))
    return [heading, *table(rows), *problems]


def count_line(trials: Sequence[TaskView]) -> str:
    states = Counter(trial.state if trial.task.node else "not started" for trial in trials)
    counts = ", ".join(f"{count:,} {state}" for state, count in states.most_common())
    return f"{counted(len(trials), 'trial')}: {counts}"


def failure_lines(trials: Sequence[TaskView]) -> list[str]:
    """Return a line for each failed trial or, in a large sweep, two for each cause."""
    failed = [(trial, trial.failure) for trial in trials if trial.failure]
    if len(trials) <= MAX_LISTED:
        return [f"failed with {t.task.parameter_words}: {error_line(f)}" for t, f in failed]
    groups: dict[str, list[tuple[TaskView, Failure]]] = {}
    for trial, failure in failed:
        groups.setdefault(error_signature(failure), []).append((trial, failure))
    lines, ordered = [], sorted(groups.values(), key=len, reverse=True)
    for group in ordered[:_MAX_CAUSES]:
        example = error_line(group[0][1])[:_MAX_CAUSE_LETTERS]
        shared = set.intersection(*(set(t.task.parameters.items()) for t, _ in group))
        values = " ".join(f"{name}={value}" for name, value in sorted(shared))
        lines += [
            f"{len(group):,} failed{' like this' * (len(group) > 1)}: {example}",
            f"  trial{'s' * (len(group) > 1)} {listed((str(t.task.index) for t, _ in group), 6)}"
            + (f"; with {values}" if values else ""),
        ]
    if rest := sum(map(len, ordered[_MAX_CAUSES:])):
        lines.append(f"{rest:,} failed for other reasons; see `psboot logs --failed`")
    return lines
