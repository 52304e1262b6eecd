"""TextArena's games, as `textarena:ID`.

Each player has a conversation of its own, which only grows, so its turns share a prefix. The seats
are the roles `player0`, `player1` and so on. In an evaluation the model takes only the row's seat,
and the role `opponent` takes the others, since a score against itself would say nothing.
"""

from statistics import fmean
from typing import Annotated, Any, Literal

from pydantic import Field, FiniteFloat

from treadle.errors import ContextFull, LimitReached, UserError
from treadle.tasks.catalogues.seeds import seed_rows, whole_number_in
from treadle.tasks.catalogues.textarena_game import Game, describe_game
from treadle.tasks.data.rows import Row
from treadle.tasks.environments import action_in, opening_messages
from treadle.tasks.episode import Episode
from treadle.tasks.messages import Message
from treadle.tasks.role import Role

OPPONENT = "opponent"
# For each player. Most games end sooner by their own rules.
MAX_TURNS = 30
MOVE_TOKENS = 32
MOVE_INSTRUCTION = "Reply with only your move, in square brackets."


async def play(
    episode: Episode,
    row: Row,
    *,
    name: str,
    players: Annotated[int, Field(ge=1)] | None = None,
    opponent_plays: Literal["evaluation", "always", "never"] = "evaluation",
    instruction: str | None = None,
    invalid_reward: FiniteFloat = -1,
    env_args: dict[str, Any] | None = None,
) -> float:
    """Play one game, and return the reward of the row's seat."""
    about = describe_game(name, players, env_args)
    if instruction is None and about.has_short_moves:
        instruction = MOVE_INSTRUCTION
    seat = _seat_of(row, about.players)
    has_opponent = opponent_plays == "always"
    if opponent_plays == "evaluation":
        has_opponent = not episode.training
    roles = _roles(episode, about.players, seat if has_opponent else None)

    game = Game(name, env_args)
    game.reset(about.players, whole_number_in(row, "seed"))
    rewards = await _take_turns(episode, row, game, roles, instruction, invalid_reward)
    if about.players == 1:
        return rewards[0]

    for role in roles:
        # The opponent may have several seats.
        role.reward = fmean(rewards[index] for index, other in enumerate(roles) if other is role)
    if opponent_plays == "never":
        return sum(rewards) / len(rewards)
    if has_opponent:
        _log_outcome(episode, rewards, seat)
    return rewards[seat]


def _seat_of(row: Row, players: int) -> int:
    seat = whole_number_in(row, "seat")
    if seat is None:
        return (whole_number_in(row, "seed") or 0) % players
    if seat not in range(players):
        raise UserError(f"A row's seat must be from 0 to {players - 1}, not {seat}.")
    return seat


def _roles(episode: Episode, players: int, only_seat: int | None) -> list[Role]:
    """Return each seat's role. With `only_seat`, the opponent has all the others."""
    if players == 1:
        return [episode]
    roles = []
    for seat in range(players):
        if only_seat in (None, seat):
            roles.append(episode.role(f"player{seat}"))
        else:
            roles.append(episode.role(OPPONENT))
    return roles


async def _take_turns(
    episode: Episode,
    row: Row,
    game: Game,
    roles: list[Role],
    instruction: str | None,
    invalid_reward: float,
) -> list[float]:
    """Let the players move until the game ends, and return each one's reward.

    The player that fills a context loses. A game that runs out of turns or calls gives 0 to all.
    """
    conversations: dict[int, list[Message]] = {}  # by seat
    turns = [0] * len(roles)
    written = [0] * len(roles)  # tokens, by seat
    loser = None
    own_moves = []  # whether each move was valid, apart from the opponent's
    is_over = False
    while not is_over:
        seat, news = game.observe()
        if turns[seat] == episode.max_turns:
            break
        if instruction:
            news = f"{news}\n\n{instruction}"
        if seat in conversations:
            messages = [*conversations[seat], {"role": "user", "content": news}]
        else:
            messages = opening_messages(row, news)
        try:
            reply = await roles[seat].chat(messages)
        except LimitReached as limit:
            episode.log(limit_reached=1)
            if isinstance(limit, ContextFull):
                loser = _who_filled_the_context(game, seat, written)
            break
        conversations[seat] = reply.messages
        turns[seat] += 1
        written[seat] += reply.completion_tokens

        is_valid, is_over = game.move(action_in(reply))
        # The outcome alone would seldom tell a model that has yet to learn the rules anything.
        reply.reward = 0.0 if is_valid else invalid_reward
        if roles[seat].name != OPPONENT:
            own_moves.append(is_valid)

    episode.log(turns=len(own_moves), invalid_actions=own_moves.count(False), ended=is_over)
    if loser is not None:
        return [-1.0 if seat == loser else 1 / (len(roles) - 1) for seat in range(len(roles))]
    if not is_over:
        return [0.0] * len(roles)
    return game.rewards()


def _who_filled_the_context(game: Game, seat: int, written: list[int]) -> int | None:
    """Return the player that wrote the most of what this seat reads, unless nobody wrote any.

    Where players read each other's replies, one could otherwise win by talking too much.
    """
    writer = seat
    if game.shows_replies and written[seat] < max(written):
        writer = written.index(max(written))
    return writer if written[writer] else None


def _log_outcome(episode: Episode, rewards: list[float], seat: int) -> None:
    """Log how the model did. `seat0/won` is then its share of that seat's decided games."""
    own = rewards[seat]
    best_other = max(rewards[:seat] + rewards[seat + 1 :])
    episode.log(won=own > best_other, drawn=own == best_other, lost=own < best_other)
    if own != best_other:
        episode.log(**{f"seat{seat}/won": own > best_other})


def check(name: str, options: dict[str, Any]) -> None:
    """Refuse a game that does not exist, or cannot start here."""
    describe_game(name, options.get("players"), options.get("env_args"))


def rows(
    name: str, options: dict[str, Any], count: int | None, held_out: bool
) -> list[dict[str, Any]]:
    """Return seeds. In a game of several players, they give the model each seat in turn."""
    players = describe_game(name, options.get("players"), options.get("env_args")).players
    seeds = seed_rows(f"textarena:{name}", count, held_out)
    if players == 1:
        return seeds
    return [row | {"seat": row["seed"] % players} for row in seeds]


def defaults(name: str, options: dict[str, Any]) -> dict[str, Any]:
    """Return limits that fit the game, and the opponent of a game that has one."""
    about = describe_game(name, options.get("players"), options.get("env_args"))
    settings: dict[str, Any] = {"max_turns": MAX_TURNS, "max_calls": MAX_TURNS * about.players}
    if about.has_short_moves and "instruction" not in options:
        settings["max_tokens"] = MOVE_TOKENS
    # With greedy replies, all held-out games would be the same one.
    if about.players > 1 or not about.starts_at_random:
        settings["eval"] = {"temperature": 1.0}
    if about.players > 1 and options.get("opponent_plays") != "never":
        settings["policies"] = {OPPONENT: {"frozen": True}}
        settings["task_options"] = {"opponent_plays": "evaluation"}
    return settings
