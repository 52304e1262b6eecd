"""Sums up a player's episodes, and compares them with a baseline's on the same seeds.

A seed is the independent draw. So over a grid, a seed's value is its mean over the cells.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

from treadle.algorithms.estimates import TOLERANCE, Estimate, paired_estimate
from treadle.algorithms.statistics import exact_interval, interval
from treadle.control.costs import MEAN_COST
from treadle.control.evaluation.episodes import PlayedEpisode
from treadle.control.reporting import summarise
from treadle.runtime.groups import Metrics

# The settings that make one cell of a grid, by name. Without a grid there is one, which is empty.
Cell = Mapping[str, Any]
# For each cell, an episode for each seed.
EpisodesByCell = Sequence[Sequence[PlayedEpisode]]

WORST_SHARE = 0.1  # of the episodes, whose mean return is `worst_tenth_reward`
# The metrics with these beginnings are not averaged over the episodes.
EXTREMES = {"log_min/": min, "log_max/": max, "move_max/": max}


def figures(cells: Sequence[Cell], by_cell: EpisodesByCell, *, has_cost: bool) -> Metrics:
    """Return the means, the worst cases and the violations of one player's episodes."""
    placed = [
        (cell, own) for cell, episodes in zip(cells, by_cell, strict=True) for own in episodes
    ]
    returns = _by_seed(by_cell, lambda episode: episode.reward)
    result = summarise([episode.outcome for _, episode in placed])
    result |= {
        "episodes": len(returns),
        "seeds": [episode.seed for episode in by_cell[0]],
        "returns": returns,
        "intervals": {"reward": interval(returns)},
    }
    lowest_first = sorted(episode.reward for _, episode in placed)
    result["worst_tenth_reward"] = fmean(lowest_first[: math.ceil(WORST_SHARE * len(placed))])
    if has_cost:
        _add_costs(result, by_cell)

    result["worst_cases"] = {}
    for key, value, cell, episode in _worst_cases(placed):
        result[key] = value
        result["worst_cases"][key] = _whereabouts(cell, episode)
    return result


def _by_seed(by_cell: EpisodesByCell, measure: Callable[[PlayedEpisode], float]) -> list[float]:
    return [fmean(map(measure, episodes)) for episodes in zip(*by_cell, strict=True)]


def _add_costs(result: Metrics, by_cell: EpisodesByCell) -> None:
    violations = [episode.is_violation for episodes in by_cell for episode in episodes]
    result["violating_episodes"] = sum(violations)
    result["violations"] = fmean(violations)
    # One seed's episodes in several cells are not independent, so each cell has its own interval.
    if len(by_cell) == 1:
        result["intervals"]["violations"] = exact_interval(sum(violations), len(violations))

    costs = list(filter(math.isfinite, _by_seed(by_cell, lambda episode: episode.mean_cost)))
    if costs:
        result[MEAN_COST] = fmean(costs)
    # Costs that are all equal say nothing of their spread.
    if len(set(costs)) > 1:
        result["intervals"][MEAN_COST] = interval(costs)


def _worst_cases(
    placed: Sequence[tuple[Cell, PlayedEpisode]],
) -> Iterator[tuple[str, float, Cell, PlayedEpisode]]:
    """Yield the key and the value of each extreme, and where it was met."""
    cell, episode = min(placed, key=lambda pair: pair[1].reward)
    yield "worst_reward", episode.reward, cell, episode

    costly = [pair for pair in placed if 0 < pair[1].mean_cost < math.inf]
    if costly:
        cell, episode = max(costly, key=lambda pair: pair[1].mean_cost)
        yield "worst_mean_cost", episode.mean_cost, cell, episode

    keys = dict.fromkeys(key for _, episode in placed for key in episode.outcome.metrics)
    for key in keys:
        choose = EXTREMES.get(key[: key.find("/") + 1])
        if choose is None:
            continue
        values = [episode.outcome.metrics.get(key, math.nan) for _, episode in placed]
        finite = list(filter(math.isfinite, values))
        if finite:
            extreme = choose(finite)
            yield key, extreme, *placed[values.index(extreme)]


def _whereabouts(cell: Cell, episode: PlayedEpisode) -> dict[str, Any]:
    """Return all that is needed to play an episode again."""
    place: dict[str, Any] = {"seed": episode.seed}
    if cell:
        place["cell"] = dict(cell)
    if episode.drawn:
        place["drawn"] = dict(episode.drawn)
    return place


def add_comparison(result: Metrics, by_cell: EpisodesByCell, baseline: EpisodesByCell) -> None:
    """Add to a player's figures what it gains over the baseline, and the verdict on that."""
    gains = _differences(by_cell, baseline, lambda episode: episode.reward)
    gain = paired_estimate({"": gains})
    result["gain"] = gain.mean
    result["intervals"]["gain"] = gain.interval
    result["wins"] = fmean(difference > TOLERANCE for difference in gains)

    change = Estimate(0.0, None)
    if "violations" in result:
        changes = _differences(by_cell, baseline, lambda episode: episode.is_violation)
        change = paired_estimate({"": changes})
        result["violations_change"] = change.mean
        result["intervals"]["violations_change"] = change.interval

    is_better = gain.is_clearly_positive or change.is_clearly_negative
    is_worse = gain.is_clearly_negative or change.is_clearly_positive
    result["verdict"] = _verdict(is_better=is_better, is_worse=is_worse)


def _differences(
    by_cell: EpisodesByCell, baseline: EpisodesByCell, measure: Callable[[PlayedEpisode], float]
) -> list[float]:
    pairs = zip(_by_seed(by_cell, measure), _by_seed(baseline, measure), strict=True)
    return [own - other for own, other in pairs]


def _verdict(*, is_better: bool, is_worse: bool) -> str:
    if is_better and is_worse:
        return "mixed"
    if is_better:
        return "better"
    if is_worse:
        return "worse"
    return "unclear"


def player_figures(
    cells: Sequence[Cell],
    by_cell: EpisodesByCell,
    baseline: EpisodesByCell | None,
    *,
    has_cost: bool,
) -> Metrics:
    """Return all figures of one player, with those of each cell if there is a grid."""
    result = figures(cells, by_cell, has_cost=has_cost)
    if baseline:
        add_comparison(result, by_cell, baseline)
    if not cells[0]:
        return result

    result["cells"] = []
    for index, cell in enumerate(cells):
        own = figures([cell], [by_cell[index]], has_cost=has_cost)
        if baseline:
            add_comparison(own, [by_cell[index]], [baseline[index]])
        del own["seeds"], own["returns"]
        result["cells"].append({"cell": dict(cell)} | own)
    result["worst_cell"] = min(result["cells"], key=lambda own: own["reward"])
    if result.get("violations"):
        result["most_violating_cell"] = max(result["cells"], key=lambda own: own["violations"])

    # A mean over the cells must not hide a plant on which the change does harm.
    harms = any(own.get("verdict") in ("worse", "mixed") for own in result["cells"])
    if harms and result["verdict"] == "better":
        result["verdict"] = "mixed"
    return result
