"""Two players share out four open cards, and the higher total wins."""

import random

import treadle

# The seats in the order of their moves. The first seat also gets the card that is left.
MOVES = ["first", "second", "second"]
RULES = [
    {"role": "system", "content": "Take one card. Reply with its number only."},
    {"role": "user", "content": "Cards: 4 8 1"},
    {"role": "assistant", "content": "4"},
]


async def take_card(role: treadle.Role, cards: list[str], rng: random.Random) -> str:
    """Return the card that a role takes."""
    reply = await role.chat([*RULES, {"role": "user", "content": f"Cards: {' '.join(cards)}"}])
    is_legal = reply.text in cards
    # This reward is for the one turn, beside the reward for winning or losing.
    reply.reward = 0 if is_legal else -1
    if is_legal:
        return reply.text
    # Chance replaces an illegal move, so that no game is won by forfeit.
    return rng.choice(cards)


async def play(episode: treadle.Episode, row: dict) -> dict:
    """Play one game, and return the player's result. Odd seeds give it the second seat."""
    rng = random.Random(row["seed"])
    cards = rng.sample("123456789", 4)
    seat, other_seat = ("second", "first") if row["seed"] % 2 else ("first", "second")
    player = episode.role("player")
    # The model learns from both sides of a game against itself, and is tested against its start.
    rival = episode.role("rival" if episode.training else "start")
    roles = {seat: player, other_seat: rival}

    totals = {"first": 0, "second": 0}
    for mover in MOVES:
        card = await take_card(roles[mover], cards, rng)
        cards.remove(card)
        totals[mover] += int(card)
    totals["first"] += int(cards[0])

    if totals[seat] == totals[other_seat]:
        return {"score": 0.5}
    has_won = totals[seat] > totals[other_seat]
    player.reward = has_won
    rival.reward = not has_won
    return {"score": has_won, f"wins_as_{seat}": has_won}
