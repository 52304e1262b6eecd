"""A run's held-out score before and after training, each with its step and its interval.

A finished run has stored these in its verdict. For any other they come from its logs.
"""

import math
from collections import defaultdict
from statistics import fmean
from typing import Any, NamedTuple

from treadle.algorithms.estimates import RewardsBySet, differences, estimate, paired_estimate
from treadle.dashboard.curves import known_points
from treadle.dashboard.database import open_database
from treadle.dashboard.metrics import (
    Columns,
    between,
    column_or_nans,
    column_or_zeros,
    read_metrics,
)
from treadle.dashboard.panels import scores_training_rows
from treadle.dashboard.runs import DAMAGE, StoredRun, Unreadable
from treadle.runtime.groups import TRAIN, VALIDATION
from treadle.runtime.storage.folder import CHANGES, MODEL_RECORD

# These say which rows were scored.
TEST_ROWS = "test"
TRAINING_ROWS = "training"
VALIDATION_ROWS = "validation"

Interval = tuple[float, float] | None


class Score(NamedTuple):
    """A mean with its 95% interval, and the step whose weights it is about."""

    step: int
    mean: float
    interval: Interval = None


class Scores(NamedTuple):
    """The first score, and the one to judge the run by if a later step has been scored."""

    scored_on: str
    before: Score
    after: Score | None = None
    # It has an interval only if each row's reward was stored at both steps.
    gain: Score | None = None
    # The number of rows, or of a control run's episodes, if that is known.
    rows: int | None = None

    def to_json(self) -> dict[str, Any]:
        """Return the same with each score as an object."""
        values = self._asdict()
        for name, value in values.items():
            if isinstance(value, Score):
                values[name] = value._asdict()
        return values


def held_out_scores(run: StoredRun) -> Scores | None:
    """Return the scores since a resume last changed the scoring, or None if there are none."""
    changes = run.json_lines(run.folder.changes.path)
    change = changes[-1] if changes else {}
    from_verdict = _scores_of_verdict(run, first_step=change.get("step", 0))
    if from_verdict:
        return from_verdict

    columns = read_metrics(run).columns
    tests = _means_by_step(columns, change, "eval_reward")
    validations = _means_by_step(columns, change, "validation_reward")
    # The test rows are scored again only at the end, so until then validation says more.
    if len(tests) < 2 <= len(validations):
        return _scores_of_logs(run, VALIDATION_ROWS, validations)
    if not tests:
        return None
    if scores_training_rows(columns):
        return _scores_of_logs(run, TRAINING_ROWS, tests)
    return _scores_of_logs(run, TEST_ROWS, tests)


def kept_step(run: StoredRun) -> int | None:
    """Return the step whose weights `model/` holds, or None if there is no model yet."""
    step = run.json_object(run.folder.model / MODEL_RECORD).get("step")
    if isinstance(step, int):
        return step
    return None


def _scores_of_verdict(run: StoredRun, first_step: int) -> Scores | None:
    verdict = run.json_object(run.folder.verdict_file)
    try:
        return Scores(
            scored_on=TRAINING_ROWS if verdict["are_training_rows"] else TEST_ROWS,
            before=stored_score(verdict["before"], first_step),
            after=stored_score(verdict["after"], verdict["step"]),
            gain=stored_score(verdict["gain"], verdict["step"]),
            rows=int(verdict["rows"]),
        )
    except DAMAGE:
        return None


def stored_score(stored: dict[str, Any], step: int) -> Score:
    """Return one of a verdict's figures. It raises one of `DAMAGE` for the wrong shape."""
    interval = None
    if stored["interval"]:
        low, high = stored["interval"]
        interval = (float(low), float(high))
    return Score(int(step), float(stored["mean"]), interval)


def _means_by_step(columns: Columns, change: dict[str, Any], key: str) -> dict[int, float]:
    means = {}
    if change:
        columns = between(columns, change["step"] + 1, None)
        if change.get(key) is not None:
            # This is the score of the resumed weights, measured in the new way.
            means[change["step"]] = float(change[key])
    curve = known_points(columns["step"], column_or_nans(columns, key))
    for step, mean in zip(curve.x, curve.y, strict=True):
        means[int(step)] = float(mean)
    return means


