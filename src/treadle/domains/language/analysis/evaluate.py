"""Scores one or two models, and gathers all that `treadle eval` reports."""

import gc
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from treadle.algorithms.classification import label_key
from treadle.config.files import StrPath, read_recipe
from treadle.config.recipe import AnalysisSettings, EvalRecipe, ProviderSettings, is_control
from treadle.config.validation import validate
from treadle.console.terminal import Terminal
from treadle.console.text import excerpt
from treadle.domains.language.analysis.breakdown import breakdown, refuse_missing_columns
from treadle.domains.language.analysis.comparison import (
    comparison,
    on_common_rows,
    plan_second,
)
from treadle.domains.language.analysis.errors import (
    label_figures,
    replies_without_label,
    wrong_rows,
)
from treadle.domains.language.analysis.rows_file import write_rows
from treadle.domains.language.evaluation import plan_evaluation, run_named
from treadle.domains.language.model_names import model_name
from treadle.domains.language.scored_rows import ScoredRows
from treadle.domains.language.scoring import score_rows
from treadle.domains.language.usage import usage_of
from treadle.domains.stored_evaluations import EvaluationKeeper
from treadle.errors import UserError
from treadle.runtime.groups import Metrics
from treadle.runtime.settings import as_list, omit, pick, user_path
from treadle.tasks.data.examples import Example
from treadle.tasks.data.files import abridged
from treadle.tasks.data.load import data_names
from treadle.tasks.data.writing import RowWriter

NOT_OF_THE_SCORE = ("data", "encoding", "device", "device_memory", "inline", "processes")
SETTING_WIDTH = 40  # characters

CheckRows = Callable[[Sequence[Example]], None]


def evaluate_model(model: StrPath, settings: Mapping[str, Any]) -> Metrics:
    """Score a model, an adapter or a run, and say where it is wrong."""
    analysis = validate(AnalysisSettings, pick(settings, AnalysisSettings.model_fields))
    settings = omit(settings, AnalysisSettings.model_fields)
    writer = None
    if analysis.out:
        writer = RowWriter(user_path(analysis.out))
    check_rows = partial(_check_rows, analysis, writer)

    keeper = EvaluationKeeper(model)

    before = None
    if analysis.against:
        rows, before = _score_both(model, analysis.against, settings, check_rows)
    else:
        rows = score_rows(*plan_evaluation(model, settings), check_rows)

    result = rows.summary() | _analyse(rows, before, analysis)
    if before is not None:
        result["comparison"] |= {"model": os.fspath(model), "against": analysis.against}
    if not rows.recipe.base_url:
        episodes = (episode._asdict() for row in rows.episodes for episode in row)
        keeper.keep(result, episodes, _scored_on(rows.recipe, settings))
    if writer:
        try:
            write_rows(writer, rows, before)
        except (UserError, OSError):
            Terminal().say(f"The reward was {result['reward']:.3f}, but the rows were not written.")
            raise
        for notice in writer.notices:
            Terminal().warn(notice)
        result["out"] = writer.path
    return result


def _check_rows(
    analysis: AnalysisSettings, writer: RowWriter | None, examples: Sequence[Example]
) -> None:
    refuse_missing_columns(examples, analysis.by)
    if writer:
        writer.inspect([example.row.as_written() for example in examples])
        writer.check_columns()


def _score_both(
    model: StrPath, against: str, settings: Mapping[str, Any], check_rows: CheckRows
) -> tuple[ScoredRows, ScoredRows]:
    """Return the scores of the model and of the earlier one, on the rows that they have in common.

    The first to be scored supplies the rows and the reward.
    """
    is_served = any(settings.get(key) for key in ProviderSettings.model_fields)
    brought = [_what_it_brings(name, settings.get("task")) for name in (against, model)]
    earlier_leads = not is_served and brought[0] > brought[1]
    first, second = (against, model) if earlier_leads else (model, against)
    # This refuses a model whose folder does not exist, before the other has been scored.
    model_name(os.fspath(second), several=True)

    first_rows = score_rows(*plan_evaluation(first, settings), check_rows)
    # The first model's weights are freed before the second's are loaded.
    gc.collect()
    second_rows = score_rows(*plan_second(second, first_rows.recipe, settings))
    if earlier_leads:
        return on_common_rows(second_rows, first_rows)
    return on_common_rows(first_rows, second_rows)


def _what_it_brings(model: StrPath, task: object) -> int:
    """Rank a model: a run brings rows and a reward, and a trained model at least its prompt."""
    run = run_named(model)
    if run is None:
        return int(usage_of(model) is not None)
    stored = read_recipe(run.recipe)
    if is_control(stored):
        raise UserError(f"{model} is a control run, and only language models can be compared.")
    has_the_task = isinstance(task, str) and task in stored.get("tasks", {})
    return 3 if has_the_task else 2


def _analyse(rows: ScoredRows, before: ScoredRows | None, analysis: AnalysisSettings) -> Metrics:
    result = wrong_rows(rows, analysis.show)
    usage = None if rows.recipe.base_url else usage_of(rows.recipe.model)
    trained_labels = usage.labels if usage else []
    labels = label_figures(rows, trained_labels)
    if labels:
        result["labels"] = labels
        _warn_of_unknown_labels(labels, trained_labels)
    if analysis.by:
        result["by"] = {column: breakdown(rows, column, before) for column in analysis.by}
    if before is not None:
        result["comparison"] = comparison(rows, before, analysis.show)
        if labels:
            labels_before = label_figures(before, [each["label"] for each in labels["classes"]])
            result["comparison"]["no_label_before"] = replies_without_label(labels_before)
    return result


def _warn_of_unknown_labels(report: Mapping[str, Any], trained_labels: Sequence[str]) -> None:
    known = set(map(label_key, trained_labels))
    unknown = [each["label"] for each in report["classes"] if label_key(each["label"]) not in known]
    if known and unknown:
        Terminal().warn(
            f"The rows have labels that the model was not trained on: {abridged(unknown)}."
        )


def _scored_on(recipe: EvalRecipe, given: Mapping[str, Any]) -> str:
    """Name the rows, and each given setting that may make the score another than the run's."""
    names = ", ".join(user_path(name).name for name in data_names(recipe.data))
    rows = names or "rows from Python"
    if recipe.test_rows_of:
        rows = f"the test rows of {names or 'its data'}"
    changes = []
    for key, value in omit(given, NOT_OF_THE_SCORE).items():
        text = ", ".join(map(_name_or_text, as_list(value)))
        changes.append(f"{key} {excerpt(text, SETTING_WIDTH)}")
    if not changes:
        return rows
    return f"{rows}, with {'; '.join(changes)}"


def _name_or_text(value: object) -> str:
    return str(getattr(value, "__name__", value))
