"""Two players take one or two stones in turn, and whoever takes the last one wins."""

import random
import re

import treadle

RULES = "Take 1 or 2 stones. Whoever takes the last stone wins. Reply with the digit 1 or 2 only."
OPPONENT = {"player": "rival", "rival": "player"}


async def take_turn(role: treadle.Role, stones: int) -> int | None:
    """Return how many stones a role takes, or None if its reply is no legal move."""
    messages = [
        {"role": "system", "content": RULES},
        {"role": "user", "content": f"Stones left: {stones}. Do you take 1 or 2?"},
    ]
    reply = await role.chat(messages)
    move = re.search(r"\b[12]\b", reply.text)
    if move is None:
        # This reward is for the one turn, beside the reward for winning or losing.
        reply.reward = -1
        return None
    reply.reward = 0
    return int(move.group())


async def play(episode: treadle.Episode, row: dict) -> dict:
    """Play one game, and return whether the player won and how often its moves were legal."""
    rng = random.Random(row["seed"])
    stones = rng.randint(2, 7)
    # Chance decides who begins.
    last_to_move, _ = rng.sample(["player", "rival"], 2)

    player_moves = []
    while stones > 0:
        name = OPPONENT[last_to_move]
        taken = await take_turn(episode.role(name), stones)
        if name == "player":
            player_moves.append(taken)
        if taken is None:
            # Without a legal move, chance makes one.
            taken = rng.randint(1, 2)
        stones -= taken
        last_to_move = name

    winner = last_to_move
    episode.role(winner).reward = 1
    episode.role(OPPONENT[winner]).reward = 0

    legal_share = None
    if player_moves:
        legal_moves = [move for move in player_moves if move is not None]
        legal_share = len(legal_moves) / len(player_moves)
    return {"score": winner == "player", "legal_moves": legal_share}
