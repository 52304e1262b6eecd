"""What `treadle check` finds out about a language run: its rows, its rewards and its model."""

from collections.abc import Mapping, Sequence

from treadle.config.recipe import LanguageRecipe, imitates
from treadle.config.tasks import tasks_of
from treadle.domains.domain_type import Report, stages_after
from treadle.domains.language.inputs import Examples, checked_inputs
from treadle.domains.language.network import describe_verification
from treadle.domains.language.picking import PickedRecipe, with_picks, with_rows_as_list
from treadle.domains.language.run_length import run_length, stops_by_itself
from treadle.domains.language.trials import CodeTrial, describe_result, result_warnings
from treadle.domains.language.usage import following, usage_of, usage_of_run
from treadle.domains.run_settings import setting_warnings
from treadle.errors import UserError
from treadle.runtime.groups import TRAIN
from treadle.tasks.catalogues.table import with_catalogue_rows
from treadle.tasks.data.calls import calls_text
from treadle.tasks.data.examples import Example
from treadle.tasks.data.layouts import to_examples
from treadle.tasks.data.load import load_rows
from treadle.tasks.data.rows import Row
from treadle.tasks.messages import as_messages
from treadle.tasks.settings import DataSettings


def check_stages(stages: Mapping[str, LanguageRecipe]) -> dict[str, Report]:
    """Check each stage with the settings that it will pick, or get from the stage before."""
    picked = {}
    earlier = None
    for name, recipe in stages.items():
        stage = with_picks(recipe, earlier or usage_of(recipe.model))
        stage.recipe = following(stage.recipe, earlier)
        earlier = usage_of_run(stage.recipe)
        picked[name] = stage
    recipes = {name: stage.recipe for name, stage in picked.items()}
    return {name: _check_stage(picked[name], stages_after(name, recipes)) for name in stages}


def _check_stage(
    picked: PickedRecipe[LanguageRecipe], later_stages: Sequence[LanguageRecipe]
) -> Report:
    """Read the data and try each task's reward. If a model is named, plan it too."""
    recipe = picked.recipe
    warnings = [*picked.warnings, *setting_warnings(recipe, recipe.prompts_per_step, sticky=False)]
    has_model = bool(recipe.model or recipe.policies)
    with checked_inputs(recipe, later_stages=later_stages) as (examples, code):
        warnings += examples.notices
        picked.add_length_limit(examples)
        recipe = picked.recipe
        if has_model:
            # This imports torch, which is slow.
            from treadle.domains.language.methods import checked_methods

            checked_methods(recipe, examples, code)
        trial = CodeTrial(code, recipe.max_calls)
        tried_rows = _first_scored_rows(recipe, examples)
        rewards = _try_rewards(trial, tried_rows, warnings)

    first = examples[TRAIN][0]
    report: Report = {
        "rows": {split: len(rows) for split, rows in examples.items()},
        "columns": list(first.row),
        "picked": picked.values,
        "unused_columns": picked.unused_columns,
        "answer": None,
        "steps": run_length(recipe, examples).steps,
        "may_stop_sooner": stops_by_itself(recipe, examples),
        "holdout": examples.about_holdout,
        "rewards": rewards,
        "warnings": warnings,
    }
    if len(tried_rows) == 1 and tried_rows[0].answer is not None:
        report["answer"] = tried_rows[0].answer
        report["answer_text"] = tried_rows[0].reference_text()
    if imitates(recipe):
        report["taught"] = _replies_as_written(first)
    if recipe.listen:
        report["remote_workers"] = describe_verification(recipe)
    if has_model:
        from treadle.domains.language.model_report import model_report

        report |= model_report(recipe, examples, trial, warnings)
    return report


def _first_scored_rows(recipe: LanguageRecipe, examples: Examples) -> list[Example]:
    """Return each task's first row. In supervised learning, rewards see only held-out rows."""
    splits = [TRAIN]
    if imitates(recipe):
        splits = [split for split in examples if split != TRAIN]
    task_count = len(tasks_of(recipe))
    first_rows: dict[str, Example] = {}
    for split in splits:
        for example in examples[split]:
            first_rows.setdefault(example.task, example)
            if len(first_rows) == task_count:
                return list(first_rows.values())
    return list(first_rows.values())


def _try_rewards(trial: CodeTrial, rows: Sequence[Example], warnings: list[str]) -> Report:
    """Return what each fixed reply scores on each row, and add to `warnings` what looks wrong."""
    rewards = {}
    for example in rows:
        prefix = f"{example.task}: " if example.task else ""
        results = trial.results(example)
        for reply_name, result in results.items():
            rewards[prefix + reply_name] = describe_result(result)
        warnings += [prefix + text for text in result_warnings(results, example.place)]
        warnings += [prefix + text for text in trial.unused_columns(example)]
    return rewards


def _replies_as_written(example: Example) -> list[str]:
    """Return the replies that a transcript teaches, as far as they are known without a model."""
    texts = []
    for place in example.learned_indices():
        reply = as_messages(example.prompt)[place]
        calls = calls_text(call["function"] for call in reply.get("tool_calls", ()))
        parts = [reply.get("reasoning_content"), reply["content"], calls]
        texts.append("\n".join(part for part in parts if part))
    return texts


def read_rows(recipe: LanguageRecipe) -> tuple[list[Row], list[str]]:
    """Return the training rows as they were read, and warnings about them."""
    recipe = with_rows_as_list(recipe)
    settings = recipe.part(DataSettings)
    rows = load_rows(with_catalogue_rows(recipe.data, recipe, held_out=False), settings)
    warnings = list(rows.notices)
    if not (recipe.task or recipe.command or imitates(recipe)):
        try:
            settings = with_picks(recipe).recipe.part(DataSettings)
            # Each row is checked as it is read.
            for _ in to_examples(load_rows(recipe.data, settings), settings):
                pass
        except UserError as error:
            warnings.append(f"as they are, only a task could train on these rows. {error}")
    return [row for _, row in rows], warnings
