"""Plays every candidate in every cell of the grid."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from treadle.config.recipe import PlayRecipe
from treadle.console.terminal import Terminal
from treadle.console.text import cell_name
from treadle.control.acting import NoisyPolicy
from treadle.control.clip import Clip
from treadle.control.evaluation.episodes import PlayedEpisode
from treadle.control.evaluation.figures import Cell
from treadle.control.evaluation.playing import Player, play_episodes
from treadle.control.evaluation.plots import Column, columns_of
from treadle.domains.control.evaluation.candidates import Candidate
from treadle.domains.control.evaluation.grid import recipe_of_cell
from treadle.domains.control.evaluation.recording import record_episodes
from treadle.errors import RunFailed, UserError
from treadle.runtime.settings import user_path

# With the seed, this number picks the stream that the noise on actions is drawn from.
NOISE_STREAM = 4


def players_of(
    candidate: Candidate, recipe: PlayRecipe, cells: Sequence[Cell], shared_wrappers: int
) -> list[Player]:
    """Return the candidate's player in each cell. All are tried before any episode is played."""
    players = candidate.players([recipe_of_cell(recipe, cell) for cell in cells])
    own_wrappers = len(recipe.wrappers) - shared_wrappers
    factory = players[0].env_factory
    if recipe.record and not factory.is_single:
        raise UserError(
            f"record takes a single Gymnasium environment, and this is a {factory.kind} one."
        )
    if own_wrappers and not factory.is_single:
        raise UserError(
            f"This would not compare like with like: {candidate.name} has wrappers that not all "
            f"have, around a {factory.kind} environment. Give all the same, with --wrappers."
        )
    return [
        player._replace(own_wrappers=own_wrappers, control_rate=recipe.control_rate)
        for player in players
    ]


def play_cells(
    recipe: PlayRecipe,
    cells: Sequence[Cell],
    seeds: Sequence[int],
    players: Mapping[str, Sequence[Player]],
    clip: Clip | None,
) -> tuple[dict[str, list[list[PlayedEpisode]]], list[list[Column]]]:
    """Return each candidate's episodes by cell, and for each cell what a plot of it would show."""
    played: dict[str, list[list[PlayedEpisode]]] = {name: [] for name in players}
    plot_columns = []
    with Terminal() as terminal:
        for index, cell in enumerate(cells):
            in_cell = {}
            for name, by_cell in players.items():
                place = f"{name} with {cell_name(cell)}" if cell else name
                episodes = _episodes(recipe, by_cell[index], seeds, clip)
                in_cell[name] = _collect(episodes, seeds, place, terminal)
            if recipe.plot:
                plot_columns.append(columns_of(in_cell))
            # The other traces are dropped here, so that a large grid does not fill the memory.
            for name, own in in_cell.items():
                played[name].append([replace(episode, trace=None) for episode in own])
    return played, plot_columns


def _episodes(
    recipe: PlayRecipe, player: Player, seeds: Sequence[int], clip: Clip | None
) -> Iterator[PlayedEpisode]:
    if recipe.noise:
        player = _with_noisy_actions(player, recipe)
    play = partial(play_episodes, player, seeds, keeps_traces=bool(recipe.plot), clip=clip)
    if recipe.record:
        return record_episodes(play, len(seeds), user_path(recipe.record))
    return play()


def _collect(
    episodes: Iterator[PlayedEpisode], seeds: Sequence[int], place: str, terminal: Terminal
) -> list[PlayedEpisode]:
    """Gather episodes as they end. If one fails, say whose it was, and its seed."""
    ended: list[PlayedEpisode] = []
    terminal.show_activity(f"evaluating {place}: 0/{len(seeds)}")
    try:
        for episode in episodes:
            ended.append(episode)
            terminal.show_activity(f"evaluating {place}: {len(ended)}/{len(seeds)}")
    except RunFailed as error:
        if len(ended) == len(seeds):
            raise
        raise RunFailed(f"{error}\nThat was {place}, on the seed {seeds[len(ended)]}.") from None
    return ended


def _with_noisy_actions(player: Player, recipe: PlayRecipe) -> Player:
    generator = np.random.default_rng([recipe.seed, NOISE_STREAM])
    teams = player.env_factory.teams
    policies = {
        name: partial(NoisyPolicy, make_policy, teams[name], recipe.noise, generator)
        for name, make_policy in player.policies.items()
    }
    return player._replace(policies=policies)
