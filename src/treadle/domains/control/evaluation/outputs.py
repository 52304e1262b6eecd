"""The files that an evaluation can write: a clip, a plot, and a table of all episodes."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from treadle.config.recipe import PlayRecipe
from treadle.console.text import cell_name
from treadle.control.clip import Clip, check_format
from treadle.control.evaluation.episodes import PlayedEpisode
from treadle.control.evaluation.figures import Cell, EpisodesByCell
from treadle.control.evaluation.plots import Column, check_plot_path, write_plot
from treadle.runtime.security.redaction import redact
from treadle.runtime.settings import user_path
from treadle.tasks.data.writing import RowWriter


class Outputs:
    """Checks the files' names before any episode is played, and writes the files afterwards."""

    def __init__(self, recipe: PlayRecipe, cells: Sequence[Cell], folder: Path) -> None:
        """`folder` takes a clip or a plot that the user has given no name."""
        self._cells = cells
        self.clip_path = _path(recipe.video, folder / "clip.gif")
        if self.clip_path:
            check_format(self.clip_path.suffix)
        self.plot_path = _path(recipe.plot, folder / "trajectories.png")
        if self.plot_path:
            check_plot_path(self.plot_path)
        self._table = None
        if recipe.out:
            self._table = RowWriter(user_path(recipe.out))
            # Parquet cannot hold an axis whose values are of several types.
            first_columns = {"policy": "", "seed": 0}
            self._table.inspect([first_columns | _prefixed("grid/", cell) for cell in cells])

    def write_clip(self, clip: Clip) -> dict[str, Path]:
        """Write the clip, and return its entry of the result."""
        assert self.clip_path
        self.clip_path.parent.mkdir(parents=True, exist_ok=True)
        self.clip_path.write_bytes(clip.encode(self.clip_path.suffix))
        return {"video": self.clip_path}

    def write_plot(self, cell: Cell, columns: Sequence[Column]) -> dict[str, Path]:
        """Write the plot of one cell's episodes, and return its entry of the result."""
        assert self.plot_path
        title = f"The worst cell: {cell_name(cell)}" if cell else ""
        write_plot(self.plot_path, redact(title), columns)
        return {"plot": self.plot_path}

    def write_table(self, played: Mapping[str, EpisodesByCell], has_cost: bool) -> dict[str, Path]:
        """Write a row for each episode of each candidate, if a table was asked for."""
        if self._table is None:
            return {}
        rows = []
        for name, by_cell in played.items():
            for cell, episodes in zip(self._cells, by_cell, strict=True):
                rows += [redact(_row(name, cell, episode, has_cost)) for episode in episodes]
        self._table.inspect(rows)
        self._table.write(rows, added={})
        return {"out": self._table.path}


def _path(given: bool | str, default: Path) -> Path | None:
    if given is True:
        return default
    if given:
        return user_path(given)
    return None


def _row(name: str, cell: Cell, episode: PlayedEpisode, has_cost: bool) -> dict[str, Any]:
    outcome = episode.outcome
    row = {"policy": name, "seed": episode.seed}
    row |= _prefixed("grid/", cell) | _prefixed("drawn/", episode.drawn)
    row |= {"reward": outcome.reward, "length": outcome.length, "truncated": outcome.truncated}
    if has_cost:
        row["violation"] = episode.is_violation
    return row | outcome.metrics


def _prefixed(prefix: str, values: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{prefix}{name}": value for name, value in values.items()}
