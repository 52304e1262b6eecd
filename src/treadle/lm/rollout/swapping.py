"""A sampler whose whole model can be replaced while it works."""

import gc

from treadle.lm.rollout.recorder import Recorder
from treadle.lm.rollout.sampler import OnReply, Sampler
from treadle.tasks.chat import ChatRequest


class SwappableSampler:
    """Gives each call to the newest model. A reply that is under way ends on the model it began."""

    def __init__(self, sampler: Sampler) -> None:
        # The newest is last. An earlier one stays only until its replies have ended.
        self._samplers = [sampler]

    def swap(self, sampler: Sampler) -> None:
        """Give all later calls to this sampler."""
        self._samplers.append(sampler)
        self._free_idle_models()

    @property
    def holds_an_old_model(self) -> bool:
        """Say whether a model that was replaced still has replies to finish."""
        return any(sampler.busy for sampler in self._samplers[:-1])

    def ask(self, recorder: Recorder, chat: ChatRequest, on_reply: OnReply) -> None:
        """Start a call with the newest model."""
        self._samplers[-1].ask(recorder, chat, on_reply)

    def step(self) -> None:
        """Let each model take one step."""
        for sampler in self._samplers:
            sampler.step()
        self._free_idle_models()

    def _free_idle_models(self) -> None:
        if len(self._samplers) > 1 and not self.holds_an_old_model:
            del self._samplers[:-1]
            # A model's modules refer to each other, so its memory would otherwise stay taken.
            gc.collect()

    def refresh_weights(self) -> None:
        """Let each model load its own version."""
        for sampler in self._samplers:
            sampler.refresh_weights()

    @property
    def busy(self) -> bool:
        """Say whether any call waits for its answer."""
        return any(sampler.busy for sampler in self._samplers)

    @property
    def saturated(self) -> bool:
        """Say whether any model has more to do than a few long replies."""
        return any(sampler.saturated for sampler in self._samplers)

    def stop(self, recorder: Recorder) -> int:
        """End an episode's calls without an answer, and return how many tokens they had."""
        return sum(sampler.stop(recorder) for sampler in self._samplers)

    def sleep(self) -> None:
        """Free every engine's cache."""
        for sampler in self._samplers:
            sampler.sleep()
