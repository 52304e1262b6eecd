"""Builds a control run's worker and learner, in whichever process needs one."""

from contextlib import ExitStack, closing

import torch

from treadle.control.description import PolicyDescription
from treadle.control.learners.learner import ControlLearner, ControlRunContext
from treadle.control.learners.registry import build_actors
from treadle.control.settings import NetworkSettings, UpdateSettings
from treadle.control.worker import CollectionConfig, ControlWorker
from treadle.runtime.rollouts import Worker
from treadle.runtime.system.allocator import tune_allocator
from treadle.runtime.system.machine import ProcessRole, find_device
from treadle.runtime.weights import Weights

# About how much a learner holds in tensors that come and go.
TEMPORARY_BYTES = 2**28


class LoadedControlPolicy:
    """One process's control policy. Its worker and its learner each build their own networks."""

    dtype = torch.float32

    def __init__(
        self,
        *,
        network: NetworkSettings,
        update: UpdateSettings,
        collection: CollectionConfig,
        run_context: ControlRunContext,
        process_role: ProcessRole,
        stack: ExitStack,
    ) -> None:
        if process_role.learns:
            tune_allocator(TEMPORARY_BYTES)
        # Beside a learner, a second pool of threads would make both sleep between operations.
        if process_role.learns or process_role.deterministic:
            self._collecting_threads = 1
        else:
            self._collecting_threads = torch.get_num_threads()

        # The device's name is all that the run has to know of it.
        self.info = str(find_device(network.device))
        self._description = PolicyDescription(collection.teams, network).with_network(
            device=self.info
        )
        self._update = update
        self._collection = collection
        self._run_context = run_context
        self._stack = stack

    def build_worker(self, weights: Weights) -> Worker:
        """Return a worker that acts with the versions in `weights`."""
        actors = build_actors(*self._description)
        worker = ControlWorker(self._collection, actors, weights, self._collecting_threads)
        return self._stack.enter_context(closing(worker))

    def build_learner(self) -> ControlLearner:
        """Return the learner of the run's algorithm."""
        return ControlLearner(self._description, self._update, self._run_context)
