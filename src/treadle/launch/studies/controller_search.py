"""Searches a controller's numbers by CMA-ES (Hansen, 2016), with the package `cmaes`.

All trials of a generation play the same episodes, so that luck favours none. Each generation has
new ones, so that the numbers cannot fit a few. A resume replays the stored generations.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np
from cmaes import CMA

from treadle.config.tuning import ControllerRecipe
from treadle.console.studies import assignments, played_line
from treadle.console.terminal import Terminal
from treadle.control.costs import MEAN_COST, cost_metrics
from treadle.control.evaluation.playing import controller_player, play_episodes
from treadle.control.seeds import eval_seed
from treadle.control.settings import EnvSettings
from treadle.domains.control.evaluation.candidates import read_controller
from treadle.errors import RunFailed, UserError
from treadle.launch.studies.budget import Budget
from treadle.launch.studies.controller_numbers import Axis
from treadle.launch.studies.pools import Pool
from treadle.runtime.settings import omit
from treadle.runtime.storage.study import StudyFolder
from treadle.tasks.settings import Function

# The episodes of a seed are numbered. The search plays those from this number on.
FIRST_SEARCH_EPISODE = 2 * 10**9
# The mean and the best trial of this many of the last generations are finalists.
FINAL_GENERATIONS = 4

Numbers = dict[str, float]
# How some `numbers` have done on some episodes, or the `error` that they have led to.
Played = dict[str, Any]


def load_controller(controller: Function) -> Callable[..., Any]:
    """Return the class or the function that a setting gives or names."""
    if isinstance(controller, str):
        return read_controller(controller)
    return controller


def play_numbers(recipe: ControllerRecipe, numbers: Numbers, episode_numbers: range) -> Played:
    """Play some episodes with the controller's numbers changed. This is a job."""
    controller = partial(load_controller(recipe.controller), **numbers)
    player = controller_player(controller, recipe.part(EnvSettings))
    seeds = [eval_seed(recipe.seed, number) for number in episode_numbers]
    episodes = [episode.outcome for episode in play_episodes(player, seeds)]

    returns = [episode.reward for episode in episodes]
    played = {"returns": returns, "reward": fmean(returns), "worst": min(returns)}
    costs = [episode.metrics.get(MEAN_COST, math.nan) for episode in episodes]
    if all(map(math.isfinite, costs)):
        return played | {"cost": fmean(costs)} | cost_metrics(episodes)
    if recipe.cost_limit is not None:
        raise UserError(
            'cost_limit needs a finite number as info["cost"] from every step(), and the '
            "environment did not give one. Let it give 0 for a step that costs nothing."
        )
    return played


def play_all(
    pool: Pool, recipe: ControllerRecipe, all_numbers: Sequence[Numbers], episode_numbers: range
) -> list[Played]:
    """Play each set of numbers on the same episodes."""
    jobs = (partial(play_numbers, recipe, numbers, episode_numbers) for numbers in all_numbers)
    outcomes = dict(pool.run(enumerate(jobs)))
    if all(outcome.is_user_error for outcome in outcomes.values()):
        raise UserError(outcomes[0].error)
    return [
        {"numbers": numbers} | (outcomes[index].value or {"error": outcomes[index].error})
        for index, numbers in enumerate(all_numbers)
    ]


def rank(played: Played, cost_limit: float | None) -> tuple[int, float, float]:
    """Return a key by which better numbers are greater (Deb, 2000).

    Those within the limit come first, by their return. The others follow by their cost. It is the
    cost's upper bound that counts, or half of the winners would break the limit on new episodes.
    """
    if "error" in played:
        return 0, 0, 0
    if cost_limit is not None and played["cost_bound"] > cost_limit:
        return 1, -played["cost_bound"], played["reward"]
    return 2, 0, played["reward"]


class ControllerSearch:
    """Runs generations of trials, and keeps them in the study's report."""

    def __init__(
        self,
        folder: StudyFolder,
        recipe: ControllerRecipe,
        axes: Sequence[Axis],
        held: Numbers,
        episodes: int,
    ) -> None:
        """`held` are the numbers that do not move. Each trial plays that many `episodes`."""
        self._folder = folder
        self._recipe = recipe
        self._axes = axes
        self._held = held
        self._episodes = episodes
        self._rank = partial(rank, cost_limit=recipe.cost_limit)
        self._report = folder.read()
        self._generations: list[dict[str, Any]] = self._report["generations"]
        self._strategy = CMA(
            mean=np.zeros(len(axes)),
            sigma=1.0,
            bounds=np.array([[axis.lowest, axis.highest] for axis in axes]),
            seed=recipe.seed % 2**32,
        )
        # The centre of the search after each generation.
        self._means: list[Numbers] = []
        for generation in self._generations:
            # The draws are repeated only to bring the random numbers to where they were.
            self._ask()
            self._tell(generation)

    def run(self, pool: Pool, budget: Budget) -> None:
        """Add generations until the budget is spent, or the numbers no longer move."""
        terminal = Terminal()
        while not self._generations or self._may_go_on(budget):
            first = FIRST_SEARCH_EPISODE + len(self._generations) * self._episodes
            positions = self._ask()
            all_numbers = [self._numbers_at(position) for position in positions]
            played = play_all(pool, self._recipe, all_numbers, range(first, first + self._episodes))
            if not self._generations and all("error" in trial for trial in played):
                raise RunFailed(
                    "Every trial of the first generation failed. If a number has to be whole, "
                    f"annotate it as int. If it has bounds, give --search. {played[0]['error']}"
                )
            trials = [omit(trial, ["returns"]) for trial in played]
            generation = {"positions": positions, "trials": trials}
            self._generations.append(generation)
            self._tell(generation)
            self._folder.write(self._report | {"seconds": budget.seconds})

            best = max(trials, key=self._rank)
            terminal.say(
                f"generation {len(self._generations)}: {played_line(best)}  "
                f"({assignments(best['numbers'])})"
            )

    def finalists(self) -> list[Numbers]:
        """Return the numbers that are worth a closer look."""
        bests = [max(generation["trials"], key=self._rank) for generation in self._generations]
        chosen = [*bests[-FINAL_GENERATIONS:], max(bests, key=self._rank)]
        return [*self._means[-FINAL_GENERATIONS:], *(trial["numbers"] for trial in chosen)]

    def _may_go_on(self, budget: Budget) -> bool:
        trials = len(self._generations) * self._strategy.population_size
        return budget.allows_more(trials) and not self._strategy.should_stop()

    def _ask(self) -> list[list[float]]:
        return [self._strategy.ask().tolist() for _ in range(self._strategy.population_size)]

    def _tell(self, generation: Mapping[str, Any]) -> None:
        """Move the search. It takes values to minimise, and uses only their order."""
        ranks = [self._rank(trial) for trial in generation["trials"]]
        order = sorted(set(ranks), reverse=True)
        self._strategy.tell(
            [
                (np.array(position), order.index(own))
                for position, own in zip(generation["positions"], ranks, strict=True)
            ]
        )
        self._means.append(self._numbers_at(self._strategy.mean.tolist()))

    def _numbers_at(self, position: Sequence[float]) -> Numbers:
        pairs = zip(self._axes, position, strict=True)
        return {axis.name: axis.number_at(place) for axis, place in pairs} | self._held
