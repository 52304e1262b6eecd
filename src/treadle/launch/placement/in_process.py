"""The default placement: one worker and one learner in this process, which take turns."""

from contextlib import ExitStack

from treadle.domains.base import Domain, Warn
from treadle.launch.placement.base import StartedPlacement, threads_of
from treadle.runtime.groups import Metrics
from treadle.runtime.loop import LocalLearner, SharingLearner
from treadle.runtime.rollouts import RolloutManager
from treadle.runtime.system.machine import ProcessRole, torch_settings
from treadle.runtime.weights import Weights


class InProcess(StartedPlacement):
    """Loads the policy once, and builds both the worker and the learner from it."""

    shares_device = True

    def __init__(self, domain: Domain, warn: Warn, stack: ExitStack) -> None:
        deterministic = domain.recipe.deterministic
        versions = domain.plan.versions
        stack.enter_context(torch_settings(threads_of(domain, None), deterministic=deterministic))
        process_role = ProcessRole(
            is_concurrent=domain.plan.is_concurrent,
            shares_weights=domain.plan.shares_weights,
            versions=versions,
            deterministic=deterministic,
        )
        self._shares_weights = process_role.shares_weights
        policy = domain.load(process_role, warn, stack)

        self.info = policy.info
        self._weights = Weights(policy.dtype, keep=versions)
        self.worker = policy.build_worker(self._weights)
        self._learner = policy.build_learner()

    def learner(self, rollouts: RolloutManager) -> LocalLearner:
        """Return the learner in this process."""
        return self._learner

    def publish(self, learner: LocalLearner, version: int) -> Metrics:
        """Put the learner's trainable tensors, or a copy, where the worker finds them."""
        if self._shares_weights:
            assert isinstance(learner, SharingLearner)
            self._weights.share(version, learner.sampling_weights())
        else:
            self._weights.publish(version, learner.tensors())
        return {}
