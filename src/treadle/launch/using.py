"""The public functions `check`, `evaluate` and `load`. Each asks the fitting domain."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from treadle.config.files import StrPath
from treadle.domains.domain_type import models_to_compare
from treadle.domains.registry import domain_of_model, domain_of_recipe
from treadle.errors import UserError
from treadle.launch.first_checks import check_run_settings, refuse_a_run_within_a_run
from treadle.launch.recipes import load_recipes
from treadle.launch.studies.study import run_to_use
from treadle.runtime.groups import Metrics
from treadle.runtime.security.redaction import redact, redacting_errors
from treadle.tasks.settings import Function

# These are slow to import.
if TYPE_CHECKING:
    from treadle.control.policy import Policy
    from treadle.domains.language.prediction.model import LanguageModel


@redacting_errors()
def check(recipe: StrPath | None = None, **settings: Any) -> dict[str, Any]:
    """Try a recipe without training: its data, reward, prompt and memory, or its environment."""
    stages = load_recipes(recipe, settings)
    for stage in stages.values():
        check_run_settings(stage)
    *earlier_names, last_name = stages
    reports = redact(domain_of_recipe(stages[last_name]).check(stages))

    # The result is the last stage's report, which holds those of any earlier ones.
    report = reports[last_name]
    if earlier_names:
        report["stage"] = last_name
        report["stages"] = {name: reports[name] for name in earlier_names}
    return report


def rows_as_read(
    recipe: StrPath | None, settings: Mapping[str, Any]
) -> tuple[Sequence[Any], list[str]]:
    """Return the rows of the last stage that has data, and warnings about them."""
    stages = list(load_recipes(recipe, settings).values())
    with_data = [stage for stage in stages if getattr(stage, "data", None) is not None]
    last = with_data[-1] if with_data else stages[-1]
    return domain_of_recipe(last).read_rows(last)


@redacting_errors()
def evaluate(model: StrPath | Function | Sequence[StrPath | Function], **settings: Any) -> Metrics:
    """Score a model, an adapter or a run.

    A run supplies its own held-out data and reward, or its environment. A controller, as a function
    or `FILE.py:FUNCTION`, is scored in `env`.

    The result has `reward`, the mean over `rows` or `episodes`, and for a language model `pass@K`
    for several K. Each estimate has its 95% confidence interval under `intervals`. A language
    model's also has some `errors`, and with `against` its `comparison` with that earlier model.

    A list of models is compared with its first: two language models, or any number of policies and
    controllers, which each get an entry of `results`.

    With a log as `data`, or for a run that has only a log, each policy gets an entry of `estimates`
    instead, which compares it with the controller that made the log.
    """
    refuse_a_run_within_a_run()
    last: Any = model
    if isinstance(model, list | tuple):
        if not model or settings.get("against") is not None:
            raise UserError("Give a list of models with the baseline first, and no `against`.")
        *earlier, last = model
        if earlier:
            settings["against"] = earlier[0] if len(earlier) == 1 else earlier
    last = run_to_use(last)
    against = settings.get("against")
    if isinstance(against, list | tuple):
        settings["against"] = [run_to_use(earlier) for earlier in against]
    elif against is not None:
        settings["against"] = run_to_use(against)
    return domain_of_model(*models_to_compare(last, settings)).evaluate(last, settings)


@redacting_errors()
def load(run: StrPath, **settings: Any) -> "Policy | LanguageModel":
    """Return a model that a program can act or answer with.

    A control run gives its policy, on the CPU. An `encoder` from Python has to be given again. A
    language model takes the settings of `treadle predict`.
    """
    run = run_to_use(run)
    model: Policy | LanguageModel = domain_of_model(run).load(run, settings)
    return model
