"""`train` and `resume`."""

import shlex
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from treadle.config.files import StrPath, load_recipes, read_recipe
from treadle.config.paths import functions_in
from treadle.config.recipe import ControlRecipe, LanguageRecipe, Recipe
from treadle.console.terminal import ENDLESS, Terminal
from treadle.console.text import count
from treadle.domains.language.inputs import checked_inputs
from treadle.domains.language.policies import local_models
from treadle.domains.language.shared_prompting import with_shared_prompting
from treadle.domains.language.usage import for_training
from treadle.errors import RunFailed, UserError
from treadle.launch.conflicts import check_run_settings, scale_warnings
from treadle.launch.run import Run
from treadle.launch.stages import each_stage, stages_after
from treadle.lm.model.pins import pinning_models
from treadle.provenance.named_files import FileWatch
from treadle.provenance.resuming import (
    is_complete_without_checkpoints,
    refuse_changes,
    refuse_to_start_again,
)
from treadle.provenance.run_folder import choose_folder, refuse_if_used
from treadle.runtime.folder import RunFolder
from treadle.runtime.groups import Group, Metrics
from treadle.runtime.redaction import redacting_errors
from treadle.runtime.settings import RunSettings, user_path
from treadle.runtime.signals import StopRequest
from treadle.runtime.trackers import TRACKERS
from treadle.tasks.pinning import pinned, sources_of

if TYPE_CHECKING:
    from treadle.domains.base import Job
    from treadle.domains.language.domain import LanguageJob
    from treadle.launch.placement.in_process import Parts

OnStep = Callable[[Metrics], object]


@redacting_errors()
def train(recipe: StrPath | None = None, *, on_step: OnStep | None = None, **settings: Any) -> Run:
    """Train a language model or a control policy. Keyword arguments are settings, and override the recipe file's.

    `on_step` gets each training step's metrics, and ends the run early by returning true. Ctrl-C, SIGTERM and a closed
    terminal save a checkpoint and raise `Interrupted`.
    """
    recipes = load_recipes(recipe, settings)
    folder = choose_folder(next(iter(recipes.values())))
    for own in recipes.values():
        check_run_settings(own)
    functions = [function for stage in recipes.values() for function in functions_in(dict(stage))]
    with pinned(sources_of(functions)):
        return _train_stages(recipes, folder, on_step)


def _train_stages(recipes: Mapping[str, Recipe], folder: RunFolder, on_step: OnStep | None) -> Run:
    first, *later = recipes.values()
    for name, own, home in each_stage(recipes, folder) if later else [("", first, folder)]:
        with (
            Terminal() as terminal,
            _job(own, home, terminal.warn, stages_after(name, recipes)) as job,
        ):
            if name:
                terminal.say(
                    f"Stage {list(recipes).index(name) + 1} of {len(recipes)}{'' if name.isdigit() else f': {name}'}",
                    "bold",
                )
            try:
                if not run_job(job, home, terminal, on_step):
                    return Run(home.path)
            except (KeyboardInterrupt, RunFailed, OSError):
                _say_how_to_go_on(home, folder.path, terminal)
                raise
    return Run(folder.path)


def resume(path: StrPath, *, on_step: OnStep | None = None, **settings: Any) -> Run:
    """Go on from a run's last checkpoint. Functions that were given in Python have to be given again."""
    folder = RunFolder(user_path(path))
    recipe = folder.plan if folder.plan.exists() and not folder.is_run() else folder.recipe
    if recipe == folder.recipe and folder.path.is_dir() and folder.is_empty():
        raise UserError(
            f"{path} is not a run folder: no run got started in it. Give the train command again."
        )
    if recipe == folder.recipe and not folder.is_run():
        raise UserError(
            f"{path} is not a run folder: it needs recipe.toml and metrics.jsonl. Check the path."
        )
    if "out" in settings:
        raise UserError("A resumed run stays in its folder. Remove out, or copy the folder first.")
    if not any(map(read_recipe(recipe).get, ("data", "env", "stages", "tasks"))):
        raise UserError(f"{path} learned from live traffic. Give its treadle serve command again.")
    return train(recipe, on_step=on_step, **settings | {"out": folder.path, "resume": True})


def _say_how_to_go_on(folder: RunFolder, run: Path, terminal: Terminal) -> None:
    if folder.checkpoints.latest():
        saved, logged = (
            folder.steps_saved(),
            max((line["step"] for line in folder.metrics.read()), default=0),
        )
        lost = f", and the run goes back to it from step {logged}" if logged > saved else ""
        command = f"treadle resume {shlex.quote(str(run))}"
        exported = folder.exported().get("step", saved)
        best = (
            f" {folder.model} holds step {exported}, the best that was scored."
            if exported != saved
            else ""
        )
        terminal.say(f"The checkpoint of step {saved} is saved{lost}.{best} To go on: {command}")


