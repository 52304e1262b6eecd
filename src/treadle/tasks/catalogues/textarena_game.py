"""One game of TextArena, kept from the network and from the other games of its process."""

import json
import random
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from functools import cache
from typing import Any, NamedTuple, NoReturn
from unittest import mock

import nltk
import textarena
from textarena import ObservationType, wrappers
from textarena.envs.registration import ENV_REGISTRY

from treadle.errors import EpisodeFailed, UserError, did_you_mean
from treadle.tasks.environments import checked_observation, checked_reward

MOST_PLAYERS = 15
# TextArena trains with one of these where its own messages say all about a player's move.
HIDE_REPLIES = (
    wrappers.GameBoardObservationWrapper,
    wrappers.GameMessagesObservationWrapper,
    wrappers.GameMessagesAndCurrentBoardObservationWrapper,
)


class AboutGame(NamedTuple):
    """What a trial start shows of a game."""

    players: int
    starts_at_random: bool
    # A reply is a move in brackets, and not a speech.
    has_short_moves: bool


class Game:
    """An environment of TextArena, which gives each player what is new to it."""

    def __init__(self, name: str, env_args: dict[str, Any] | None) -> None:
        self._random_state = random.Random().getstate()
        with self._apart(), _offline(name):
            self._wrapped = textarena.make(name, **(env_args or {}))
        # The wrappers of observations would repeat the whole game in each turn.
        self._env = self._wrapped
        while isinstance(self._env, textarena.Wrapper):
            self._env = self._env.env
        self._name = name
        self.shows_replies = not any(kind in HIDE_REPLIES for kind in _training_wrappers(name))
        self._players = 0

    def reset(self, players: int, seed: int | None) -> None:
        """Start the game."""
        self._players = players
        with self._apart(), _offline(self._name):
            # Some games draw numbers before they take the seed.
            random.seed(seed)
            self._wrapped.reset(num_players=players, seed=seed)

    def has_drawn_numbers(self, seed: int) -> bool:
        """Say whether chance has had a part since the game was reset with that seed."""
        return self._random_state != random.Random(seed).getstate()

    @property
    def is_for_one_player(self) -> bool:
        """Say whether the game is meant for one. Some others do not refuse to start with one."""
        return isinstance(self._env.state, textarena.SinglePlayerState)

    def observe(self) -> tuple[int, str]:
        """Return whose turn it is, and what that player has not been told yet."""
        with self._apart():
            seat, messages = self._env.get_observation()
        if seat not in range(self._players):
            raise EpisodeFailed("bad_observation", f"the game gave the turn to {seat!r:.80}")
        if isinstance(messages, str):
            return seat, checked_observation(messages)

        boards = [message for message in messages if message[2] == ObservationType.GAME_BOARD]
        lines = []
        for message in messages:
            sender, text, kind = message
            if kind == ObservationType.PLAYER_ACTION:
                if sender != seat and self.shows_replies:
                    speaker = self._env.state.role_mapping.get(sender, f"Player {sender}")
                    lines.append(f"[{speaker}] {text}")
            elif kind != ObservationType.GAME_BOARD or message is boards[-1]:
                lines.append(str(text))
        return seat, checked_observation("\n".join(lines).strip() or "It is your turn.")

    def move(self, text: str) -> tuple[bool, bool]:
        """Make a move. Return whether it was valid, and whether the game is over."""
        state = self._env.state
        # A game tells of an invalid move only through this method.
        with (
            self._apart(),
            mock.patch.object(state, "set_invalid_move", wraps=state.set_invalid_move) as refusal,
        ):
            is_over, _ = self._wrapped.step(text)
        return not refusal.called, bool(is_over)

    def rewards(self) -> list[float]:
        """Return each player's reward, once the game is over."""
        with self._apart():
            rewards, about_players = self._wrapped.close()
        if not isinstance(rewards, dict):
            raise EpisodeFailed("not_a_number", f"the game's rewards are {rewards!r:.200}")
        if isinstance(rewards.get(0), str) and about_players[0].get("invalid_move"):
            # Some games for one mix up a forfeit's reason and its reward.
            return [0.0]
        return [checked_reward(rewards.get(seat)) for seat in range(self._players)]

    @contextmanager
    def _apart(self) -> Iterator[None]:
        """Lend Python's global generator, which the games seed and draw from, to this one alone."""
        state_of_others = random.getstate()
        random.setstate(self._random_state)
        try:
            # Some games print, and standard output is for results.
            with redirect_stdout(sys.stderr):
                yield
        finally:
            self._random_state = random.getstate()
            random.setstate(state_of_others)


def _training_wrappers(name: str) -> list[type]:
    """Return the wrappers that TextArena itself suggests for training on a game."""
    plain_name = name.removesuffix("-raw").removesuffix("-train")
    spec = ENV_REGISTRY.get(f"{plain_name}-train", ENV_REGISTRY[name])
    return spec.default_wrappers or []


@contextmanager
def _offline(name: str) -> Iterator[None]:
    """Keep a game from downloading word lists, and from asking a hosted model."""

    def refuse_model(*_: object, **__: object) -> NoReturn:
        raise UserError(
            f"task: TextArena's {name} is judged by a model at OpenRouter, which Treadle does not "
            "call. Choose another game."
        )

    with (
        mock.patch.object(nltk, "download", return_value=False),
        mock.patch.object(textarena.agents.OpenRouterAgent, "__init__", refuse_model),
    ):
        try:
            yield
        except LookupError as error:
            if not re.search(r"nltk\.download", str(error)):
                raise
            raise UserError(
                f"task: TextArena's {name} needs word lists, which Treadle does not download. "
                "Run: python -m nltk.downloader words averaged_perceptron_tagger_eng"
            ) from None


def describe_game(name: str, players: int | None, env_args: dict[str, Any] | None) -> AboutGame:
    """Start a game on trial. Without `players`, it gets as few as it allows."""
    return _describe_game(name, players, json.dumps(env_args, default=str))


@cache
def _describe_game(name: str, players: int | None, env_args_json: str) -> AboutGame:
    if name not in ENV_REGISTRY:
        hint = did_you_mean(name, ENV_REGISTRY) or did_you_mean(f"{name}-v0", ENV_REGISTRY)
        raise UserError(f"task: TextArena has no game '{name}'.{hint}")

    counts = [players] if players else range(1, MOST_PLAYERS + 1)
    problem = ""
    for count in counts:
        try:
            game = Game(name, json.loads(env_args_json))
            game.reset(count, seed=0)
            starts_at_random = game.has_drawn_numbers(seed=0)
            takes_speech, _ = game.move("Good day to you")
        except UserError:
            raise
        except Exception as error:
            if isinstance(error, SyntaxError) and "f-string" in str(error):
                raise UserError(f"task: TextArena's {name} needs Python 3.12 or later.") from None
            # The games have no common way to refuse a number of players, or an argument.
            if not problem or "players" not in str(error):
                problem = f"{type(error).__name__}: {error}"
            continue
        if players or count > 1 or game.is_for_one_player:
            has_brackets = wrappers.ActionFormattingWrapper in _training_wrappers(name)
            return AboutGame(count, starts_at_random, has_brackets and not takes_speech)
    raise UserError(f"task: TextArena's {name} does not start. {problem}")
