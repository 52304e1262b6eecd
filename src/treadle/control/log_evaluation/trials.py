"""Plans where in the held-out stretches the policies start, and for how long they are scored."""

from dataclasses import dataclass

import torch

from treadle.control.log_evaluation.rows import LogRows
from treadle.control.logged_episodes import LoggedEpisodes

HORIZON = 200  # steps, where the log has no episodes to tell
LONGEST_HORIZON = 1000  # steps
# A controller with a memory needs time to take a running plant over. These steps are not scored.
SETTLING_SHARE = 0.5  # of the horizon
LEAST_TRIALS = 5
MOST_TRIALS = 100
MOST_STEPS = 10_000  # of all trials together, as far as the least number of them allows


@dataclass(frozen=True)
class Trials:
    """The trials that every policy goes through."""

    # The held-out rows whose disturbances each trial replays, [steps, trials]. It starts in the
    # state of its first row.
    rows: torch.Tensor
    settling_steps: int
    horizon: int  # the steps that are scored
    are_episodes: bool  # each trial starts as a logged episode did
    independent: int  # how many trials the held-out rows are enough for without an overlap


def plan_trials(log: LogRows, episodes: LoggedEpisodes | None, horizon: int | None) -> Trials:
    """Start at the held-out episodes' starts, or else all over the held-out stretches."""
    held_out = log.held_out
    # These are places in `held_out`.
    starts = (log.ages[held_out] == 0).nonzero()[:, 0]
    settling_steps = 0
    are_episodes = False
    if episodes and episodes.longest <= LONGEST_HORIZON and len(starts) >= LEAST_TRIALS:
        are_episodes = True
        horizon = horizon or episodes.longest
        independent = len(starts)
    else:
        horizon = horizon or min(HORIZON, max(1, len(held_out) // LEAST_TRIALS))
        independent = max(1, len(held_out) // horizon)
        starts = torch.arange(max(LEAST_TRIALS, independent))
        starts = starts * len(held_out) // len(starts)
        # A policy must not get away with a termination while it settles.
        if not log.terminated.any():
            settling_steps = int(SETTLING_SHARE * horizon)

    count = min(len(starts), MOST_TRIALS, max(LEAST_TRIALS, MOST_STEPS // horizon))
    starts = starts[torch.arange(count) * len(starts) // count]
    # A trial that outlasts its stretch goes on with the disturbances of the next one.
    places = (starts + torch.arange(settling_steps + horizon)[:, None]) % len(held_out)
    return Trials(held_out[places], settling_steps, horizon, are_episodes, min(count, independent))
