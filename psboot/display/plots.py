"""Draws the report's plots as PNG, whose size does not grow with the tasks or the samples."""

import io
import math
from collections.abc import Iterator, Mapping, Sequence

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from psboot.runs.gpu_usage import Usage
from psboot.runs.view import Launch, TaskView

_COLOURS = {"succeeded": "#2e8b57", "failed": "#d1342f", "stopped": "#9aa3ad", "running": "#3b7dd8"}
_MARKS = {"job": "#9aa3ad", "restart": "#e08a1e", "alert": "#d1342f"}
# The axes of matplotlib overflow well before a float does.
_LARGEST_VALUE = 1e100
_MAX_LINES = 10
_MAX_LABELS = 32
# Keep matplotlib from reading a $ in a node or task name as math.
mpl.rcParams.update({"text.parse_math": False, "font.size": 9})


def timeline(history: Sequence[TaskView], launches: Sequence[Launch], usage: Usage) -> bytes:
    """Draw a bar for each task, and behind them a band for each job if there are several."""
    start, end = usage.start, usage.end
    unit, seconds = _unit(end - start)
    ordered = sorted(history, key=_row_order)
    rows = {label: row for row, label in enumerate(dict.fromkeys(map(_row_label, ordered)))}
    figure, axes = _figure(min(7, 1.2 + 0.2 * len(rows)), unit, (end - start) / seconds)
    for launch in launches if len(launches) > 1 else ():
        left, right = ((time - start) / seconds for time in (launch.started, launch.last_seen))
        axes.axvspan(left, right, facecolor="#e8edf2", edgecolor="white", zorder=0)
        if launch.event.job_id and len(launches) <= _MAX_LINES:
            label, above = f"job {launch.event.job_id}", axes.get_xaxis_transform()
            axes.text(left, 1, label, transform=above, va="bottom")
    bars, colours = [], []
    for view in ordered:
        left = ((view.started or start) - start) / seconds
        right = max(((view.ended or end) - start) / seconds, left + (end - start) / seconds / 500)
        top, bottom = (rows[_row_label(view)] + edge for edge in (-0.4, 0.4))
        bars.append([(left, top), (right, top), (right, bottom), (left, bottom)])
        colours.append(_COLOURS.get(view.state, _COLOURS["running"]))
    outline = 0.5 if len(bars) < 500 else 0
    axes.add_collection(
        PolyCollection(bars, facecolors=colours, edgecolors="white", linewidths=outline)
    )
    _label_rows(axes, list(rows))
    keys = [
        Patch(color=colour, label=state) for state, colour in _COLOURS.items() if colour in colours
    ]
    axes.legend(handles=keys, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return _png(figure)


def utilization(usage: Usage) -> bytes:
    means = {
        card.name: {
            time_bin: total / card.utilization_counts[time_bin]
            for time_bin, total in card.utilization_sums.items()
        }
        for card in usage.cards
    }
    return _over_time(usage, means, "GPU use (%)", 100)


def memory(usage: Usage) -> bytes:
    peaks = {
        card.name: {time_bin: peak / 2**30 for time_bin, peak in card.peak_memory.items()}
        for card in usage.cards
    }
    top = max((peak for card in peaks.values() for peak in card.values()), default=0)
    return _over_time(usage, peaks, "GPU memory (GiB)", top or 1)


def curves(
    lines: Mapping[str, Mapping[str, Sequence[tuple[float, float]]]],
    marks: Mapping[str, Sequence[float]],
    usage: Usage,
) -> Iterator[tuple[str, bytes]]:
    """Yield each metric's name and picture. `lines` has its points, for the run or for each trial."""
    unit, seconds = _unit(usage.end - usage.start)
    for metric, by_owner in lines.items():
        figure, axes = _figure(2.2, unit, (usage.end - usage.start) / seconds)
        for owner, points in by_owner.items():
            times, values = np.array(points).T
            values[~(np.abs(values) < _LARGEST_VALUE)] = math.nan
            style = ".-" if len(points) < 50 else "-"
            axes.plot(
                (times - usage.start) / seconds, values, style, linewidth=1, label=owner or None
            )
        for kind, moments in marks.items():
            places = [(moment - usage.start) / seconds for moment in moments]
            if places:
                across = axes.get_xaxis_transform()
                axes.vlines(places, 0, 1, _MARKS[kind], transform=across, linewidth=0.8, label=kind)
        if 0 < len(axes.get_legend_handles_labels()[0]) <= _MAX_LINES + len(_MARKS):
            axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=8)
        yield metric, _png(figure)


def _over_time(
    usage: Usage, series: Mapping[str, Mapping[int, float]], label: str, top: float
) -> bytes:
    unit, seconds = _unit(usage.end - usage.start)
    bins, width = (
        round((usage.end - usage.start) / usage.bin_seconds) + 1,
        usage.bin_seconds / seconds,
    )
    grid = np.array(
        [[values.get(time_bin, math.nan) for time_bin in range(bins)] for values in series.values()]
    )
    has_lines = len(series) <= _MAX_LINES
    height = 2.4 if has_lines else min(6, 1.5 + 0.12 * len(series))
    figure, axes = _figure(height, unit, (usage.end - usage.start) / seconds)
    if has_lines:
        for name, values in zip(series, grid, strict=True):
            axes.plot(np.arange(bins) * width, values, ".-", label=name, linewidth=1, markersize=3)
        axes.set(ylabel=label, ylim=(0, top * 1.05))
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=8)
    else:
        extent = (-width / 2, (bins - 0.5) * width, len(series) - 0.5, -0.5)
        image = axes.imshow(
            grid, aspect="auto", interpolation="nearest", extent=extent, vmin=0, vmax=top
        )
        _label_rows(axes, list(series))
        figure.colorbar(image, cax=axes.inset_axes((1.02, 0, 0.02, 1)), label=label)
    return _png(figure)


def _row_order(view: TaskView) -> tuple[object, ...]:
    task = view.task
    return (task.role, task.node, task.slot) if view.role.is_queued else (task.role, "", task.index)


def _row_label(view: TaskView) -> str:
    return f"{view.task.node} slot {view.task.slot}" if view.role.is_queued else view.task.name


def _unit(span: float) -> tuple[str, int]:
    return ("hours", 3600) if span > 10800 else ("minutes", 60) if span > 300 else ("seconds", 1)


def _figure(height: float, unit: str, span: float) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(10, height), dpi=130)
    # The same margins in every picture, so that their time axes line up.
    axes = figure.add_axes((0.12, 0.5 / height, 0.76, 1 - 0.6 / height))
    axes.set(xlabel=f"{unit} since the first start", xlim=(0, span or 1))
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _label_rows(axes: Axes, labels: Sequence[str]) -> None:
    every = math.ceil(len(labels) / _MAX_LABELS)
    axes.set_yticks(range(0, len(labels), every), labels[::every])
    axes.set_ylim(len(labels) - 0.5, -0.5)


def _png(figure: Figure) -> bytes:
    picture = io.BytesIO()
    figure.savefig(picture, format="png", metadata={"Software": None})
    return picture.getvalue()
