"""Trains one run: each of its stages in turn, into one run folder."""

import shlex
from collections.abc import Callable, Mapping
from pathlib import Path

from treadle.config.paths import functions_in
from treadle.config.recipe import Recipe
from treadle.console.terminal import Terminal
from treadle.domains.domain_type import stages_after
from treadle.domains.registry import domain_of_recipe
from treadle.errors import RunFailed
from treadle.launch.first_checks import check_run_settings
from treadle.launch.run import Run
from treadle.launch.stages import each_stage
from treadle.provenance.run_folder import choose_folder
from treadle.runtime.groups import Metrics
from treadle.runtime.storage.folder import RunFolder
from treadle.tasks.pinning import pinned, sources_of

OnStep = Callable[[Metrics], object]


def train_run(stages: Mapping[str, Recipe], on_step: OnStep | None = None) -> Run:
    """Check the stages' settings, and train them. A recipe without stages is a single stage."""
    folder = choose_folder(next(iter(stages.values())))
    functions = []
    for stage in stages.values():
        check_run_settings(stage)
        functions += functions_in(dict(stage))
    # The run keeps to the user's code as it is now, also if its files are edited meanwhile.
    with pinned(sources_of(functions)):
        return _train_stages(stages, folder, on_step)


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
