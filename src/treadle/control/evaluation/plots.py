"""Draws all players' trajectories over each other, on a typical episode and on the worst ones."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from treadle.control.evaluation.episodes import PlayedEpisode, Trace
from treadle.errors import UserError, require

FORMATS = (".png", ".svg", ".pdf")
PANEL_INCHES = (4.6, 1.35)
# The lines differ in more than their colour, so that equal ones can be told apart.
LINE_STYLES = ("-", "--", "-.", ":")


class Column(NamedTuple):
    """One episode, as each player played it."""

    title: str
    traces: dict[str, Trace]  # by player


def check_plot_path(path: Path) -> None:
    """Raise `UserError` unless a plot can be written there."""
    if path.suffix.lower() not in FORMATS:
        raise UserError(f"plot: the name {path} must end in one of {', '.join(FORMATS)}.")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if path.is_dir() or not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise UserError(f"plot: cannot write {path}. Choose another file.")
    require("matplotlib", "A plot")


def columns_of(episodes: Mapping[str, Sequence[PlayedEpisode]]) -> list[Column]:
    """Choose the typical episode and each player's worst. `episodes` are by player, then by seed.

    A player's worst is its costliest, or if it never had a cost the one with its lowest return. The
    typical one has the median of the players' mean returns, among the episodes that are left.
    """
    by_seed = list(zip(*episodes.values(), strict=True))
    reasons: dict[int, list[str]] = {}
    for name, own in episodes.items():
        if any(episode.is_violation for episode in own):
            index = int(np.argmax([episode.mean_cost for episode in own]))
            reasons.setdefault(index, []).append(f"Highest cost of {name}")
        else:
            index = int(np.argmin([episode.reward for episode in own]))
            reasons.setdefault(index, []).append(f"Lowest reward of {name}")
    others = [index for index in range(len(by_seed)) if index not in reasons]
    others.sort(key=lambda index: fmean(episode.reward for episode in by_seed[index]))
    if others:
        reasons = {others[len(others) // 2]: ["Typical"]} | reasons

    columns = []
    for index, lines in reasons.items():
        traces = {}
        for name, episode in zip(episodes, by_seed[index], strict=True):
            assert episode.trace
            traces[name] = episode.trace
        columns.append(Column("\n".join([*lines, f"seed {by_seed[index][0].seed}"]), traces))
    return columns


def write_plot(path: Path, title: str, columns: Sequence[Column]) -> None:
    """Write a figure with a column for each episode, and a row for each number."""
    # These are optional.
    import matplotlib
    from matplotlib.figure import Figure

    traces = [trace for column in columns for trace in column.traces.values()]
    rows = list(dict.fromkeys(row for trace in traces for row in _series(trace)))
    width, height = PANEL_INCHES
    size = (width * len(columns) + 1, height * len(rows) + 1.5)
    # A dollar sign in a user's name is no formula.
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 9}):
        figure = Figure(figsize=size, layout="constrained")
        panels = figure.subplots(len(rows), len(columns), sharex="col", squeeze=False)
        for column, column_panels in zip(columns, panels.T, strict=True):
            lines = _draw_column(column, dict(zip(rows, column_panels, strict=True)))
        for (_, label), panel in zip(rows, panels[:, 0], strict=True):
            panel.set_ylabel(label)
        figure.suptitle(title)
        figure.legend(
            lines.values(), lines.keys(), loc="outside lower center", ncols=min(len(lines), 3)
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, dpi=120)


def _series(trace: Trace) -> dict[tuple[str, str], np.ndarray]:
    """Return a trace's numbers by their kind and their label."""
    series = {("observation", label): values for label, values in trace.observations.items()}
    series |= {("action", label): values for label, values in trace.actions.items()}
    series["reward", "reward"] = trace.rewards
    if trace.costs is not None:
        series["cost", "cost"] = trace.costs
    return series


def _draw_column(column: Column, panels: Mapping[tuple[str, str], Any]) -> dict[str, Any]:
    """Draw one episode, and return a line of each player for the legend."""
    lines = {}
    for number, (name, trace) in enumerate(column.traces.items()):
        for (kind, label), values in _series(trace).items():
            (lines[name],) = panels[kind, label].plot(
                values,
                color=f"C{number}",
                linestyle=LINE_STYLES[number % len(LINE_STYLES)],
                linewidth=1.2,
                # An action holds until the next one.
                drawstyle="steps-post" if kind in ("action", "cost") else "default",
            )
    ordered = list(panels.values())
    for panel in ordered:
        panel.grid(alpha=0.3)
        panel.ticklabel_format(axis="y", useOffset=False)
    ordered[0].set_title(column.title)
    ordered[-1].set_xlabel("step")
    return lines
