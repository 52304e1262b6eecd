"""Actors and environments take turns. This is the innermost loop, so all that can wait for the rollout's end does."""

from collections.abc import Callable, Mapping

import numpy as np
import torch

from treadle.control.envs.steps import Envs, Episode, Step
from treadle.control.fragments import Experience, Fragment, flat
from treadle.control.networks.actor import Actor
from treadle.control.networks.shortcut import shortcut
from treadle.control.spaces import MASK, Arrays, digest, join, select, stack

LONGEST_TRIAL = 30_000  # steps, after which an evaluation cuts off an episode that nothing else ends


class Player:
    """One team's actor, and where its lanes stand."""

    def __init__(self, actor: Actor, observations: Arrays) -> None:
        self.head, self.observations, self.device = actor.head, observations, actor.head.randomness.device
        self.memory = torch.zeros(len(next(iter(observations.values()))), actor.memory_size, device=self.device)
        self._actor, self._shortcut = actor, shortcut(actor, len(self.memory))

    def think(self) -> np.ndarray:
        """The network's outputs."""
        if self._shortcut:
            return self._shortcut(self.observations)
        tensors = {key: torch.as_tensor(array, device=self.device) for key, array in self.observations.items()}
        features, self.memory = self._actor.features(tensors, self.memory)
        return self._actor.body.forward(features).numpy(force=True)

    def parameters(self, outputs: np.ndarray, observations: Arrays) -> torch.Tensor:
        mask = torch.as_tensor(observations[MASK], device=self.device) if MASK in observations else None
        return self.head.forward(torch.as_tensor(outputs, device=self.device), mask)

    def best(self) -> np.ndarray:
        actions = self.head.best(self.parameters(self.think(), self.observations))
        return self.head.space.for_env(actions.numpy(force=True))

    def hear(self, step: Step) -> None:
        self.observations = step.observations
        if self._actor.memory_size:
            self.memory = self.memory * torch.as_tensor(step.valid & ~step.ended, device=self.device)[:, None]


class _Recording:
    def __init__(self, player: Player, length: int, generator: np.random.Generator) -> None:
        self._player, self._head = player, player.head
        self._noise = iter(self._head.noise((length, len(player.memory)), generator))
        self._first_observations, self._first_memory = player.observations, player.memory
        self._outputs: list[np.ndarray] = []
        self._actions: list[np.ndarray] = []
        self._steps: list[Step] = []

    def act(self) -> np.ndarray:
        self._outputs.append(outputs := self._player.think())
        actions = self._head.sample(outputs, next(self._noise), self._player.observations.get(MASK))
        self._actions.append(actions)
        return self._head.space.for_env(actions)

    def hear(self, step: Step) -> None:
        self._steps.append(step)
        self._player.hear(step)

    def fragment(self) -> Fragment:
        later, *columns, finals = zip(*self._steps, strict=True)
        rewards, valid, ended, terminated = map(np.array, columns)
        observations, actions = stack([self._first_observations, *later]), np.array(self._actions)
        parameters = self._player.parameters(np.concatenate(self._outputs), flat(select(observations, slice(-1))))
        logprobs = self._head.assess(parameters, torch.as_tensor(actions, device=parameters.device).flatten(0, 1))
        return Fragment(
            observations=observations,
            finals=join([select(self._first_observations, slice(0)), *filter(None, finals)]),
            ends=np.argwhere(ended),
            actions=actions,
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

    def __init__(self, envs: Envs, size: int, actors: Mapping[str, Actor], seed: int) -> None:
        self.envs, self._size = envs, size
        self.players = {name: Player(actors[name], seen) for name, seen in envs.reset(seed).items()}

    @property
    def digest(self) -> str:
        return digest({name: player.observations for name, player in self.players.items()})

    @torch.inference_mode()
    def collect(self, length: int, generator: np.random.Generator) -> Experience:
        recordings = {name: _Recording(player, length, generator) for name, player in self.players.items()}
        episodes: list[Episode] = []
        for _ in range(length):
            steps, ended = self.envs.step({name: recording.act() for name, recording in recordings.items()})
            episodes += ended
            for name, step in steps.items():
                recordings[name].hear(step)
        fragments = {name: recording.fragment() for name, recording in recordings.items()}
        return Experience(fragments, episodes, length * self._size, self.digest)

    def repeat(self, actions: Mapping[str, np.ndarray], memories: Mapping[str, np.ndarray]) -> None:
        """Get to where another process was, by taking the actions that it took since the same reset."""
        players = self.players.items()
        for step in range(len(next(iter(actions.values())))):
            steps, _ = self.envs.step({name: p.head.space.for_env(actions[name][step]) for name, p in players})
            for name, player in players:
                player.hear(steps[name])
        for name, player in players:
            player.memory = torch.tensor(memories[name], device=player.device)


@torch.inference_mode()
def play(envs: Envs, actors: Mapping[str, Actor], seed: int, on_step: Callable[[], None] = lambda: None) -> Episode:
    """One episode of the first environment, without exploration."""
    players = {name: Player(actors[name], seen) for name, seen in envs.reset(seed).items()}
    for _ in range(LONGEST_TRIAL):
        on_step()
        steps, ended = envs.step({name: player.best() for name, player in players.items()})
        if first := [episode for episode in ended if episode.env == 0]:
            return first[0]
        for name, step in steps.items():
            players[name].hear(step)
    return envs.unfinished()
