"""Runs one domain to its end: it places the parts, builds the loop from them, and trains."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

from treadle.config.recipe import Recipe
from treadle.console.terminal import ENDLESS, Terminal
from treadle.console.text import count
from treadle.domains.base import Domain
from treadle.domains.run_settings import setting_warnings
from treadle.launch.placement.base import StartedPlacement
from treadle.launch.placement.in_process import InProcess
from treadle.provenance.named_files import FileWatcher
from treadle.provenance.resuming import (
    is_complete_without_checkpoints,
    refuse_changes,
    refuse_to_start_again,
)
from treadle.provenance.run_folder import refuse_if_used
from treadle.runtime.buffer import Buffer
from treadle.runtime.groups import Group, Metrics
from treadle.runtime.loop import Loop, Probe
from treadle.runtime.metrics.stopping import AT_LIMIT
from treadle.runtime.ordered_buffer import OrderedBuffer
from treadle.runtime.rollouts import RolloutManager
from treadle.runtime.settings import RunSettings
from treadle.runtime.storage.folder import RunFolder
from treadle.runtime.system.signals import StopRequest
from treadle.runtime.trackers import TRACKERS, Tracker
from treadle.runtime.training import Training
from treadle.runtime.validated_training import ValidatedTraining


def run_domain(
    domain: Domain,
    folder: RunFolder,
    terminal: Terminal,
    on_step: Callable[[Metrics], object] | None,
) -> bool:
    """Train from the last checkpoint, or from the start. Return False if `on_step` ends the run."""
    recipe = domain.recipe
    plan = domain.plan
    least_steps = 1 if plan.may_stop_sooner else plan.total_steps
    if is_complete_without_checkpoints(folder, least_steps):
        terminal.say(
            f"{folder.path} has finished, and is left as it is. Without a checkpoint it cannot "
            "train further."
        )
        return True
    refuse_to_start_again(folder)
    terminal.show_activity("loading the model")
    refuse_changes(folder, recipe, plan.fixed_settings)

    with folder.explaining_disk_errors(), ExitStack() as stack:
        placement = _place(domain, folder, terminal, stack)
        stop_request = stack.enter_context(StopRequest(terminal.show_stopping))
        reporter = domain.reporter(placement.info, terminal.warn)
        file_watch = FileWatcher(dict(recipe), terminal.warn, are_copied=recipe.joins)

        def on_group(group: Group) -> None:
            file_watch.check()
            reporter.diagnose_group(group)

        loop = _build_loop(domain, placement, terminal, on_group, stop_request.check)
        make_training: Callable[..., Training] = Training
        if plan.validation:
            make_training = partial(ValidatedTraining, validation=plan.validation)
        training = make_training(
            recipe.part(RunSettings),
            loop,
            folder,
            total_steps=plan.total_steps,
            eval_sets=plan.eval_sets,
            reporter=reporter,
            display=terminal,
            on_step=on_step,
        )
        # Nothing in the folder is changed until its checkpoint has proved to fit.
        training.restore()
        if folder.is_run() and not folder.checkpoints.latest():
            terminal.say("The run was killed before its first checkpoint, so it starts again.")
        settings = domain.store(folder, placement.info, terminal.warn)
        training.rewind()
        folder.keep_private()

        terminal.copy_warnings(
            lambda message: folder.warnings.append({"step": loop.version, "message": message})
        )
        compute_paths = domain.describe_compute_paths(placement.info)
        if compute_paths:
            terminal.say(compute_paths)
        if training.stop_reason:
            terminal.say(
                f"The run has stopped by itself, after {count(loop.version, 'step')}. "
                "Give a higher --steps to train further."
            )
        else:
            _announce_steps(domain, placement, folder, settings, loop.version, terminal)
        trackers = _open_trackers(recipe, folder, settings, loop.version, stack)
        steps = None if plan.total_steps == ENDLESS else plan.total_steps
        with folder.reporting_status(
            steps, is_limit=plan.may_stop_sooner, why_ended=lambda: training.why_ended
        ):
            training.run(trackers)
            if plan.has_verdict:
                _conclude(domain, folder, loop, training, terminal)
    return not training.was_ended


def _announce_steps(
    domain: Domain,
    placement: StartedPlacement,
    folder: RunFolder,
    settings: dict[str, Any],
    step: int,
    terminal: Terminal,
) -> None:
    what = f"{domain.describe(placement.info)}{_describe_ray(domain)}; into {folder.path}"
    length_flag = "--env-steps" if "env_steps" in settings else "--steps"
    plan = domain.plan
    terminal.start(what, step, plan.total_steps, length_flag, is_limit=plan.may_stop_sooner)


def _conclude(
    domain: Domain, folder: RunFolder, loop: Loop, training: Training, terminal: Terminal
) -> None:
    terminal.show_activity("summing up")
    # Episodes that were sampled ahead would hold the processes that run the rewards.
    loop.rollouts.abandon()
    stopped: str | None = training.stop_reason
    if domain.plan.may_stop_sooner and not stopped and not training.was_ended:
        stopped = AT_LIMIT
    domain.conclude(folder, stopped)


def _build_loop(
    domain: Domain,
    placement: StartedPlacement,
    terminal: Terminal,
    on_group: Callable[[Group], None],
    check_stop: Callable[[], None],
) -> Loop:
    """Put the loop together. Nothing in it is replaced afterwards."""
    recipe = domain.recipe
    plan = domain.plan
    source, worker = domain.build_source(placement.worker, terminal.warn)
    buffer_class = OrderedBuffer if recipe.deterministic else Buffer
    buffer = buffer_class(
        source,
        plan.groups_per_step,
        timeout=recipe.group_timeout,
        staleness=plan.staleness,
        total_steps=plan.total_steps,
    )
    rollouts = RolloutManager(
        worker,
        example_of=domain.example_of,
        on_progress=terminal.show_activity,
        on_group=on_group,
        check_stop=check_stop,
        check_learner=placement.check_learner,
    )
    probe = None
    if plan.probes:
        probe = Probe(every=placement.probe_every, timeout=recipe.group_timeout)
    learner = placement.learner(rollouts)
    return Loop(buffer, rollouts, learner, placement, publish_every=plan.publish_every, probe=probe)


def _place(
    domain: Domain, folder: RunFolder, terminal: Terminal, stack: ExitStack
) -> StartedPlacement:
    """Start the workers and the learner where the recipe wants them, and claim the run folder."""
    recipe = domain.recipe
    for warning in setting_warnings(recipe, domain.plan.groups_per_step, sticky=domain.plan.sticky):
        terminal.warn(warning)
    if recipe.on_ray:
        verb = "Joining" if recipe.joins else "Starting"
        terminal.say(f"{verb} Ray, and loading the model in each process.")
    if domain.plan.startup_notice:
        terminal.say(domain.plan.startup_notice)

    # Ranks meet in the folder, so they need it first. Any other run makes it only once the model
    # has loaded, so that a mistake leaves nothing behind.
    if recipe.on_ray:
        _claim(folder, recipe, stack)
    placement = _start_placement(domain, folder, terminal, stack)
    if not recipe.on_ray:
        _claim(folder, recipe, stack)
    return placement


def _start_placement(
    domain: Domain, folder: RunFolder, terminal: Terminal, stack: ExitStack
) -> StartedPlacement:
    # These two are imported only when they are used: one needs transformers, and the other Ray.
    if domain.plan.has_remote_workers:
        from treadle.launch.placement.remote_workers import RemoteWorkers

        return RemoteWorkers(domain, folder, terminal, stack)
    if domain.recipe.on_ray:
        from treadle.launch.placement.on_ray import OnRay

        return OnRay(domain, folder, terminal.warn, stack)
    return InProcess(domain, terminal.warn, stack)


def _claim(folder: RunFolder, recipe: Recipe, stack: ExitStack) -> None:
    stack.enter_context(folder.claim())
    # These are checked again, now that no other run can come between.
    refuse_if_used(folder, recipe)
    refuse_to_start_again(folder)
    folder.make_private()


def _open_trackers(
    recipe: Recipe, folder: RunFolder, settings: dict[str, Any], version: int, stack: ExitStack
) -> list[Tracker]:
    # A new run logs its first evaluation as step 0.
    next_step = version + 1 if version else 0
    trackers = []
    for name in recipe.log_to:
        tracker = TRACKERS[name](folder.path, settings, next_step)
        trackers.append(stack.enter_context(closing(tracker)))
    return trackers


def _describe_ray(domain: Domain) -> str:
    """Return the part of the opening line that says what runs on Ray, if anything does."""
    recipe = domain.recipe
    if not recipe.on_ray:
        return ""
    least, most = recipe.worker_range
    if most > least:
        workers = f"{least} to {most} workers"
    elif most:
        workers = count(most, "worker")
    elif domain.plan.has_remote_workers:
        workers = "no workers"
    else:
        workers = "sampling here"
    return f"; {count(recipe.ranks, 'learner rank')} and {workers} on Ray"
