"""A run's worker, learner and the way between them, wherever they are, and the loop around them."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

from treadle.launch.inputs import Examples
from treadle.launch.recipe import TrainRecipe
from treadle.launch.wiring import Facts, Loaded, Policy, training_splits
from treadle.lm.hardware import computing
from treadle.lm.memory import Seat
from treadle.runtime.buffer import Buffer, OrderedBuffer
from treadle.runtime.groups import TRAIN, Group, Metrics
from treadle.runtime.loop import Learner, Loop
from treadle.runtime.rollouts import Rollouts, Worker
from treadle.runtime.source import RowSource
from treadle.runtime.weights import Weights
from treadle.tasks.scoring import UserCode


@dataclass
class Parts:
    policy: Policy
    facts: Facts
    worker: Worker
    learner: Learner
    publish: Callable[[int], Metrics]
    elsewhere: str = ""  # says where the parts are, unless all are in this process
    attach: Callable[[Loop], None] = lambda loop: None  # lets a learner elsewhere keep the loop's workers going

    def loop(
        self,
        recipe: TrainRecipe,
        rows: int,
        on_progress: Callable[[str], None],
        on_group: Callable[[Group], None],
        check_stop: Callable[[], None],
    ) -> Loop:
        total_steps, epochs = recipe.length(rows, recipe.prompts_per_step)
        buffer = (OrderedBuffer if recipe.deterministic else Buffer)(
            RowSource(rows, epochs=epochs, seed=recipe.seed),
            recipe.prompts_per_step,
            timeout=recipe.group_timeout,
            staleness=recipe.staleness,
            total_steps=total_steps,
        )
        rollouts = Rollouts(self.worker, on_progress, on_group, check_stop)
        loop = Loop(buffer, rollouts, self.learner, self.publish, not self.elsewhere, recipe.group_timeout)
        self.attach(loop)
        return loop


def in_this_process(
    recipe: TrainRecipe, examples: Examples, code: UserCode, warn: Callable[[str], None], stack: ExitStack
) -> Parts:
    stack.enter_context(computing(recipe.threads_of(None), deterministic=recipe.deterministic))
    policy = Policy(recipe, examples, warn, Seat(versions=recipe.versions_in_use, deterministic=recipe.deterministic))
    loaded, weights = Loaded(policy, recipe.seed, warn), Weights(policy.hardware.dtype, recipe.versions_in_use)
    total_steps, _ = recipe.length(len(examples[TRAIN]), recipe.prompts_per_step)
    worker = loaded.worker(weights, training_splits(recipe, examples), code, total_steps)
    learner = loaded.learner(recipe.temperature, total_steps)

    def publish(step: int) -> Metrics:
        weights.publish(step, learner.tensors())
        return {}

    return Parts(policy, loaded.facts, worker, learner, publish)
