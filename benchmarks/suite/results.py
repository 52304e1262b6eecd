"""The results file: one line of JSON for each run, and what can be read from a run's curve."""

import json
import math
from itertools import pairwise
from statistics import fmean

# What a curve keeps of each step's metrics, beside the scores.
KEPT_METRICS = (
    "reward",
    "completion_tokens",
    "entropy",
    "informative_groups",
    "grad_norm",
    "lr",
    "movement",
)
TIME_METRICS = ("step_seconds", "eval_seconds", "validation_seconds")
CURVES = ("train", "validation", "held_out")
# One step's training score rests on a few rows, so it is averaged over so many steps.
SMOOTHING_STEPS = 5


def key_of(result):
    """Return what tells a run from all others."""
    return result["model"], result["task"], result["arm"], result["seed"]


def read_results(path):
    """Return a file's results by their keys. A later line replaces an earlier one."""
    results = {}
    if path.exists():
        for line in path.read_text().splitlines():
            result = json.loads(line)
            results[key_of(result)] = result
    return results


def append_result(path, result):
    """Add a line to the file in one write, so that several runners can share it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab", buffering=0) as file:
        file.write(f"{json.dumps(result)}\n".encode())


def curve_of(lines, metric):
    """Return a point for each line of a run's metrics, with the rollouts and seconds so far.

    `train` is the task's score on the step's sampled episodes. `validation` and `held_out` are its
    scores in the run's own evaluations, whose time counts too.
    """
    curve = []
    rollouts = 0
    seconds = 0.0
    for line in lines:
        rollouts += line.get("rollouts", 0)
        seconds += sum(line.get(key, 0) for key in TIME_METRICS)
        point = {"step": line["step"], "rollouts": rollouts, "seconds": round(seconds, 2)}
        point["train"] = line.get(metric)
        point["validation"] = line.get(f"validation_{metric}")
        point["held_out"] = line.get(f"eval_{metric}")
        point |= {key: line.get(key) for key in KEPT_METRICS}
        curve.append({key: value for key, value in point.items() if value is not None})
    return curve


def scores_along(curve, kind, axis):
    """Return pairs of a cost and a score. `axis` is `rollouts` or `seconds`.

    `kind` is one of `CURVES`. A training score is the mean of the last few steps.
    """
    points = [point for point in curve if kind in point]
    pairs = []
    for index, point in enumerate(points):
        recent = [point]
        if kind == "train":
            recent = points[max(0, index + 1 - SMOOTHING_STEPS) : index + 1]
        pairs.append((point[axis], fmean(other[kind] for other in recent)))
    return pairs


def cost_to_goal(pairs, goal):
    """Return the cost at which the score first reaches the goal, or infinity if it never does.

    The cost is interpolated between the two points around the goal.
    """
    if pairs and pairs[0][1] >= goal:
        return pairs[0][0]
    for (cost_before, score_before), (cost, score) in pairwise(pairs):
        if score >= goal:
            share = (goal - score_before) / (score - score_before)
            return cost_before + share * (cost - cost_before)
    return math.inf
