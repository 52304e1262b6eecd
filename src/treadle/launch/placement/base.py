"""A placement starts a run's workers and learner, and carries weights from one to the other."""

from typing import Any, Protocol

from treadle.domains.base import Domain
from treadle.runtime.loop import Learner, Placement
from treadle.runtime.rollouts import RolloutManager, Worker


class StartedPlacement(Placement, Protocol):
    """A placement whose processes are running, and from whose parts the loop can be built."""

    # What the domain found out when it loaded the policy.
    info: Any
    worker: Worker
    # The steps from one probe to the next.
    probe_every: int = 10

    def learner(self, rollouts: RolloutManager) -> Learner:
        """Return the learner. One in other processes keeps `rollouts` going while it works."""

    def check_learner(self) -> None:
        """Raise LearnerLost if a learner in another process has died."""
        return


def threads_of(domain: Domain, share: int | None) -> int | None:
    """Return a process's number of threads, given its share of the cores. None means all of them.

    A deterministic run takes one. Rounding depends on the threads, and the share depends on the
    number of workers.
    """
    recipe = domain.recipe
    if recipe.threads:
        return recipe.threads
    if recipe.deterministic or not domain.plan.wants_threads:
        return 1
    return share
