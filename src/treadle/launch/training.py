"""The public functions `train` and `resume`."""

import shlex
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from treadle.config.files import StrPath, read_recipe
from treadle.config.paths import functions_in
from treadle.config.recipe import Recipe
from treadle.console.terminal import Terminal
from treadle.domains.domain_type import stages_after
from treadle.domains.registry import domain_of_recipe
from treadle.errors import RunFailed, UserError
from treadle.launch.first_checks import check_run_settings
from treadle.launch.recipes import load_recipes
from treadle.launch.run import Run
from treadle.launch.stages import each_stage
from treadle.provenance.run_folder import choose_folder
from treadle.runtime.groups import Metrics
from treadle.runtime.security.redaction import redacting_errors
from treadle.runtime.settings import user_path
from treadle.runtime.storage.folder import RunFolder
from treadle.tasks.pinning import pinned, sources_of

OnStep = Callable[[Metrics], object]


@redacting_errors()
def train(recipe: StrPath | None = None, *, on_step: OnStep | None = None, **settings: Any) -> Run:
    """Train a language model or a control policy.

    Keyword arguments are settings, and override the recipe file's. `on_step` gets each training
    step's metrics, and ends the run early by returning true. Ctrl-C, SIGTERM and a closed terminal
    save a checkpoint and raise `Interrupted`.
    """
    # A recipe without stages is a single stage with no name.
    stages = load_recipes(recipe, settings)
    folder = choose_folder(next(iter(stages.values())))
    functions = []
    for stage in stages.values():
        check_run_settings(stage)
        functions += functions_in(dict(stage))
    # The run keeps to the user's code as it is now, also if its files are edited meanwhile.
    with pinned(sources_of(functions)):
        return _train_stages(stages, folder, on_step)


def resume(path: StrPath, *, on_step: OnStep | None = None, **settings: Any) -> Run:
    """Go on from a run's last checkpoint. Functions from Python have to be given again."""
    folder = RunFolder(user_path(path))
    recipe = _stored_recipe(folder, path)
    if "out" in settings:
        raise UserError("A resumed run stays in its folder. Remove out, or copy the folder first.")
    # Only a language model that learned from live traffic has none of these.
    stored = read_recipe(recipe)
    has_inputs = any(stored.get(key) for key in ("data", "env", "stages", "tasks"))
    if "group_size" in stored and not has_inputs:
        raise UserError(f"{path} learned from live traffic. Give its treadle serve command again.")
    settings |= {"out": folder.path, "resume": True}
    return train(recipe, on_step=on_step, **settings)


def _stored_recipe(folder: RunFolder, given_path: StrPath) -> Path:
    """Return a run's recipe, or the plan of its stages if it has not reached the last."""
    if folder.is_run():
        return folder.recipe
    if folder.plan.exists():
        return folder.plan
    if folder.path.is_dir() and folder.is_empty():
        raise UserError(
            f"{given_path} is not a run folder: no run got started in it. Give the train command "
            "again."
        )
    raise UserError(
        f"{given_path} is not a run folder: it needs recipe.toml and metrics.jsonl. Check the path."
    )


def _train_stages(stages: Mapping[str, Recipe], folder: RunFolder, on_step: OnStep | None) -> Run:
    for name, recipe, stage_folder in each_stage(stages, folder):
        domain_type = domain_of_recipe(recipe)
        later_stages = stages_after(name, stages)
        with (
            Terminal() as terminal,
            domain_type.open(recipe, stage_folder, terminal.warn, later_stages) as domain,
        ):
            # This imports torch, which is slow. A mistake in the inputs is reported before that.
            from treadle.launch.running import run_domain

            if len(stages) > 1:
                terminal.say(_stage_heading(name, stages), "bold")
            try:
                is_complete = run_domain(domain, stage_folder, terminal, on_step)
            except (KeyboardInterrupt, RunFailed, OSError):
                _say_how_to_go_on(stage_folder, folder.path, terminal)
                raise
            if not is_complete:
                return Run(stage_folder.path)
    return Run(folder.path)


def _stage_heading(name: str, stages: Mapping[str, Recipe]) -> str:
    heading = f"Stage {list(stages).index(name) + 1} of {len(stages)}"
    # A stage without a name of its own is named by its number.
    if name.isdigit():
        return heading
    return f"{heading}: {name}"


def _say_how_to_go_on(folder: RunFolder, run: Path, terminal: Terminal) -> None:
    if not folder.checkpoints.latest():
        return
    saved = folder.steps_saved()
    logged = max((line["step"] for line in folder.metrics.read()), default=0)
    exported = folder.model_metrics().get("step", saved)
    message = f"The checkpoint of step {saved} is saved"
    if logged > saved:
        message += f", and the run goes back to it from step {logged}"
    message += "."
    if exported != saved:
        message += f" {folder.model} holds step {exported}, the best that was scored."
    elif folder.model_metrics():
        message += f" {folder.model} holds that step, and treadle eval can score it."
    terminal.say(f"{message} To go on: treadle resume {shlex.quote(str(run))}")
