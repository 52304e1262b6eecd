"""Adds an ended episode's events, and the outcome of its contracts, to its score."""

from collections.abc import Mapping
from dataclasses import replace

from treadle.errors import did_you_mean
from treadle.tasks.events.contracts import matchers_of
from treadle.tasks.events.kinds import Event
from treadle.tasks.events.log import EventLog
from treadle.tasks.events.storing import stored_events
from treadle.tasks.functions import user_traceback
from treadle.tasks.rewards.scores import Failure, Score, Turn


def add_events(score: Score | Failure, log: EventLog) -> Score | Failure:
    """Check the contracts for the last time, and return the score with the events."""
    try:
        broken = log.broken(list(log.contracts))
    except Exception as error:
        broken = {}
        score = Failure("contract", user_traceback(error))
    events = stored_events(log.events, broken)
    if log.failure:
        return replace(log.failure, events=events)
    if isinstance(score, Failure):
        return replace(score, events=events)

    outcomes = {f"broke/{name}": float(name in broken) for name in log.contracts}
    turns = _with_turn_rewards(score.turns, log, broken)
    notices = _unknown_tool_notices(log)
    return replace(
        score, logged=score.logged | outcomes, turns=turns, events=events, notices=notices
    )


def _unknown_tool_notices(log: EventLog) -> tuple[str, ...]:
    """Point out each contract about a tool that was never offered. Its name may be misspelt."""
    notices = []
    for name, contract in log.contracts.items():
        for matcher in matchers_of(contract.holds):
            tool = matcher.tool_name
            if tool is None or tool in log.tool_names:
                continue
            hint = did_you_mean(tool, sorted(log.tool_names))
            if not hint:
                hint = " A function of an event goes in events.where."
            notices.append(
                f"The contract {name} is about the tool '{tool}', "
                f"and an episode offered no tool of that name.{hint}"
            )
    return tuple(notices)


def _with_turn_rewards(
    turns: dict[int, Turn], log: EventLog, broken: Mapping[str, Event]
) -> dict[int, Turn]:
    if all(contract.turn_reward is None for contract in log.contracts.values()):
        return turns
    # A turn is compared only with turns that have a reward, so those that broke nothing get 0.
    rewards = {index: turn.reward or 0.0 for index, turn in turns.items()}
    for name, event in broken.items():
        turn_reward = log.contracts[name].turn_reward
        if turn_reward is not None and event.call in rewards:
            rewards[event.call] += float(turn_reward)
    return {index: Turn(rewards[index], turn.seconds) for index, turn in turns.items()}
