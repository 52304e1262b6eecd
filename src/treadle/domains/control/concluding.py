"""Plans how a control run checks itself, and makes its verdict from what it has measured."""

import math
from functools import partial
from typing import Any

from treadle.algorithms.estimates import differences, estimate, paired_estimate
from treadle.control import verdict
from treadle.control.costs import LARGEST_COST, CostEvidence, excess_cost
from treadle.control.defaults import LEAST_ENV_STEPS, VALIDATION_ENV_STEPS, stops_by_itself
from treadle.control.stopping import ControlStoppingRule, is_rising
from treadle.domains.control.inputs import ControlInputs
from treadle.runtime.groups import Metrics
from treadle.runtime.metrics.ranking import LAST
from treadle.runtime.storage.folder import RunFolder
from treadle.runtime.validated_training import ValidationPlan

TEST_SET = "eval"
VALIDATIONS = 10  # of a run whose length is given


def reward_threshold(inputs: ControlInputs) -> float | None:
    """Return the return that counts as solving the task, if it is known."""
    if inputs.recipe.reward_threshold is not None:
        return inputs.recipe.reward_threshold
    factory = inputs.eval_env_factory
    if not (factory and factory.spec):
        return None
    # The registered threshold is for the environment as it was registered.
    settings = factory.settings
    if settings.env_args or settings.wrappers or settings.max_episode_steps:
        return None
    if settings.env_ranges or settings.observation_noise:
        return None
    return factory.spec.reward_threshold


def validation_plan(inputs: ControlInputs, total_steps: int) -> ValidationPlan | None:
    """Return what the run does with validation episodes, or None if it plays none."""
    recipe = inputs.recipe
    if not (recipe.validation_episodes and inputs.eval_env_factory):
        return None
    may_stop = stops_by_itself(dict(recipe))
    interval = math.ceil(total_steps / VALIDATIONS)
    least_steps = total_steps
    if may_stop:
        interval = math.ceil(VALIDATION_ENV_STEPS / inputs.env_steps_per_step)
        least_steps = math.ceil(LEAST_ENV_STEPS / inputs.env_steps_per_step)
    excess = None
    if recipe.cost_limit is not None:
        excess = partial(excess_cost, recipe.cost_limit)
    return ValidationPlan(
        rows=recipe.validation_episodes,
        rule=ControlStoppingRule(interval, least_steps, reward_threshold(inputs)),
        may_stop=may_stop,
        # Someone who asks for regular evaluations wants them, with their clips and their ranking.
        chooses_model=excess is not None or not recipe.eval_every,
        prefers_latest=False,
        excess=excess,
    )


def control_verdict(
    inputs: ControlInputs, folder: RunFolder, stopped: str | None, *, validation_chose: bool
) -> dict[str, Any] | None:
    """Return a finished run's verdict as JSON, or None if it has no two scores to compare."""
    tests = {line["step"]: {TEST_SET: line["rewards"]} for line in folder.scores_by_row(TEST_SET)}
    record = folder.model_metrics()
    step = record.get("step")
    first_step = folder.last_change().get("step", 0)
    lines = [line for line in folder.metrics.read() if line["step"] > first_step]
    if not lines or first_step not in tests or step not in tests:
        return None

    evidence = verdict.Evidence(
        before=estimate(tests[first_step]),
        after=estimate(tests[step]),
        gain=paired_estimate(differences(tests[first_step], tests[step])),
        threshold=reward_threshold(inputs),
        is_rising=is_rising(_returns_by_step(lines)),
        cost=CostEvidence.of(inputs.recipe.cost_limit, record, _largest_cost(folder)),
        cost_before=CostEvidence.of(inputs.recipe.cost_limit, folder.evaluations()[0]),
    )
    # Keeping the only trained step that was scored is no choice among several.
    had_a_choice = len(tests) > 2 or step == first_step
    tests_chose = had_a_choice and not validation_chose and inputs.recipe.keep_best != LAST
    env_steps = lines[-1].get("env_steps", 0) if inputs.env_factory else 0
    result = {
        "kind": evidence.kind,
        "standing": evidence.standing,
        "threshold": evidence.threshold,
        "message": verdict.message(evidence),
        "remedy": verdict.remedy(evidence, steps=lines[-1]["step"], env_steps=env_steps),
        "stopped": stopped,
        "step": step,
        "rows": len(tests[step][TEST_SET]),
        "are_training_rows": False,
        "rows_chose_model": tests_chose,
        "before": evidence.before._asdict(),
        "after": evidence.after._asdict(),
        "gain": evidence.gain._asdict(),
        "baseline": None,
    }
    if evidence.cost:
        result["within_limit"] = evidence.cost.is_within_limit
    return result


def _largest_cost(folder: RunFolder) -> float:
    """Return the largest cost of a step in any of the run's episodes, or 0 if none is recorded."""
    keys = (LARGEST_COST, f"eval_{LARGEST_COST}", f"validation_{LARGEST_COST}")
    lines = [*folder.metrics.read(), *folder.evaluations()]
    return max((line.get(key) or 0.0 for line in lines for key in keys), default=0.0)


def _returns_by_step(lines: list[Metrics]) -> dict[int, float]:
    """Return the training returns, or for a run that only learns from a log, the evaluations'."""
    training = {line["step"]: line["reward"] for line in lines if line.get("episodes")}
    if training:
        return training
    return {line["step"]: line["eval_reward"] for line in lines if line.get("eval_episodes")}
