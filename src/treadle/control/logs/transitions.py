"""Turns ordered steps into transitions: finds where episodes end, and what each row led to."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from gymnasium import spaces

from treadle.control.logs.log import LoggedTransitions
from treadle.control.logs.rewards import RewardFunction, compute_rewards
from treadle.control.logs.row_errors import counted, refuse_rows
from treadle.control.logs.steps import LoggedSteps, has_done_column
from treadle.control.logs.stretches import MOST_BAD_ROWS, OrderedSteps, describe_reasons
from treadle.control.spaces import WHOLE, Arrays, Team, select
from treadle.errors import UserError

# If so many episodes terminate at the greatest length, that length is probably a time limit.
ENDS_AT_A_TIME_LIMIT = 3
UNFLAGGED = "and is neither terminated nor truncated. Set the flag that is missing."
NO_NEXT_ROW = "it ends a stretch, so it only shows where the row before led"


def to_transitions(ordered: OrderedSteps, *, imitates: bool) -> LoggedTransitions:
    """Pair each row with its next observation. An algorithm that `imitates` needs none."""
    steps = ordered.steps
    is_cut = ordered.is_cut
    is_jump = steps.jumps() & ~steps.ended & ~is_cut
    # A few jumps are missing flags. If most rows jump, they are shuffled transitions.
    if np.count_nonzero(is_jump) > max(1, np.count_nonzero(~steps.ended) / 2):
        return _separate_transitions(ordered)

    # An episode is finished where it came to its end, as opposed to being cut by missing rows.
    is_finished = steps.ended | ordered.is_restart | _precedes_other_episode(ordered, is_cut)
    ended = is_finished | is_cut
    refuse_rows(
        steps.place,
        is_jump & ~ended,
        f"the row below does not start where this one led, {UNFLAGGED}",
    )

    if imitates or steps.next_observations:
        usable = np.ones(len(steps), bool)
    else:
        # What an episode's last row led to is unknown. That does not matter if the task terminated
        # there, because no value is bootstrapped from it.
        usable = ~ended | steps.terminated
    return LoggedTransitions(
        place=steps.place,
        observations=steps.observations,
        next_observations=_next_observations(steps, ended),
        actions=steps.actions,
        rewards=steps.rewards,
        terminated=steps.terminated,
        ended=ended,
        starts_episode=_starts_episode(ordered, is_finished),
        usable=usable,
        whole_episodes=_whole_episodes(ordered, ended, is_finished),
        warnings=[*ordered.warnings, *_time_limit_warnings(steps, is_finished)],
        durations=ordered.durations,
        left_out=ordered.left_out + Counter({NO_NEXT_ROW: int((~usable).sum())}),
        usual_step=ordered.usual_step,
    )


def with_computed_rewards(
    transitions: LoggedTransitions, steps: LoggedSteps, functions: Sequence[RewardFunction]
) -> LoggedTransitions:
    """Give each transition the functions' reward, and leave out those that cannot have one."""
    assert steps.row_at
    rows = np.arange(len(steps))
    # Where the task ends, the row stands in for its next one, as its observation does.
    next_rows = np.where(transitions.ended, rows, rows + 1)
    has_rows = np.ones(len(steps), bool)
    if any(function.sees_next_row for function in functions):
        has_rows = ~transitions.ended | transitions.terminated
    rewards, reasons = compute_rewards(
        functions, steps.row_at, next_rows, has_rows & transitions.usable, steps.place
    )

    is_bad = reasons != ""
    warnings = list(transitions.warnings)
    if is_bad.any():
        described = describe_reasons(Counter(reasons[is_bad].tolist()))
        if is_bad.sum() > MOST_BAD_ROWS * transitions.usable.sum():
            raise UserError(
                f"Most steps of {steps.name} cannot have a reward: {described}. "
                "Use other columns, or choose the good rows with only_rows."
            )
        warnings.append(
            f"Left out {counted(int(is_bad.sum()), 'step')}, and cut the log there: "
            f"{described}. The first is from {steps.place(np.flatnonzero(is_bad)[0])}."
        )
    reasons[transitions.usable & ~has_rows] = NO_NEXT_ROW
    transitions = transitions.without(reasons)

    # An episode's return is that of its transitions, so it ends a row early if it was cut off.
    whole_episodes = []
    for episode in transitions.whole_episodes:
        transition_count = np.count_nonzero(transitions.usable[episode])
        if transition_count > 0 and not is_bad[episode].any():
            whole_episodes.append(slice(episode.start, episode.start + transition_count))
    return replace(transitions, rewards=rewards, whole_episodes=whole_episodes, warnings=warnings)


def _separate_transitions(ordered: OrderedSteps) -> LoggedTransitions:
    """Take each row by itself, as in a replay buffer that was saved in no order."""
    steps = ordered.steps
    every_row = np.ones(len(steps), bool)
    warning = (
        f"The rows of {steps.name} do not follow each other, so its episodes' returns are unknown."
    )
    return LoggedTransitions(
        place=steps.place,
        observations=steps.observations,
        next_observations=steps.next_observations,
        actions=steps.actions,
        rewards=steps.rewards,
        terminated=steps.terminated,
        ended=every_row,
        starts_episode=~every_row,
        usable=every_row,
        whole_episodes=[],
        warnings=[*ordered.warnings, warning],
        durations=np.ones(len(steps)),
        left_out=ordered.left_out,
    )


def _next_observations(steps: LoggedSteps, ended: np.ndarray) -> Arrays:
    """Return the table's own next observations, or else those of the row below.

    An episode's last row has none below, and repeats its own.
    """
    if steps.next_observations:
        return steps.next_observations
    rows = np.arange(len(steps))
    return select(steps.observations, np.where(ended, rows, rows + 1))


