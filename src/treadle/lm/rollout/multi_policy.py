"""Several policies behind one sampler.

A version of the run holds the tensors of all its policies, each named `POLICY/TENSOR`.
"""

import random
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar
from weakref import WeakKeyDictionary

import torch

from treadle.errors import BadRequest
from treadle.lm.rollout.recorder import Recorder
from treadle.lm.rollout.sampler import OnReply, Sampler
from treadle.lm.settings import PolicySettings
from treadle.runtime.weights import Version, Weights
from treadle.tasks.chat import ChatRequest

T = TypeVar("T")


class OnDemand(dict[str, T]):
    """Holds a part for each policy, and makes it at the first look-up.

    So the recipe's own policy costs nothing until a role turns out to need it.
    """

    def __init__(self, make: Callable[[str], T], at_once: Iterable[str] = ()) -> None:
        self._make = make
        super().__init__({name: make(name) for name in at_once})

    def load(self, name: str) -> T:
        """Return a policy's part, and make it first if it is not there yet."""
        return self[name]

    def __missing__(self, name: str) -> T:
        return self.setdefault(name, self._make(name))


def past_names(name: str, settings: PolicySettings) -> list[str]:
    """Name each earlier version that a `past_of` policy plays. Samplers take them for policies."""
    if not settings.past_of:
        return []
    return [f"{name}#{slot}" for slot in range(settings.past_versions)]


class WeightsOf(Weights):
    """One policy's part of the run's versions.

    Until the policy is first trained, they hold none of its tensors, and it is as it started.
    """

    def __init__(self, run_weights: Weights, name: str, start: Mapping[str, torch.Tensor]) -> None:
        self._run_weights = run_weights
        self._prefix = f"{name}/"
        self._start = {key: tensor.detach() for key, tensor in start.items()}
        # Engines tell versions apart by identity, so each part is made only once.
        self._parts: WeakKeyDictionary[Version, Version] = WeakKeyDictionary()

    @property
    def oldest(self) -> int:
        """Return the step of the oldest version that is held."""
        return self._run_weights.oldest

    def get(self, step: int | None = None) -> Version:
        """Return the policy's part of that step's version, or of the newest."""
        whole = self._run_weights.get(step)
        if whole not in self._parts:
            tensors = {}
            for key, tensor in whole.tensors.items():
                if key.startswith(self._prefix):
                    tensors[key.removeprefix(self._prefix)] = tensor
            self._parts[whole] = Version(whole.step, tensors or self._start)
        return self._parts[whole]


@dataclass
class MultiPolicySampler:
    """Passes each call to the sampler of the policy that plays its role."""

    samplers: OnDemand[Sampler]
    settings: Mapping[str, PolicySettings]
    policy_of: Callable[[str], str]  # given a role
    # The policies whose samplers have weights. Others were made on demand since the last refresh.
    _refreshed: set[str] = field(default_factory=set, init=False)

    @property
    def busy(self) -> bool:
        """Say whether any policy has a call to answer."""
        return any(sampler.busy for sampler in self.samplers.values())

    @property
    def saturated(self) -> bool:
        """Say whether any policy has more to do than a few long replies."""
        return any(sampler.saturated for sampler in self.samplers.values())

    def ask(self, recorder: Recorder, chat: ChatRequest, on_reply: OnReply) -> None:
        """Start a call, with the policy of its role and at that policy's temperature."""
        name = self.policy_of(chat.role)
        if name not in self.settings:
            who = f"the role {chat.role}" if chat.role else "a call without a role"
            raise BadRequest(
                f"no policy plays {who}. Name one under [roles], or give the recipe a model of "
                "its own"
            )
        settings = self.settings[name]
        chat = replace(
            chat, policy=name, is_frozen=not settings.is_trained, temperature=settings.temperature
        )
        if settings.past_of and recorder.group_seed:
            # Episodes that are compared with each other meet the same opponent.
            rng = random.Random(f"{recorder.group_seed}/{name}")
            name = rng.choice(past_names(name, settings))
        self.samplers[name].ask(recorder, chat, on_reply)

    def refresh_weights(self) -> None:
        """Load each policy's newest weights."""
        for sampler in self.samplers.values():
            sampler.refresh_weights()
        self._refreshed.update(self.samplers)

    def step(self) -> None:
        """Let each policy that has calls take one step."""
        # A reply may lead to a call for another policy. That one waits for the next step.
        busy_samplers = {name: sampler for name, sampler in self.samplers.items() if sampler.busy}
        for name, sampler in busy_samplers.items():
            if name not in self._refreshed:
                sampler.refresh_weights()
                self._refreshed.add(name)
            sampler.step()

    def stop(self, recorder: Recorder) -> int:
        """End an episode's calls without an answer, and return how many tokens they had."""
        return sum(sampler.stop(recorder) for sampler in self.samplers.values())

    def sleep(self) -> None:
        """Free every engine's cache."""
        for sampler in self.samplers.values():
            sampler.sleep()
