"""`e3_temperature` and `entropulse`: two ways to keep the policy's entropy from collapsing."""

import math
from dataclasses import dataclass, replace
from statistics import fmean

from pydantic import PositiveFloat, PositiveInt

from treadle.lm.rollout.extras import SpecExtra
from treadle.lm.rollout.specs import EpisodeSetup
from treadle.lm.settings import MAX_TEMPERATURE, MIN_TEMPERATURE
from treadle.lm.strategies.base import Assignment, GroupOutcome, Strategy
from treadle.lm.strategies.reuse import dump_episode, load_episodes, remember
from treadle.lm.trajectory import Origin, Trajectory
from treadle.runtime.settings import Share

ENTROPY_SLOPE = 14  # ln V + ln ln V, for a vocabulary of about 100,000
LEAST_ENTROPY = 1e-6


def _entropy_of(outcomes: list[GroupOutcome]) -> float:
    """Estimate a step's entropy from its tokens' log-probabilities. The result is above zero."""
    neg_logprobs: list[float] = []
    for outcome in outcomes:
        for episode in outcome.episodes:
            for call in episode.calls:
                neg_logprobs += call.neg_logprobs
    if not neg_logprobs:
        return LEAST_ENTROPY
    return max(LEAST_ENTROPY, fmean(neg_logprobs))


def _set_temperature(setup: EpisodeSetup, temperature: float) -> None:
    setup.sampling = replace(setup.sampling, temperature=temperature)


TEMPERATURE = SpecExtra(float, _set_temperature)


@dataclass
class E3Temperature(Strategy):
    """Changes the temperature to hold the entropy at a target, by default the first step's."""

    needs_rewards = False

    entropy: PositiveFloat | None = None

    def plan(self, assignments: list[Assignment]) -> None:
        """Sample at the present temperature. Before the first step, that is the run's own."""
        if "temperature" not in self.memory:
            return
        for assignment in assignments:
            assignment.spec.extras["temperature"] = self.memory["temperature"]

    def observe(self, outcomes: list[GroupOutcome]) -> None:
        """Move the temperature towards the target, within a factor of 2 of the run's own."""
        entropy = _entropy_of(outcomes)
        target = self.entropy
        if target is None:
            target = self.memory.setdefault("first", entropy)

        base = self.run_context.temperature
        old = self.memory.get("temperature", base)
        new = old * (1 + old * math.log(target / entropy) / ENTROPY_SLOPE)
        lowest = max(base / 2, MIN_TEMPERATURE)
        highest = min(2 * base, MAX_TEMPERATURE)
        self.memory["temperature"] = min(max(new, lowest), highest)


@dataclass
class Entropulse(Strategy):
    """When the entropy has collapsed, lets a step imitate earlier and more varied successes."""

    below: Share = 0.25  # of the entropy in the step of the first success
    rest: PositiveInt = 4  # steps between two pulses
    each: PositiveInt = 4  # distinct successes that are kept for each row
    rows: PositiveInt = 512

    def supply(self, places: int) -> list[Assignment]:
        """Fill all places with stored successes, if a pulse is due."""
        successes = self.memory.get("successes", {})
        step = self.run_context.history.step
        is_due = self.memory.get("has_collapsed") and step > self.memory.get("rests_until", -1)
        if not is_due or len(successes) < places:
            return []
        self.memory["rests_until"] = step + self.rest
        assignments = []
        for row in self.run_context.random(self.name).sample(list(successes), places):
            episodes = load_episodes(successes[row], Origin.SUPERVISED)
            assignments.append(self.run_context.assign(int(row), episodes))
        return assignments

    def observe(self, outcomes: list[GroupOutcome]) -> None:
        """Store new successes, and compare the entropy with that at the first one."""
        successes = self.memory.setdefault("successes", {})
        for outcome in outcomes:
            for episode in outcome.unhinted().successes():
                self._store_if_new(outcome.assignment.row, episode)
        if successes:
            entropy = _entropy_of(outcomes)
            first_entropy = self.memory.setdefault("entropy", entropy)
            self.memory["has_collapsed"] = entropy < self.below * first_entropy

    def _store_if_new(self, row: int, episode: Trajectory) -> None:
        successes = self.memory["successes"]
        known = successes.get(str(row), [])
        is_new = all(stored["messages"] != episode.messages for stored in known)
        if is_new and len(known) < self.each:
            stored = dump_episode(_as_demonstration(episode))
            remember(successes, row, [*known, stored], max_rows=self.rows)


def _as_demonstration(episode: Trajectory) -> Trajectory:
    # It is imitated under the model's whole distribution, however it was sampled.
    calls = [replace(call, temperature=1.0, extras={}) for call in episode.calls]
    return Trajectory(calls, episode.messages, given_advantage=1.0, task=episode.task)
