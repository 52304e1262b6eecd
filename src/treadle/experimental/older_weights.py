"""`cross_policy`: older weights answer a share of the model calls."""

import random
from dataclasses import dataclass
from typing import Any

from pydantic import PositiveInt

from treadle.experimental.origins import OLDER
from treadle.lm.engine.requests import Request
from treadle.lm.rollout.extras import SpecExtra
from treadle.lm.rollout.recorder import Recorder
from treadle.lm.rollout.sampler import EngineSampler, ModelCall
from treadle.lm.rollout.specs import EpisodeSetup
from treadle.lm.strategies.base import Assignment, Strategy
from treadle.runtime.settings import Share


@dataclass
class CrossPolicy(Strategy):
    """Asks the workers to answer some calls with the oldest weights that they hold."""

    needs_rewards = False

    lag: PositiveInt = 2  # steps; workers hold as many more versions
    share: Share = 0.25  # of the model calls

    def prepare(self) -> None:
        """Ask for the older versions to be kept."""
        self.older_versions = self.lag

    def plan(self, assignments: list[Assignment]) -> None:
        """Put the share into each group's spec."""
        if self.share == 0:
            return
        for assignment in assignments:
            assignment.spec.extras["older_share"] = self.share


def _choose_calls(setup: EpisodeSetup, share: float) -> None:
    def mark_if_chosen(request: Request, number: int) -> None:
        request.extras["wants_older"] = random.Random(f"{request.seed}/older").random() < share

    setup.request_hooks.append(mark_if_chosen)


OLDER_SHARE = SpecExtra(float, _choose_calls)


class OlderWeightsSampler(EngineSampler):
    """An engine holds one version, so calls for older weights take turns with the others."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._held: dict[Recorder, list[ModelCall]] = {}
        self._is_olders_turn = False

    def submit(self, call: ModelCall) -> None:
        """Hold a call back until it is the turn of the weights that it wants."""
        self._held.setdefault(call.recorder, []).append(call)

    def refresh_weights(self) -> None:
        """Do nothing, because each step loads the version whose turn it is."""

    @property
    def busy(self) -> bool:
        """Say whether any call is held back or being answered."""
        return super().busy or bool(self._held)

    @property
    def saturated(self) -> bool:
        """Say whether the engine has much to do, or will have at its next step."""
        return super().saturated or (bool(self._held) and not self.engine.busy)

    def step(self) -> None:
        """Release the calls whose turn it is, and let the engine take a step."""
        held = [call for calls in self._held.values() for call in calls]
        if held and not self.engine.busy:
            self._is_olders_turn = _wants_older(held[0])
        if held or self.engine.busy:
            self.load_version(self.weights.oldest if self._is_olders_turn else None)
        # Once a call waits for the other weights, no more join this turn, so that it ends.
        others_wait = any(_wants_older(call) != self._is_olders_turn for call in held)
        if not (self.engine.busy and others_wait):
            for recorder in list(self._held):
                self._release_calls(recorder)
        super().step()

    def _release_calls(self, recorder: Recorder) -> None:
        calls = self._held[recorder]
        while calls and _wants_older(calls[0]) == self._is_olders_turn:
            if self._is_olders_turn and self.engine.version is not self.weights.get():
                recorder.trajectory.origin = OLDER
            super().submit(calls.pop(0))
        if not calls:
            del self._held[recorder]

    def stop(self, recorder: Recorder) -> int:
        """End an episode's calls, held ones too, and return how many tokens they had."""
        self._held.pop(recorder, None)
        return super().stop(recorder)


def _wants_older(call: ModelCall) -> bool:
    return call.request.extras.get("wants_older", False)
