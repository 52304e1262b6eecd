"""The public function `rollout`."""

import os
from typing import Any

from treadle.config.files import StrPath
from treadle.domains.language.rollouts.planning import plan_rollouts
from treadle.domains.language.rollouts.serving import serve_rollouts
from treadle.domains.language.rollouts.writing import write_rollouts
from treadle.errors import UserError
from treadle.launch.first_checks import refuse_a_run_within_a_run
from treadle.launch.recipes import load_recipes, with_rows_as_lists
from treadle.launch.studies.study import run_to_use
from treadle.runtime.security.redaction import redacting_errors
from treadle.runtime.settings import pick


@redacting_errors()
def rollout(source: StrPath | None = None, **settings: Any) -> dict[str, Any]:
    """Sample and score episodes on rows, and write them with their tokens to the file `out`.

    `source` is a model, a run or a recipe. A run or a recipe supplies the rows and the task, unless
    they are given. After a stop or a kill, the same call goes on where that was. The result has the
    `path`, the mean `reward` and the `pass_rate` with their `intervals`, and the `excluded`
    episodes by cause.

    With `serve`, clients send the rows over HTTP, until Ctrl-C or SIGTERM raises `Interrupted`.
    """
    refuse_a_run_within_a_run()
    model = settings.pop("model", None)
    written = {}
    if source is not None and os.fspath(source).endswith(".toml"):
        *_, last_stage = load_recipes(source, {}).values()
        written = pick(dict(last_stage), last_stage.model_fields_set)
    elif source is not None and model is not None:
        raise UserError(f"{source} is no recipe, so it is the model. Remove --model.")
    elif source is not None:
        model = source

    plan = plan_rollouts(
        run_to_use(model) if model else None, written, with_rows_as_lists(settings)
    )
    if plan.destination.serve:
        serve_rollouts(plan)
    return write_rollouts(plan)
