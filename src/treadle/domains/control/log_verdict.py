"""The verdict of a run without an environment, which has only its log to go by."""

from dataclasses import replace
from typing import Any

from treadle.config.recipe import ControlRecipe, EstimateRecipe
from treadle.console.log_estimates import answer_sentence
from treadle.control.log_evaluation.stretches import HELD_OUT_SHARE
from treadle.control.logs.log import Log
from treadle.domains.control.estimating import estimate, why_no_estimate, with_names
from treadle.domains.control.evaluation.candidates import Candidate
from treadle.domains.control.finding import find_policy
from treadle.runtime.storage.folder import RunFolder

# A verdict's kind, by the estimate's answer.
KINDS = {"better": "estimated_better", "worse": "estimated_worse", "cannot tell": "cannot_tell"}


def verdict_from_log(recipe: ControlRecipe, log: Log, folder: RunFolder) -> dict[str, Any]:
    """Estimate the run's policy on the stretches that it held out, or say why that is not done."""
    log = with_names(replace(log.without_lags, headings=log.headings))
    step = folder.model_metrics().get("step")
    problem = why_no_estimate(log, recipe.holdout or HELD_OUT_SHARE)
    if problem or not recipe.holdout:
        return _without_estimate(problem) | {"step": step}

    saved = find_policy(folder.path)
    assert saved
    settings = EstimateRecipe(holdout=recipe.holdout, seed=recipe.seed, encoder=recipe.encoder)
    result = estimate([Candidate("the policy", saved)], log, settings)
    (own,) = result["estimates"]
    return result | {
        "kind": KINDS[own["answer"]],
        "message": f"By an estimate from the log: {answer_sentence(own)}",
        "remedy": own["remedy"],
        "step": step,
    }


def _without_estimate(problem: str | None) -> dict[str, Any]:
    remedy = "Score it before it runs a machine: treadle eval RUN --env ID."
    if not problem:
        problem = "The run has learned from all of its log."
        remedy = "`treadle eval` estimates it from the log all the same, or scores it with --env."
    message = f"Nothing shows yet how good the policy is. {problem}"
    return {"kind": "unknown", "message": message, "remedy": remedy}
