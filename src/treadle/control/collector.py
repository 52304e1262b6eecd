"""Actors and environments take turns. This is the innermost loop, so all that can wait for the rollout's end does."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch

from treadle.control.acting import MakePilot, Player
from treadle.control.envs.steps import Envs, Episode, Step
from treadle.control.fragments import Experience, Fragment, flat
from treadle.control.networks.actor import Actor
from treadle.control.spaces import MASK, Arrays, digest, join, select, stack

LONGEST_EVALUATION = (
    30_000  # steps, after which an evaluation cuts off an episode that nothing else ends
)


@dataclass(frozen=True)
class Advisers:
    """Of a run with one team."""

    guide: MakePilot | None = None
    teacher: MakePilot | None = None


class _Crew:
    """A team's player, and who advises it."""

    def __init__(self, actor: Actor, advisers: Advisers, observations: Arrays) -> None:
        self.player, self.space = Player(actor, observations), actor.head.space
        self.guide, self.teacher = (
            make and make(observations) for make in (advisers.guide, advisers.teacher)
        )
        self._ages = np.zeros(len(self.player.memory), int)  # steps into each lane's episode

    def guided(self, actions: np.ndarray) -> np.ndarray:
        """With the guide's in place of the player's, where it has not handed over."""
        if (
            not self.guide
            or not (is_guided := self._ages < self.player.head.guided_steps.item()).any()
        ):
            return actions
        return np.where(
            is_guided[:, None], self.space.from_env(self.guide.best(is_guided)), actions
        )

    def recall(self, actions: np.ndarray) -> np.ndarray:
        """These for the environment, once more. The advisers are asked as they were then, since they may remember."""
        self.guided(actions)
        if self.teacher:
            self.teacher.best()
        return self.space.for_env(actions)

    def observe(self, step: Step) -> None:
        self.player.observe(step)
        if self.guide:
            self.guide.observe(step)
            self._ages = (self._ages + 1) * (step.valid & ~step.ended)
        if self.teacher:
            self.teacher.observe(step)


class _Recording:
    def __init__(self, crew: _Crew, length: int, generator: np.random.Generator) -> None:
        self._crew, self._player, self._head = crew, crew.player, crew.player.head
        self._noise = iter(self._head.noise((length, len(self._player.memory)), generator))
        self._first_observations, self._first_memory = (
            self._player.observations,
            self._player.memory,
        )
        self._outputs: list[np.ndarray] = []
        self._actions: list[np.ndarray] = []
        self._advice: list[np.ndarray] = []
        self._steps: list[Step] = []

    def act(self) -> np.ndarray:
        self._outputs.append(outputs := self._player.think())
        actions = self._crew.guided(
            self._head.sample(outputs, next(self._noise), self._player.observations.get(MASK))
        )
        self._actions.append(actions)
        if teacher := self._crew.teacher:
            self._advice.append(self._head.space.from_env(teacher.best()))
        return self._head.space.for_env(actions)

    def observe(self, step: Step) -> None:
        self._steps.append(step)
        self._crew.observe(step)

    def fragment(self) -> Fragment:
        later, *columns, finals, overrides, _ = zip(*self._steps, strict=True)
        rewards, valid, ended, terminated = map(np.array, columns)
        observations, actions = stack([self._first_observations, *later]), np.array(self._actions)
        overridden = np.zeros_like(valid)
        for step, own in enumerate(overrides):
            for lane, action in own.items():
                actions[step, lane], overridden[step, lane] = (
                    self._head.space.from_env(action)[0],
                    True,
                )
        parameters = self._player.parameters(
            np.concatenate(self._outputs), flat(select(observations, slice(-1)))
        )
        logprobs = self._head.assess(
            parameters, torch.as_tensor(actions, device=parameters.device).flatten(0, 1)
        )
        return Fragment(
            observations=observations,
            finals=join([select(self._first_observations, slice(0)), *filter(None, finals)]),
            ends=np.argwhere(ended),
            actions=actions,
            advice=np.array(self._advice) if self._advice else actions[..., :0],
            overridden=overridden,
            logprobs=logprobs.view(valid.shape).numpy(force=True),
            rewards=rewards,
            valid=valid,
            terminated=terminated,
            goes_on=valid & ~ended,
            is_fresh=np.zeros_like(valid),
            memory=torch.stack([self._first_memory, self._player.memory]).numpy(force=True),
        )


class Cohort:
    """Environments whose episodes go on from one rollout to the next."""

    def __init__(
        self,
        envs: Envs,
        size: int,
        actors: Mapping[str, Actor],
        seed: int,
        advisers: Advisers | None = None,
    ) -> None:
        self.envs, self._size = envs, size
        self._crews = {
            name: _Crew(actors[name], advisers or Advisers(), own)
            for name, own in envs.reset(seed).items()
        }

    @property
    def digest(self) -> str:
        return digest({name: crew.player.observations for name, crew in self._crews.items()})

    @torch.inference_mode()
    def collect(self, length: int, generator: np.random.Generator) -> Experience:
        recordings = {
            name: _Recording(crew, length, generator) for name, crew in self._crews.items()
        }
        episodes: list[Episode] = []
        for _ in range(length):
            steps, ended = self.envs.step(
                {name: recording.act() for name, recording in recordings.items()}
            )
            episodes += ended
            for name, step in steps.items():
                recordings[name].observe(step)
        fragments = {name: recording.fragment() for name, recording in recordings.items()}
        return Experience(fragments, episodes, length * self._size, self.digest)

    @torch.inference_mode()
    def repeat(self, actions: Mapping[str, np.ndarray], memories: Mapping[str, np.ndarray]) -> None:
        """Get to where another process was, by taking the actions that it took since the same reset."""
        crews = self._crews.items()
        for step in range(len(next(iter(actions.values())))):
            steps, _ = self.envs.step(
                {name: crew.recall(actions[name][step]) for name, crew in crews}
            )
            for name, crew in crews:
                crew.observe(steps[name])
        for name, crew in crews:
            crew.player.memory = torch.tensor(memories[name], device=crew.player.device)


@torch.inference_mode()
def play(
    envs: Envs,
    pilots: Mapping[str, MakePilot],
    seed: int,
    on_step: Callable[[], None] = lambda: None,
) -> Episode:
    """One episode of the first environment, without exploration."""
    players = {name: pilots[name](seen) for name, seen in envs.reset(seed).items()}
    for _ in range(LONGEST_EVALUATION):
        on_step()
        steps, ended = envs.step({name: player.best() for name, player in players.items()})
        if first := [episode for episode in ended if episode.env == 0]:
            return first[0]
        for name, step in steps.items():
            players[name].observe(step)
    return envs.unfinished()
