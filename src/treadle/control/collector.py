"""Collects rollouts: actors and environments take turns.

This is the innermost loop, so all the work that can wait for the rollout's end does.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch

from treadle.control.acting import ActingPolicyFactory, ActorRunner
from treadle.control.correlated_noise import correlated
from treadle.control.envs.steps import Envs, EpisodeOutcome, Step
from treadle.control.fragments import Experience, Fragment, flatten_steps
from treadle.control.networks.actor import Actor
from treadle.control.rate_limit import actions_from_env, nearest_head_actions
from treadle.control.spaces import MASK, Arrays, count_slots, digest, join, select, stack

MAX_EVALUATION_STEPS = 30_000  # after which an episode that nothing else ends is cut off


@dataclass(frozen=True)
class ExpertPolicies:
    """The policies that help the actor of a run with one team."""

    guide: ActingPolicyFactory | None = None  # plays the start of each episode
    teacher: ActingPolicyFactory | None = None  # says at each step what it would have done


class Cohort:
    """Environments that step together, and whose episodes go on from one rollout to the next."""

    def __init__(
        self,
        envs: Envs,
        size: int,
        actors: Mapping[str, Actor],
        seed: int,
        experts: ExpertPolicies | None = None,
    ) -> None:
        self.envs = envs
        self._size = size
        self._teams = {
            name: _TeamActor(actors[name], experts or ExpertPolicies(), observations)
            for name, observations in envs.reset(seed).items()
        }

    @property
    def digest(self) -> str:
        """Return a hash of the present observations."""
        return digest({name: team.runner.observations for name, team in self._teams.items()})

    @torch.inference_mode()
    def collect(
        self, length: int, generator: np.random.Generator, correlation_steps: float = 1
    ) -> Experience:
        """Step every environment `length` times, with exploration, and return what happened.

        The noise on continuous actions is correlated over at most `correlation_steps`.
        """
        builders = {
            name: _FragmentBuilder(team, team.noise(length, generator, correlation_steps))
            for name, team in self._teams.items()
        }
        episodes: list[EpisodeOutcome] = []
        for _ in range(length):
            actions = {name: builder.act() for name, builder in builders.items()}
            steps, ended = self.envs.step(actions)
            episodes.extend(ended)
            for name, step in steps.items():
                builders[name].observe(step)
        fragments = {name: builder.build() for name, builder in builders.items()}
        return Experience(fragments, episodes, env_steps=length * self._size, digest=self.digest)

    @torch.inference_mode()
    def replay(self, actions: Mapping[str, np.ndarray], memories: Mapping[str, np.ndarray]) -> None:
        """Reach another process's state, by taking the actions that it took after the same reset.

        Each team's actions are [steps, slots, dimensions], and its memory is the one at their end.
        """
        length = len(next(iter(actions.values())))
        for index in range(length):
            env_actions = {
                name: team.repeat(actions[name][index]) for name, team in self._teams.items()
            }
            steps, _ = self.envs.step(env_actions)
            for name, team in self._teams.items():
                team.observe(steps[name])
        for name, team in self._teams.items():
            team.runner.memory = torch.tensor(memories[name], device=team.runner.device)


class _TeamActor:
    """One team's actor in a cohort, with its guide and its teacher if it has any."""

    def __init__(self, actor: Actor, experts: ExpertPolicies, observations: Arrays) -> None:
        self.runner = ActorRunner(actor, observations)
        self.space = actor.head.space
        self.guide = None
        if experts.guide:
            self.guide = experts.guide(observations)
        self.teacher = None
        if experts.teacher:
            self.teacher = experts.teacher(observations)
        # How far each slot's episode has come. It is counted only for a guide.
        self._episode_steps = np.zeros(count_slots(observations), int)

    def noise(
        self, length: int, generator: np.random.Generator, correlation_steps: float
    ) -> np.ndarray:
        """Draw the exploration noise of a whole rollout, [steps, slots, ...]."""
        slots = count_slots(self.runner.observations)
        noise = self.runner.head.noise((length, slots), generator)
        if correlation_steps > 1 and self.space.kind != "choice":
            return correlated(noise, correlation_steps, generator)
        return noise

    def with_guide(self, actions: np.ndarray) -> np.ndarray:
        """Return the actions, with the guide's in those slots where it has not handed over."""
        if not self.guide:
            return actions
        is_guided = self._episode_steps < self.runner.head.guided_steps.item()
        if not is_guided.any():
            return actions
        guide_actions = self.as_head_actions(self.guide.act(wanted=is_guided))
        return np.where(is_guided[:, None], guide_actions, actions)

    def as_head_actions(self, actions: np.ndarray) -> np.ndarray:
        """Convert an expert's actions to the nearest that the actor could choose now."""
        return nearest_head_actions(self.space, actions, self.runner.observations)

    def repeat(self, actions: np.ndarray) -> np.ndarray:
        """Return earlier actions in the environment's units."""
        # The guide and the teacher are asked as they were then, since they may have a memory.
        self.with_guide(actions)
        if self.teacher:
            self.teacher.act()
        return self.take(actions)

    def take(self, head_actions: np.ndarray) -> np.ndarray:
        """Return the actions in the environment's units, and tell the experts of them."""
        actions = self.runner.take(head_actions)
        for expert in (self.guide, self.teacher):
            if isinstance(expert, ActorRunner):
                expert.note_taken(actions)
        return actions

    def observe(self, step: Step) -> None:
        """Show a step to the actor, the guide and the teacher."""
        self.runner.observe(step)
        if self.guide:
            self.guide.observe(step)
            self._episode_steps = np.where(step.goes_on, self._episode_steps + 1, 0)
        if self.teacher:
            self.teacher.observe(step)