def _scores_of_logs(run: StoredRun, scored_on: str, means: dict[int, float]) -> Scores:
    first_step = min(means)
    before_rows = _row_rewards(run, scored_on, first_step, means[first_step])
    before = _score(first_step, means[first_step], before_rows)
    if len(means) == 1:
        return Scores(scored_on, before, rows=_row_count(before_rows))

    step = _step_to_judge_by(run, means)
    after_rows = _row_rewards(run, scored_on, step, means[step])
    after = _score(step, means[step], after_rows)
    gain = Score(step, after.mean - before.mean)
    if after_rows and _set_sizes(before_rows) == _set_sizes(after_rows):
        gain = Score(step, *paired_estimate(differences(before_rows, after_rows)))
    return Scores(scored_on, before, after, gain, _row_count(after_rows))


def _step_to_judge_by(run: StoredRun, means: dict[int, float]) -> int:
    """Return the step of an ended run's model if that was scored, and otherwise the latest."""
    kept = kept_step(run)
    has_ended = run.summary()["state"] not in ("running", "silent")
    if has_ended and kept in means and kept != min(means):
        return kept
    return max(means)


def _score(step: int, mean: float, rows: RewardsBySet) -> Score:
    if not rows:
        return Score(step, mean)
    return Score(step, mean, estimate(rows).interval)


def _set_sizes(rows: RewardsBySet) -> dict[str, int]:
    return {name: len(rewards) for name, rewards in rows.items()}


def _row_count(rows: RewardsBySet) -> int | None:
    return sum(_set_sizes(rows).values()) or None


def _row_rewards(run: StoredRun, scored_on: str, step: int, logged_mean: float) -> RewardsBySet:
    """Return the rows' rewards that make up a logged mean, or nothing if some are not stored."""
    by_set = _logged_row_rewards(run, step)
    if not by_set:
        by_set = _episode_rewards(run, step)

    evaluation = between(read_metrics(run).columns, step, step)
    counted = {}
    for name, rewards in by_set.items():
        is_validation = name == VALIDATION
        if is_validation != (scored_on == VALIDATION_ROWS):
            continue
        # A set of training rows counts only if there is no other.
        has_trained_rows = column_or_zeros(evaluation, f"eval/{name}/trained_rows").any()
        if scored_on == TRAINING_ROWS or not has_trained_rows:
            counted[name] = rewards

    if counted and math.isclose(estimate(counted).mean, logged_mean, abs_tol=1e-9, rel_tol=1e-6):
        return counted
    return {}


def _logged_row_rewards(run: StoredRun, step: int) -> RewardsBySet:
    change_count = len(run.json_lines(run.folder.changes.path))
    by_set = {}
    for line in run.json_lines(run.folder.row_scores.path):
        is_wanted = line.get("step") == step and line.get(CHANGES) == change_count
        # A reward that was not finite is None here, and the rows then give no interval.
        if is_wanted and line["rewards"] and None not in line["rewards"]:
            by_set[line["split"]] = line["rewards"]
    return by_set


def _episode_rewards(run: StoredRun, step: int) -> RewardsBySet:
    """Return each row's mean reward from its episodes, since older runs logged no row scores."""
    query = (
        "SELECT split, row, reward FROM episodes "
        "WHERE step = ? AND split != ? AND reward IS NOT NULL ORDER BY split, row"
    )
    try:
        with open_database(run) as database:
            episodes = database.execute(query, (step, TRAIN)).fetchall()
    except Unreadable:
        return {}

    by_row = defaultdict(list)
    for split, row, reward in episodes:
        by_row[split, row].append(reward)
    by_set = defaultdict(list)
    for (split, _), rewards in by_row.items():
        by_set[split].append(fmean(rewards))
    return by_set
