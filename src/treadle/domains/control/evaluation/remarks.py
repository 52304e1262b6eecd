"""What the reader of an evaluation must know beside its figures."""

import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from treadle.config.recipe import PlayRecipe
from treadle.console.text import count
from treadle.control.evaluation.figures import EpisodesByCell
from treadle.control.reporting import divergence
from treadle.domains.control.finding import SavedPolicy
from treadle.tasks.functions import name_of


def conditions_in_words(recipe: PlayRecipe) -> str:
    """Name the environment, with all that makes it another than the run's may have been."""
    parts = [Path(name_of(recipe.env or "")).name]
    for name, value in recipe.env_args.items():
        if name not in recipe.env_ranges | recipe.grid:
            parts.append(f"{name} {value}")
    for name, values in recipe.env_ranges.items():
        if name not in recipe.grid:
            parts.append(f"{name} drawn from {values}")
    for name, deviation in recipe.observation_noise.items():
        parts.append(f"observation_noise.{name} {deviation:g}")
    if recipe.grid:
        parts.append(f"a grid of {' by '.join(recipe.grid)}")
    if recipe.noise:
        parts.append(f"noise {recipe.noise:g}")
    return ", ".join(parts)


def training_warnings(saved: SavedPolicy) -> list[str]:
    """Repeat what went wrong in the training step that a policy is from."""
    metrics_file = saved.model_folder / "metrics.json"
    if not metrics_file.exists():
        return []
    metrics = json.loads(metrics_file.read_text())
    if metrics.get("diverged"):
        return [divergence(metrics)]
    return []


def number_warnings(by_cell: EpisodesByCell) -> list[str]:
    """Name the numbers in `info` that were not finite, since the figures leave those out."""
    broken: Counter[str] = Counter()
    for episodes in by_cell:
        for episode in episodes:
            for key, value in episode.outcome.metrics.items():
                if key.startswith("log_mean/") and not math.isfinite(value):
                    broken[key.removeprefix("log_mean/")] += 1
    return [
        f"info['{key}'] was NaN or infinite in {count(number, 'episode')}, and its figures leave "
        "that out."
        for key, number in broken.items()
    ]


def comparison_warnings(
    played: Mapping[str, EpisodesByCell], recipes: Sequence[PlayRecipe], shared_wrappers: int
) -> Iterator[str]:
    """Say in which ways the candidates' episodes were not alike."""
    for name, recipe in zip(played, recipes, strict=True):
        own = recipe.wrappers[shared_wrappers:]
        names = [name_of(each["name"] if isinstance(each, dict) else each) for each in own]
        if names:
            yield (
                f"{name} plays through wrappers that not all have: {', '.join(names)}. It is "
                "scored on the rewards, info and actions inside them. If they are a part of the "
                "plant, give them to all with --wrappers."
            )

    starts = [
        [episode.start for episodes in by_cell for episode in episodes]
        for by_cell in played.values()
    ]
    if any(own != starts[0] for own in starts):
        yield (
            "The same seed gave different first observations, so the episodes are not the same for "
            "all, and a seed will not play one again. In a simulator, draw all chance from what "
            "reset(seed=...) seeds."
        )