def _starts_episode(ordered: OrderedSteps, is_finished: np.ndarray) -> np.ndarray:
    """Say for each row whether it is known to be the first of an episode."""
    # A record in which no episode ends is a piece of a plant's running, and starts anywhere.
    starts_at_first_row = is_finished.any() and not ordered.starts_after_gap
    return np.append(starts_at_first_row, (is_finished & ~ordered.is_gap)[:-1])


def _whole_episodes(
    ordered: OrderedSteps, ended: np.ndarray, is_finished: np.ndarray
) -> list[slice]:
    """Return the rows of each episode whose return is known: it has rewards, a start and an end."""
    has_rewards = "reward" in ordered.steps.columns or ordered.steps.row_at
    if not has_rewards:
        return []
    last_rows = np.flatnonzero(ended)
    first_rows = np.append(0, last_rows[:-1] + 1)
    follows_gap = np.append(ordered.starts_after_gap, ordered.is_gap[last_rows[:-1]])
    is_whole = is_finished[last_rows] & ~follows_gap
    return [
        slice(first, last + 1)
        for first, last in zip(first_rows[is_whole], last_rows[is_whole], strict=True)
    ]


def _precedes_other_episode(ordered: OrderedSteps, is_cut: np.ndarray) -> np.ndarray:
    """Say for each row whether the row below names another episode, and refuse doubtful ends."""
    steps = ordered.steps

    def episode_of(row: int) -> str:
        return f"episode {steps.episode_names[steps.episodes[row]]}"

    is_last = np.append(np.diff(steps.episodes) != 0, False) & ~is_cut
    is_unflagged_end = is_last & ~steps.ended
    # A table that can mark an episode as cut off has to mark every end.
    if "truncated" in steps.columns:
        refuse_rows(
            steps.place, is_unflagged_end, lambda row: f"{episode_of(row)} ends here, {UNFLAGGED}"
        )
    # Episodes that take turns cannot be told from ones that end, unless the time has sorted them.
    if not ordered.is_by_time:
        _, first_rows = np.unique(steps.episodes, return_index=True)
        comes_up_again = np.append(False, is_unflagged_end[:-1])
        comes_up_again[first_rows] = False
        remedy = "Add a column with the time, or sort by episode."
        refuse_rows(
            steps.place, comes_up_again, lambda row: f"{episode_of(row)} comes up again. {remedy}"
        )
    return is_last


def _time_limit_warnings(steps: LoggedSteps, is_finished: np.ndarray) -> list[str]:
    """Warn if a column `done` seems to mark a time limit, which would be learned as a real end."""
    if not has_done_column(steps.columns) or "truncated" in steps.columns:
        return []
    last_rows = np.flatnonzero(is_finished)
    lengths = np.diff(last_rows, prepend=-1)
    longest = lengths.max(initial=0)
    terminated_at_longest = steps.terminated[last_rows] & (lengths == longest)
    if longest <= 1 or np.count_nonzero(terminated_at_longest) < ENDS_AT_A_TIME_LIMIT:
        return []
    (column,) = steps.columns["terminated"]
    return [
        f"In {steps.name}, '{column}' often comes after {longest} steps and never later, like "
        "a time limit. It is learned as the task's end. "
        "Mark time limits in a column 'truncated', or if all are: "
        f"--set columns.truncated={column} --set columns.terminated=[]"
    ]


def infer_spaces(
    sources: Sequence[LoggedTransitions], action_range: Sequence[float], most_choices: int
) -> Team:
    """Return the spaces of tables that come without an environment.

    Whole numbers are taken for choices, if they span no more than `most_choices` values.
    """
    observation_shape = sources[0].observations[WHOLE].shape[1:]
    observation_space = spaces.Box(-np.inf, np.inf, observation_shape)
    action_space = _infer_action_space(sources, action_range, most_choices)
    return Team.of(observation_space, action_space, (), masked=False)


def _infer_action_space(
    sources: Sequence[LoggedTransitions], action_range: Sequence[float], most_choices: int
) -> spaces.Space:
    """Return the given range, or else the range or the choices that the logged actions span."""
    size = sources[0].actions.shape[1]
    if action_range:
        low, high = action_bounds(action_range, size)
        return spaces.Box(low.astype(np.float32), high.astype(np.float32))

    # Actions of another size, and those that are not finite, are refused later with their rows.
    fitting = [source.actions for source in sources if source.actions.shape[1] == size]
    actions = np.concatenate(fitting)
    actions = np.where(np.isfinite(actions), actions, 0)
    low = actions.min(axis=0)
    high = actions.max(axis=0)
    are_whole_numbers = (actions == actions.round()).all()
    if are_whole_numbers and (high - low).max() < most_choices:
        choice_counts = (high - low + 1).astype(int)
        starts = low.astype(int)
        if size == 1:
            return spaces.Discrete(choice_counts[0], start=starts[0])
        return spaces.MultiDiscrete(choice_counts, start=starts)
    return spaces.Box(low.astype(np.float32), high.astype(np.float32))


def action_bounds(action_range: Sequence[float], size: int) -> np.ndarray:
    """Return the setting `action_range` as [2, size]: the lower bounds, and the upper ones."""
    if len(action_range) in (2, 2 * size):
        pairs = np.reshape(action_range, (-1, 2))
        low, high = pairs.T
        if not (high < low).any():
            return np.broadcast_to(pairs, (size, 2)).T
    raise UserError(
        f"action_range must be LOW,HIGH, once or for each of the action's {size} numbers."
    )
