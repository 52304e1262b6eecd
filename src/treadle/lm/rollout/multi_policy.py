"""Several policies behind one sampler. A version of the run holds each one's tensors, as `POLICY/NAME`."""

import random
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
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
    """By policy. The recipe's own costs nothing until a role turns out to need it."""

    def __init__(self, make: Callable[[str], T], at_once: Iterable[str] = ()) -> None:
        self._make = make
        super().__init__({name: make(name) for name in at_once})

    def load(self, name: str) -> T:
        return self[name] if name in self else self.setdefault(name, self._make(name))

    __missing__ = load


def past_names(name: str, settings: PolicySettings) -> list[str]:
    """Each earlier version that it plays is a policy to samplers and versions."""
    return (
        [f"{name}#{place}" for place in range(settings.past_versions)] if settings.past_of else []
    )


class WeightsOf(Weights):
    """One policy's part of the run's versions. Until it is first trained they have none, and it is as it started."""

    def __init__(self, whole: Weights, name: str, start: Mapping[str, torch.Tensor]) -> None:
        self._whole, self._prefix = whole, f"{name}/"
        self._start = {key: tensor.detach() for key, tensor in start.items()}
        self._parts = WeakKeyDictionary[
            Version, Version
        ]()  # engines tell versions apart by identity

    @property
    def oldest(self) -> int:
        return self._whole.oldest

    def load(self, step: int | None = None) -> Version:
        if (whole := self._whole.load(step)) not in self._parts:
            prefix = self._prefix
            own = {
                key.removeprefix(prefix): tensor
                for key, tensor in whole.tensors.items()
                if key.startswith(prefix)
            }
            self._parts[whole] = Version(whole.step, own or self._start)
        return self._parts[whole]


@dataclass
class MultiPolicySampler:
    samplers: OnDemand[Sampler]
    settings: Mapping[str, PolicySettings]
    policy_of: Callable[[str], str]  # a role

    @property
    def busy(self) -> bool:
        return any(sampler.busy for sampler in self.samplers.values())

    @property
    def saturated(self) -> bool:
        return any(sampler.saturated for sampler in self.samplers.values())

    def ask(self, recorder: Recorder, chat: ChatRequest, on_reply: OnReply) -> None:
        if (settings := self.settings.get(name := self.policy_of(chat.role))) is None:
            who = f"the role {chat.role}" if chat.role else "a call without a role"
            raise BadRequest(
                f"no policy plays {who}. Name one under [roles], or give the recipe a model of its own"
            )
        chat = replace(
            chat, policy=name, is_frozen=not settings.is_trained, temperature=settings.temperature
        )
        if (
            settings.past_of and recorder.group_seed
        ):  # episodes that are compared meet the same opponent
            name = random.Random(f"{recorder.group_seed}/{name}").choice(past_names(name, settings))
        if name not in self.samplers:
            self.samplers.load(name).refresh_weights()
        self.samplers[name].ask(recorder, chat, on_reply)

    def refresh_weights(self) -> None:
        for sampler in self.samplers.values():
            sampler.refresh_weights()

    def step(self) -> None:
        for sampler in [sampler for sampler in self.samplers.values() if sampler.busy]:
            sampler.step()

    def stop(self, recorder: Recorder) -> int:
        return sum(sampler.stop(recorder) for sampler in self.samplers.values())

    def sleep(self) -> None:
        for sampler in self.samplers.values():
            sampler.sleep()
