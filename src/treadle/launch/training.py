"""`train` and `resume`."""

import re
import shlex
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from treadle.errors import RunFailed, UserError, did_you_mean, require
from treadle.launch.inputs import Examples, checked_inputs, data_by_split, model_name
from treadle.launch.recipe import TrainRecipe
from treadle.launch.recipe_file import StrPath, load_recipe, recipe_text
from treadle.launch.run import Run
from treadle.launch.run_folder import choose_folder, refuse_if_used, store_recipe
from treadle.launch.terminal import Terminal
from treadle.launch.text import count
from treadle.lm import reporting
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
            _run(resolved, folder, examples, code, terminal, on_step)
        except (KeyboardInterrupt, RunFailed, OSError):
            _say_how_to_go_on(folder, terminal)
            raise
    return Run(folder.path)


def resume(path: StrPath, *, on_step: OnStep | None = None, **settings: Any) -> Run:
    """Go on from a run's last checkpoint. Functions that were given in Python have to be given again."""
    folder = RunFolder(Path(path))
    if not folder.is_run():
        raise UserError(f"{path} is not a run folder: it needs recipe.toml and metrics.jsonl. Check the path.")
    if "out" in settings:
        raise UserError("A resumed run stays in its folder. Remove out, or copy the folder first.")
    return train(folder.recipe, on_step=on_step, **settings | {"out": folder.path, "resume": True})


def _say_how_to_go_on(folder: RunFolder, terminal: Terminal) -> None:
    if folder.checkpoints.latest():
        saved, logged = folder.steps_saved(), max((line["step"] for line in folder.metrics.read()), default=0)
        lost = f", but not the {count(logged - saved, 'step')} after it" if logged > saved else ""
        command = f"treadle resume {shlex.quote(str(folder.path))}"
        terminal.say(f"The checkpoint of step {saved} is saved{lost}. To go on: {command}")


def check_run_settings(recipe: TrainRecipe) -> None:
    for tracker in recipe.log_to:
        require(tracker, f"log_to {tracker}")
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
    terminal.show_activity("loading the model")
    from treadle.launch.wiring import Loaded, Policy  # slow, so it comes after the checks that need no model
    from treadle.runtime.training import Reporter, Training

    policy = Policy(recipe, examples, terminal.warn)
    assert policy.learning
    loaded = Loaded(policy, recipe.seed, terminal.warn)
    total_steps, _ = recipe.length(len(examples[TRAIN]), recipe.prompts_per_step)
    with ExitStack() as stack:
        stack.enter_context(folder.claim())
        refuse_if_used(folder, recipe)  # again, now that no other run can come between
        stop = stack.enter_context(StopRequest(terminal.show_stopping))
        loop, diagnoses = loaded.loop(recipe, examples, code, terminal.show_activity, stop.check)
        eval_sets = {name: len(rows) for name, rows in examples.items() if name != TRAIN}
        reporter = Reporter(reporting.figures, reporting.records, diagnoses.hear_step, diagnoses.hear_end)
        training = Training(recipe.part(RunSettings), total_steps, loop, folder, eval_sets, reporter, terminal, on_step)
        training.restore()
        facts = {"hardware": str(policy.hardware), "tree_attention": loaded.parity.tree}
        config = store_recipe(
            folder, recipe.model_copy(update={"lr": policy.learning.lr}), examples, facts, terminal.warn
        )
        training.rewind()
        terminal.copy_warnings(lambda message: folder.warnings.append({"step": loop.version, "message": message}))
        terminal.start(f"{loaded}; {count(len(examples[TRAIN]), 'row')}, into {folder.path}", loop.version, total_steps)
        training.trackers = [
            stack.enter_context(closing(TRACKERS[name](folder.path, config))) for name in recipe.log_to
        ]
        training.run()
