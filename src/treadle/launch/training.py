"""`train` and `resume`."""

import re
import shlex
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from treadle.cluster.settings import ClusterSettings
from treadle.errors import RunFailed, UserError, did_you_mean, require
from treadle.launch.inputs import Examples, checked_inputs, data_by_split, model_name
from treadle.launch.recipe import TrainRecipe
from treadle.launch.recipe_file import StrPath, load_recipe, recipe_text
from treadle.launch.run import Run
from treadle.launch.run_folder import choose_folder, refuse_if_used, store_recipe
from treadle.launch.terminal import Terminal
from treadle.launch.text import count
from treadle.lm import reporting
from treadle.lm.episodes import codec
from treadle.runtime.folder import RunFolder
from treadle.runtime.groups import TRAIN, Metrics
from treadle.runtime.settings import RunSettings
from treadle.runtime.signals import StopRequest
from treadle.runtime.trackers import TRACKERS
from treadle.tasks.scoring import UserCode

OnStep = Callable[[Metrics], object]


def train(recipe: StrPath | None = None, *, on_step: OnStep | None = None, **settings: Any) -> Run:
    """Train a model from rewards. Keyword arguments are settings, and override the recipe file's.

    `on_step` gets each training step's metrics, and ends the run early by returning true. Ctrl-C and SIGTERM save a
    checkpoint and raise `Interrupted`.
    """
    resolved = load_recipe(recipe, settings)
    folder = choose_folder(resolved)
    check_run_settings(resolved)
    with checked_inputs(resolved, data_by_split(resolved)) as (examples, code), Terminal() as terminal:
        try:
            with folder.explaining_a_full_disk():
                _run(resolved, folder, examples, code, terminal, on_step)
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


def check_run_settings(recipe: TrainRecipe) -> None:
    for tracker in recipe.log_to:
        require(tracker, f"log_to {tracker}")
    recipe.check_scale()
    if recipe.inline and recipe.worker_range[1]:
        raise UserError("inline runs your code in this process, and workers are other processes. Keep one of the two.")
    if recipe.on_ray and ":" in recipe.device:
        raise UserError("Ray deals the GPUs out. Use --device auto, and choose among them with CUDA_VISIBLE_DEVICES.")
    if recipe.steps and recipe.epochs:
        raise UserError("Both steps and epochs are set. Keep one of them.")
    if recipe.eval_data is None and (recipe.eval_every or recipe.keep_best):
        raise UserError(f"{'eval_every' if recipe.eval_every else 'keep_best'} needs held-out rows. Set --eval-data.")
    figures = "|".join(reporting.QUALITY_FIGURES)
    if recipe.keep_best and not re.fullmatch(f"eval(_|/.+/)({figures})(/[^:]+)?(:min|:max)?", recipe.keep_best):
        known = [f"eval_{name}" for name in reporting.QUALITY_FIGURES]
        raise UserError(
            f"keep_best cannot be '{recipe.keep_best}'.{did_you_mean(recipe.keep_best, known)} "
            "It takes a held-out figure, such as eval_reward or eval_reward/NAME."
        )
    recipe_text({"options": recipe.reward_options, "template": recipe.chat_template_kwargs}, {})  # can they be stored?


def _run(
    recipe: TrainRecipe,
    folder: RunFolder,
    examples: Examples,
    code: UserCode,
    terminal: Terminal,
    on_step: OnStep | None,
) -> None:
    model_name(recipe.model)
    if (most := recipe.worker_range[1]) > (at_once := (recipe.staleness + 1) * recipe.prompts_per_step):
        terminal.warn(
            f"At most {count(at_once, 'row')} can be sampled at once, so some of the {most} workers will starve. "
            "Raise staleness or prompts_per_step, or use fewer workers."
        )
    if recipe.on_ray:
        terminal.say(f"{'Joining' if recipe.joins else 'Starting'} Ray, and loading the model in each process.")
    elif recipe.cluster != ClusterSettings():
        terminal.warn("[cluster] has no effect without --workers, --learners or --ray, so all runs in this process.")
    terminal.show_activity("loading the model")
    from treadle.launch.parts import in_this_process  # slow, so it comes after the checks that need no model
    from treadle.launch.wiring import describe, diagnoses_for
    from treadle.runtime.training import Reporter, Training

    rows = len(examples[TRAIN])
    total_steps, _ = recipe.length(rows, recipe.prompts_per_step)
    with ExitStack() as stack:
        if recipe.on_ray:
            from treadle.launch.on_ray import on_ray

            _claim(folder, recipe, stack)  # the ranks meet in it
            parts = on_ray(recipe, folder, examples, code, terminal.warn, stack)
        else:
            parts = in_this_process(recipe, examples, code, terminal.warn, stack)
            _claim(folder, recipe, stack)
        policy, facts = parts.policy, parts.facts
        assert policy.learning
        stop = stack.enter_context(StopRequest(terminal.show_stopping))
        diagnoses = diagnoses_for(policy, facts, examples, code, terminal.warn, recipe.prompts_per_step, total_steps)
        loop = parts.loop(recipe, rows, terminal.show_activity, diagnoses.hear_group, stop.check)
        eval_sets = {name: len(held_out) for name, held_out in examples.items() if name != TRAIN}
        reporter = Reporter(reporting.figures, reporting.records, diagnoses.hear_step, diagnoses.hear_end, codec())
        training = Training(recipe.part(RunSettings), total_steps, loop, folder, eval_sets, reporter, terminal, on_step)
        training.restore()
        if folder.is_run() and not folder.checkpoints.latest():
            terminal.say("The run was killed before its first checkpoint, so it starts again.")
        stored = {"hardware": str(facts.hardware), "tree_attention": facts.tree}
        resolved = recipe.model_copy(update={"lr": policy.learning.lr})
        config = store_recipe(folder, resolved, examples, stored, terminal.warn)
        training.rewind()
        terminal.copy_warnings(lambda message: folder.warnings.append({"step": loop.version, "message": message}))
        what = [describe(policy, facts), parts.elsewhere, f"{count(rows, 'row')}, into {folder.path}"]
        terminal.start("; ".join(filter(None, what)), loop.version, total_steps)
        training.trackers = [
            stack.enter_context(closing(TRACKERS[name](folder.path, config))) for name in recipe.log_to
        ]
        training.run()


def _claim(folder: RunFolder, recipe: TrainRecipe, stack: ExitStack) -> None:
    stack.enter_context(folder.claim())
    refuse_if_used(folder, recipe)  # again, now that no other run can come between
