"""`check`, `evaluate`, `export` and `load`: each finds out which domain it is asked about, and imports only that."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from treadle.config.files import StrPath, load_recipes
from treadle.config.recipe import ControlRecipe, LanguageRecipe
from treadle.domains.control.finding import find_policy
from treadle.errors import UserError
from treadle.launch.conflicts import check_run_settings, refuse_a_run_within_a_run
from treadle.launch.stages import stages_after
from treadle.runtime.groups import Metrics
from treadle.runtime.redaction import redact, redacting_errors
from treadle.tasks.settings import Function

if TYPE_CHECKING:
    from treadle.control.policy import Policy


@redacting_errors()
def check(recipe: StrPath | None = None, **settings: Any) -> dict[str, Any]:
    """Try a recipe without training: its data, reward, prompt and memory, or its environment."""
    recipes = load_recipes(recipe, settings)
    for own in recipes.values():
        check_run_settings(own)
    if controls := {name: own for name, own in recipes.items() if isinstance(own, ControlRecipe)}:
        from treadle.domains.control.checking import check_control

        reports = check_control(controls)
    else:
        from treadle.domains.language.checking import check_language
        from treadle.domains.language.usage import for_checking

        stages = {name: own for name, own in recipes.items() if isinstance(own, LanguageRecipe)}
        stages = for_checking(stages)
        reports = {
            name: check_language(stage, stages_after(name, stages))
            for name, stage in stages.items()
        }
    reports = redact(reports)
    *earlier, last = reports
    return reports[last] | (
        {"stage": last, "stages": {name: reports[name] for name in earlier}} if earlier else {}
    )


def rows_as_read(
    recipe: StrPath | None, settings: Mapping[str, Any]
) -> tuple[Sequence[Any], list[str]]:
    """Return the rows of the last stage that has data, and warnings about them."""
    stages = list(load_recipes(recipe, settings).values())
    last = next((own for own in reversed(stages) if own.data is not None), stages[-1])
    if isinstance(last, ControlRecipe):
        from treadle.domains.control.checking import read_transitions

        return read_transitions(last), []
    from treadle.domains.language.checking import read_rows

    return read_rows(last)


@redacting_errors()
def evaluate(model: StrPath | Function, **settings: Any) -> Metrics:
    """Score a model, an adapter or a run. A run supplies its own held-out data and reward, or its environment.
    A controller, as a function or `FILE.py:FUNCTION`, is scored in `env`.

    The result has `reward`, the mean over `rows` or `episodes`, and for a language model `pass@K` for several K. Each
    estimate has its 95% confidence interval under `intervals`.
    """
    refuse_a_run_within_a_run()
    if callable(model) or re.search(r"\.py:\w+$", str(model)):
        from treadle.domains.control.evaluation import evaluate_controller

        return evaluate_controller(model if callable(model) else str(model), settings)
    if str(model).endswith(".onnx"):
        raise UserError(
            "Name the ONNX file's run, which acts alike, or a controller that calls it: FILE.py:FUNCTION."
        )
    if saved := find_policy(model):
        from treadle.domains.control.evaluation import evaluate_policy

        return evaluate_policy(saved, settings)
    from treadle.domains.language.evaluation import evaluate_model

    return evaluate_model(model, settings)


def export(
    model: StrPath,
    out: StrPath | None = None,
    *,
    adapter: bool = False,
    dtype: str = "float32",
    score: bool = True,
    encoder: Function | None = None,
) -> Path:
    """Write a control policy as ONNX, or a language model to a new folder: merged, or the adapter alone.

    If `dtype` rounds a run's weights, both models are scored on its held-out rows, unless `score` is false.
    """
    if saved := find_policy(model):
        if adapter or dtype != "float32":
            raise UserError(
                "adapter and dtype apply to language models, and this is a control policy. Remove them."
            )
        from treadle.domains.control.exporting import export_policy

        return export_policy(saved, out, encoder)
    if out is None or encoder:
        raise UserError(
            f"{model} is not a control run, so exporting it takes --out DIR, and no encoder."
        )
    from treadle.domains.language.exporting import export_model

    return export_model(model, out, adapter=adapter, dtype=dtype, score=score)


def load(run: StrPath, *, encoder: Function | None = None) -> "Policy":
    """A control run's policy, on the CPU. An `encoder` that was given in Python has to be given again."""
    if not (saved := find_policy(run)):
        raise UserError(
            f"{run} is not a control run or its model folder. A language model loads with transformers."
        )
    return saved.read(encoder).policy()
