"""The live terminal view of a run: its phase, a progress bar and a table of tasks or nodes."""

import time
from collections import Counter
from collections.abc import Callable

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from psboot.base.text import duration, printable
from psboot.display.console import PlainConsole
from psboot.display.narration import alert_line
from psboot.display.tables import rate_words
from psboot.protocol import events
from psboot.runs.progress import phase, progress_of, staging_progress
from psboot.runs.training import words_for
from psboot.runs.view import RunView, TaskView
from psboot.spec.settings import Settings

_STYLES = {
    "failed": "bold red",
    "paused": "bold yellow",
    "waiting": "yellow",
    "stopped": "magenta",
    "running": "cyan",
    "ready": "green",
    "succeeded": "dim green",
}
_URGENCY = {state: place for place, state in enumerate(_STYLES)}
_MAX_ROWS = 16
_REDRAW_SECONDS = 0.25


class LiveConsole(PlainConsole):
    """A console that redraws the live view below the chief's output."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._live = Live(
            console=Console(highlight=False, file=_Stdout(self._put), force_terminal=True),  # type: ignore[arg-type]
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._pending_output = ""
        self._next_redraw = 0.0
        self._live.start()

    def refresh(self, view: RunView) -> None:
        if time.monotonic() < self._next_redraw or self.is_behind:
            return
        lines, newline, unfinished = self._pending_output.rpartition("\n")
        self._pending_output = unfinished[-4096:]
        rows = min(_MAX_ROWS, max(2, self._live.console.height - 8))
        parts = render(self._settings, view, rows)
        if shown := printable(self._pending_output.rstrip("\r").rpartition("\r")[2]):
            parts.insert(0, _line(shown))  # An unfinished line, such as the trainer's progress bar.
        self._live.update(Group(*parts), refresh=not newline)
        if newline:
            self._live.console.print(Text.from_ansi(lines.replace("\r\n", "\n")), soft_wrap=True)
        self._next_redraw = time.monotonic() + _REDRAW_SECONDS

    def write(self, text: str) -> None:
        if not self._live.is_started:
            super().write(text)
            return
        self._pending_output += "\n" + text if self._pending_output[-1:] not in ("", "\n") else text

    def end_view(self) -> None:
        if self._live.is_started:
            self._live.stop()
            super().show_output(self._pending_output or "\n")

    def _narrate(self, view: RunView, event: events.Event) -> None:
        """Print no progress lines, since the live view shows the progress."""

    def show_output(self, text: str) -> None:
        self._pending_output += text


class _Stdout:
    """A file object for rich that never blocks, and survives a closed terminal."""

    encoding = "utf-8"

    def __init__(self, write: Callable[[str], None]) -> None:
        self.write = write

    def flush(self) -> None:
        """Nothing is buffered."""


def render(settings: Settings, view: RunView, rows: int) -> list[RenderableType]:
    job = f", job {view.job.job_id}" if view.job else ""
    attempt = f", attempt {view.attempt}" if view.attempt > 0 else ""
    age = duration(time.time() - view.submitted_at)
    parts: list[RenderableType] = [
        _line(f"{settings.run_name} ({view.state}{job}{attempt}, {age})", "bold"),
        _line(phase(settings, view)),
    ]
    if progress := _progress(settings, view):
        label, done, total = progress
        bar = Table.grid(padding=(0, 1))
        bar.add_row(
            ProgressBar(total or None, done, width=20 if view.progress else 40), _line(label)
        )
        parts.append(bar)
    parts += [_line(alert_line(alert), "bold yellow") for alert in view.alerts[-1:]]
    tasks = [task for task in view.tasks.values() if not task.role.is_queued or task.ended is None]
    if len(tasks) <= rows // 2:
        parts += [
            _line(f"{t.task.name}: {words_for(view, t.progress)}") for t in tasks if t.progress
        ]
    if tasks and view.launch:
        uses = list(view.launch.gpus.values())
        parts += _by_task(tasks, uses) if len(tasks) <= rows else _by_node(tasks, uses, rows)
    return parts


def _line(text: str, style: str = "") -> Text:
    return Text(printable(text), style, no_wrap=True, overflow="ellipsis")


def _progress(settings: Settings, view: RunView) -> tuple[str, int, int] | None:
    if view.launch and (staging := staging_progress(settings, view.launch)):
        return "staging", *staging
    return progress_of(settings).bar(view)


def _table(*headings: str) -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim")
    for heading in headings:
        table.add_column(heading, no_wrap=True, max_width=36 if heading == "tasks" else 20)
    return table


def _gpu_cells(uses: list[events.GpuUse]) -> tuple[str, str]:
    if any(use.lost for use in uses):
        return "lost", ""
    busy = [use.utilization for use in uses if use.utilization is not None]
    used = sum(use.memory_used or 0 for use in uses)
    total = sum(use.memory_total or 0 for use in uses)
    amounts = [f"{amount / 2**30:,.1f}" for amount in ((used, total) if total else (used,))]
    memory = f"{' / '.join(amounts)} GiB" if used or total else ""
    return f"{sum(busy) / len(busy):.0f}%" if busy else "", memory


def _by_task(tasks: list[TaskView], uses: list[events.GpuUse]) -> list[RenderableType]:
    has_steps = any(view.vitals and view.vitals.step is not None for view in tasks)
    step_headings = ("step", "steps/s") if has_steps else ()
    table = _table("node", "task", "state", *step_headings, "GPU use", "GPU memory")
    for view in sorted(
        tasks, key=lambda view: (view.task.node_rank, view.task.node, view.task.slot)
    ):
        task = view.task
        task_uses = [use for use in uses if use.node == task.node and use.gpu in task.gpus]
        state = Text(view.state, _STYLES[view.state])
        step = view.vitals.step if view.vitals else None
        cells = ("" if step is None else f"{step:,}", rate_words(view)) if has_steps else ()
        table.add_row(_line(task.node), task.name, state, *cells, *_gpu_cells(task_uses))
    return [table]


def _by_node(tasks: list[TaskView], uses: list[events.GpuUse], rows: int) -> list[RenderableType]:
    """Return a table with a row for each node. If not all fit, nodes with problems come first."""
    states: dict[str, Counter[str]] = {}
    for view in sorted(tasks, key=lambda view: view.task.node_rank):
        states.setdefault(view.task.node, Counter())[view.state] += 1
    nodes = list(states)
    if len(nodes) > rows:
        nodes.sort(key=lambda node: min(map(_URGENCY.__getitem__, states[node])))
    table = _table("node", "tasks", "GPU use", "GPU memory")
    for node in nodes[:rows]:
        node_uses = [use for use in uses if use.node == node]
        table.add_row(_line(node), _counts(states[node]), *_gpu_cells(node_uses))
    if len(nodes) <= rows:
        return [table]
    total = _line(f"all {len(nodes):,} nodes: ", "bold")
    total.append(_counts(Counter(view.state for view in tasks)))
    if busy := _gpu_cells(uses)[0]:
        total.append(f"; GPU use {busy}")
    return [table, total]


def _counts(states: Counter[str]) -> Text:
    present = (state for state in _STYLES if states[state])
    return Text(", ").join(Text(f"{states[state]:,} {state}", _STYLES[state]) for state in present)
