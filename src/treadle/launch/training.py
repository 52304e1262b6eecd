"""`train` and `resume`."""

import shlex
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from treadle.errors import RunFailed, UserError
from treadle.launch.conflicts import check_run_settings, scale_warnings
from treadle.launch.language.inputs import checked_inputs, data_by_split, model_name
from treadle.launch.recipe import ControlRecipe, Recipe
from treadle.launch.recipe_file import StrPath, load_recipe
from treadle.launch.run import Run
from treadle.launch.run_folder import choose_folder, refuse_changes, refuse_if_used
from treadle.launch.terminal import Terminal
from treadle.launch.text import count
from treadle.runtime.folder import RunFolder
from treadle.runtime.groups import Metrics
from treadle.runtime.settings import RunSettings
from treadle.runtime.signals import StopRequest
from treadle.runtime.trackers import TRACKERS

if TYPE_CHECKING:
    from treadle.launch.job import Job
    from treadle.launch.parts import Parts

OnStep = Callable[[Metrics], object]


def train(recipe: StrPath | None = None, *, on_step: OnStep | None = None, **settings: Any) -> Run:
    """Train a language model or a control policy. Keyword arguments are settings, and override the recipe file's.

    `on_step` gets each training step's metrics, and ends the run early by returning true. Ctrl-C and SIGTERM save a
    checkpoint and raise `Interrupted`.
    """
    resolved = load_recipe(recipe, settings)
    folder = choose_folder(resolved)
    check_run_settings(resolved)
    with Terminal() as terminal, _job(resolved, folder, terminal.warn) as job:
        terminal.show_activity("loading the model")
        try:
            with folder.explaining_a_full_disk():
                _run(job, folder, terminal, on_step)
        except (KeyboardInterrupt, RunFailed, OSError):
            _say_how_to_go_on(folder, terminal)
            raise
    return Run(folder.path)


def resume(path: StrPath, *, on_step: OnStep | None = None, **settings: Any) -> Run:
    """Go on from a run's last checkpoint. Functions that were given in Python have to be given again."""
    folder = RunFolder(Path(path))
    if folder.path.is_dir() and folder.is_empty():
        raise UserError(f"{path} is not a run folder: no run got started in it. Give the train command again.")
    if not folder.is_run():
        raise UserError(f"{path} is not a run folder: it needs recipe.toml and metrics.jsonl. Check the path.")
    if "out" in settings:
        raise UserError("A resumed run stays in its folder. Remove out, or copy the folder first.")
    return train(folder.recipe, on_step=on_step, **settings | {"out": folder.path, "resume": True})


def _say_how_to_go_on(folder: RunFolder, terminal: Terminal) -> None:
    if folder.checkpoints.latest():
        saved, logged = folder.steps_saved(), max((line["step"] for line in folder.metrics.read()), default=0)
        lost = f", and the run goes back to it from step {logged}" if logged > saved else ""
        command = f"treadle resume {shlex.quote(str(folder.path))}"
        terminal.say(f"The checkpoint of step {saved} is saved{lost}. To go on: {command}")


@contextmanager
def _job(recipe: Recipe, folder: RunFolder, warn: Callable[[str], None]) -> Iterator["Job"]:
    """Each domain's imports are slow, so they come after the checks that need none of them."""
    if isinstance(recipe, ControlRecipe):
        from treadle.launch.control.inputs import checked_environments

        environments = checked_environments(recipe)
        from treadle.launch.control.job import ControlJob

        saved = folder.steps_saved()
        yield ControlJob(environments, next((m for m in folder.metrics.read() if m["step"] == saved), {}), warn)
    else:
        with checked_inputs(recipe, data_by_split(recipe)) as (examples, code):
            model_name(recipe.model)
            from treadle.launch.language.job import LanguageJob

            yield LanguageJob(recipe, examples, code)


def _run(job: "Job", folder: RunFolder, terminal: Terminal, on_step: OnStep | None) -> None:
    from treadle.runtime.training import Training

    recipe = job.recipe
    refuse_changes(folder, recipe, job.fixed)
    with ExitStack() as stack:
        parts = _parts(job, folder, terminal, stack)
        stop = stack.enter_context(StopRequest(terminal.show_stopping))
        reporter = job.reporter(parts.facts, terminal.warn)
        loop = parts.loop(job, terminal.show_activity, reporter.diagnose_group, stop.check)
        settings = recipe.part(RunSettings)
        training = Training(settings, job.total_steps, loop, folder, job.eval_sets, reporter, terminal, on_step)
        training.restore()
        if folder.is_run() and not folder.checkpoints.latest():
            terminal.say("The run was killed before its first checkpoint, so it starts again.")
        config = job.store(folder, parts.facts, terminal.warn)
        training.rewind()
        terminal.copy_warnings(lambda message: folder.warnings.append({"step": loop.version, "message": message}))
        what = f"{job.describe(parts.facts)}{_layout(recipe)}; into {folder.path}"
        terminal.start(what, loop.version, job.total_steps, "--env-steps" if "env_steps" in config else "--steps")
        training.trackers = [
            stack.enter_context(closing(TRACKERS[name](folder.path, config))) for name in recipe.log_to
        ]
        training.run()


def _parts(job: "Job", folder: RunFolder, terminal: Terminal, stack: ExitStack) -> "Parts":
    from treadle.launch.parts import in_this_process

    recipe = job.recipe
    for warning in scale_warnings(recipe, job.groups_per_step):
        terminal.warn(warning)
    if not recipe.on_ray:
        parts = in_this_process(job, terminal.warn, stack)
        _claim(folder, recipe, stack)
        return parts
    terminal.say(f"{'Joining' if recipe.joins else 'Starting'} Ray, and loading the model in each process.")
    from treadle.launch.on_ray import on_ray

    _claim(folder, recipe, stack)  # first, because the ranks meet in it
    return on_ray(job, folder, terminal.warn, stack)


def _layout(recipe: Recipe) -> str:
    least, most = recipe.worker_range
    workers = f"{least} to {most} workers" if most > least else count(most, "worker") if most else "sampling here"
    return f"; {count(recipe.ranks, 'learner rank')} and {workers} on Ray" if recipe.on_ray else ""


def _claim(folder: RunFolder, recipe: Recipe, stack: ExitStack) -> None:
    stack.enter_context(folder.claim())
    refuse_if_used(folder, recipe)  # again, now that no other run can come between