@contextmanager
def _job(
    recipe: Recipe, folder: RunFolder, warn: Callable[[str], None], later_stages: list[Recipe]
) -> Iterator["Job"]:
    """Each domain's imports are slow, so they come after the checks that need none of them."""
    if isinstance(recipe, ControlRecipe):
        from treadle.domains.control.inputs import checked_control

        inputs = checked_control(recipe, {}, has_weights=bool(folder.checkpoints.latest()))
        from treadle.domains.control.domain import ControlJob

        saved = folder.steps_saved()
        yield ControlJob(
            inputs, next((m for m in folder.metrics.read() if m["step"] == saved), {}), warn
        )
    else:
        with pinning_models(folder.model_revisions()):
            recipe = for_training(recipe, folder, warn)
            with checked_inputs(recipe, later_stages=later_stages) as (examples, code):
                for notice in examples.notices:
                    warn(notice)
                local_models(recipe)
                recipe = with_shared_prompting(recipe, examples, folder)
                from treadle.domains.language.domain import LanguageJob

                yield LanguageJob(recipe, examples, code)


def run_job(job: "Job", folder: RunFolder, terminal: Terminal, on_step: OnStep | None) -> bool:
    """False if `on_step` ended it."""
    from treadle.runtime.training import Training

    recipe = job.recipe
    if is_complete_without_checkpoints(folder, job.total_steps):
        terminal.say(
            f"{folder.path} has finished, and is left as it is. Without a checkpoint it cannot train further."
        )
        return True
    refuse_to_start_again(folder)
    terminal.show_activity("loading the model")
    refuse_changes(folder, recipe, job.fixed)
    with folder.explaining_a_full_disk(), ExitStack() as stack:
        parts = _parts(job, folder, terminal, stack)
        stop = stack.enter_context(StopRequest(terminal.show_stopping))
        reporter = job.reporter(parts.facts, terminal.warn)
        watch = FileWatch(dict(recipe), terminal.warn, are_copied=recipe.joins)

        def on_group(group: Group) -> None:
            watch.check()
            reporter.diagnose_group(group)

        loop = parts.loop(job, terminal.show_activity, on_group, stop.check)
        settings = recipe.part(RunSettings)
        training = Training(
            settings, job.total_steps, loop, folder, job.eval_sets, reporter, terminal, on_step
        )
        training.restore()
        if folder.is_run() and not folder.checkpoints.latest():
            terminal.say("The run was killed before its first checkpoint, so it starts again.")
        config = job.store(folder, parts.facts, terminal.warn)
        training.rewind()
        folder.keep_private()
        terminal.copy_warnings(
            lambda message: folder.warnings.append({"step": loop.version, "message": message})
        )
        what = f"{job.describe(parts.facts)}{_layout(recipe)}; into {folder.path}"
        terminal.start(
            what,
            loop.version,
            job.total_steps,
            "--env-steps" if "env_steps" in config else "--steps",
        )
        next_step = loop.version + 1 if loop.version else 0
        training.trackers = [
            stack.enter_context(closing(TRACKERS[name](folder.path, config, next_step)))
            for name in recipe.log_to
        ]
        with folder.telling_its_status(None if job.total_steps == ENDLESS else job.total_steps):
            training.run()
    return not training.was_ended


def _parts(job: "Job", folder: RunFolder, terminal: Terminal, stack: ExitStack) -> "Parts":
    from treadle.launch.placement.in_process import in_this_process

    recipe = job.recipe
    for warning in scale_warnings(recipe, job.groups_per_step):
        terminal.warn(warning)
    if recipe.on_ray:
        terminal.say(
            f"{'Joining' if recipe.joins else 'Starting'} Ray, and loading the model in each process."
        )
    if (
        isinstance(recipe, LanguageRecipe)
        and recipe.has_server
        and (recipe.worker_range[1] or not recipe.listen)
    ):
        terminal.say(f"Starting {recipe.engine}, which can take minutes.")
    if isinstance(recipe, LanguageRecipe) and (recipe.peers or recipe.share_at):
        from treadle.remote.swarm import Exchange

        cast("LanguageJob", job).join_swarm(
            stack.enter_context(closing(Exchange(recipe, terminal.warn)))
        )
    if recipe.on_ray:
        _claim(folder, recipe, stack)  # first, because the ranks meet in it
    if isinstance(recipe, LanguageRecipe) and recipe.listen:
        from treadle.launch.placement.remote_workers import listening

        parts = listening(cast("LanguageJob", job), folder, terminal, stack)
    elif recipe.on_ray:
        from treadle.launch.placement.on_ray import on_ray

        parts = on_ray(job, folder, terminal.warn, stack)
    else:
        parts = in_this_process(job, terminal.warn, stack)
    if not recipe.on_ray:
        _claim(folder, recipe, stack)
    return parts


def _layout(recipe: Recipe) -> str:
    least, most = recipe.worker_range
    workers = (
        f"{least} to {most} workers"
        if most > least
        else count(most, "worker")
        if most
        else "sampling here"
    )
    if isinstance(recipe, LanguageRecipe) and recipe.listen and not most:
        workers = "no workers"
    return f"; {count(recipe.ranks, 'learner rank')} and {workers} on Ray" if recipe.on_ray else ""


def _claim(folder: RunFolder, recipe: Recipe, stack: ExitStack) -> None:
    stack.enter_context(folder.claim())
    refuse_if_used(folder, recipe)  # again, now that no other run can come between
    refuse_to_start_again(folder)
    folder.make_private()