class _FragmentBuilder:
    """Samples one team's actions during a rollout, and records them with what they led to."""

    def __init__(self, team: _TeamActor, noise: np.ndarray) -> None:
        self._team = team
        self._runner = team.runner
        self._head = team.runner.head
        self._first_observations = self._runner.observations
        self._first_memory = self._runner.memory
        self._noise = iter(noise)
        # Each of these has an entry for each step.
        self._outputs: list[np.ndarray] = []
        self._actions: list[np.ndarray] = []
        self._teacher_actions: list[np.ndarray] = []
        self._steps: list[Step] = []

    def act(self) -> np.ndarray:
        """Sample and record the next actions, and return them in the environment's units."""
        outputs = self._runner.forward()
        mask = self._runner.observations.get(MASK)
        actions = self._head.sample(outputs, next(self._noise), mask)
        actions = self._team.with_guide(actions)
        self._outputs.append(outputs)
        self._actions.append(actions)
        if self._team.teacher:
            self._teacher_actions.append(self._team.as_head_actions(self._team.teacher.act()))
        return self._team.take(actions)

    def observe(self, step: Step) -> None:
        """Record what the last actions led to."""
        self._team.observe(step)
        self._steps.append(self._runner.last_step)

    def build(self) -> Fragment:
        """Return the recorded steps as arrays of [steps, slots, ...]."""
        steps = self._steps
        observations = stack([self._first_observations, *(step.observations for step in steps)])
        valid = np.array([step.valid for step in steps])
        ended = np.array([step.ended for step in steps])
        actions, overridden = self._taken_actions(observations)
        teacher_actions = actions[..., :0]
        if self._teacher_actions:
            teacher_actions = np.array(self._teacher_actions)
        # The empty batch gives the final observations their shape when no episode has ended.
        empty = select(self._first_observations, slice(0))
        finals = [step.final_observations for step in steps if step.final_observations]
        return Fragment(
            observations=observations,
            finals=join([empty, *finals]),
            ends=np.argwhere(ended),
            actions=actions,
            advice=teacher_actions,
            overridden=overridden,
            logprobs=self._logprobs(observations, actions),
            rewards=np.array([step.rewards for step in steps]),
            valid=valid,
            terminated=np.array([step.terminated for step in steps]),
            goes_on=valid & ~ended,
            is_fresh=np.zeros_like(valid),
            memory=torch.stack([self._first_memory, self._runner.memory]).numpy(force=True),
            costs=self._costs(valid),
        )

    def _costs(self, valid: np.ndarray) -> np.ndarray | None:
        """Return the steps' costs, [steps, slots], or None if the environment gives none."""
        if all(step.costs is None for step in self._steps):
            return None
        # A step that only resets every environment has no cost, and needs none.
        missing = np.where(valid, np.float32(np.nan), np.float32(0))
        costs = [step.costs for step in self._steps]
        return np.array([missing[index] if row is None else row for index, row in enumerate(costs)])

    def _taken_actions(self, observations: Arrays) -> tuple[np.ndarray, np.ndarray]:
        """Return the actions with people's overrides in place, and where those are."""
        actions = np.array(self._actions)
        overridden = np.zeros(actions.shape[:2], bool)
        for index, step in enumerate(self._steps):
            for slot, action in step.overrides.items():
                seen = select(observations, (index, slot))
                actions[index, slot] = actions_from_env(self._team.space, action, seen)[0]
                overridden[index, slot] = True
        return actions, overridden

    def _logprobs(self, observations: Arrays, actions: np.ndarray) -> np.ndarray:
        """Return the actions' log-probabilities, [steps, slots], from the recorded outputs."""
        acted_on = flatten_steps(select(observations, slice(-1)))
        params = self._runner.head_params(np.concatenate(self._outputs), acted_on)
        flat_actions = torch.as_tensor(actions, device=params.device).flatten(0, 1)
        logprobs = self._head.log_prob(params, flat_actions)
        return logprobs.view(actions.shape[:2]).numpy(force=True)


@torch.inference_mode()
def play(
    envs: Envs,
    make_policies: Mapping[str, ActingPolicyFactory],
    seed: int,
    on_step: Callable[[], None] | None = None,
) -> EpisodeOutcome:
    """Play one episode of the first environment, and call `on_step` before each of its steps."""
    policies = {
        name: make_policies[name](observations) for name, observations in envs.reset(seed).items()
    }
    for _ in range(MAX_EVALUATION_STEPS):
        if on_step:
            on_step()
        steps, ended = envs.step({name: policy.act() for name, policy in policies.items()})
        for episode in ended:
            if episode.env == 0:
                return episode
        for name, step in steps.items():
            policies[name].observe(step)
    return envs.unfinished()
