"""A control run, as the loop sees it."""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from treadle.cluster.resources import ClusterLayout
from treadle.config.files import FROM_PYTHON, stored_values, without_rows
from treadle.config.recipe import ControlRecipe
from treadle.console.text import count, excerpt
from treadle.control import reporting
from treadle.control.description import Description
from treadle.control.env_replay import CohortSource, EnvReplayWorker
from treadle.control.fragments import CODEC
from treadle.control.learners.learner import ControlLearner, Course
from treadle.control.learners.registry import build_actors
from treadle.control.logged_episodes import LoggedEpisodes
from treadle.control.logs.log import Log
from treadle.control.networks.actor import Actor
from treadle.control.settings import EnvSettings, NetworkSettings, TrialSettings, UpdateSettings
from treadle.control.trained import Trained
from treadle.control.worker import ControlWorker, Plan
from treadle.domains.base import LoadOnNode, RunPlan, Warn
from treadle.domains.control.finding import SavedPolicy, find_policy
from treadle.domains.control.inputs import Inputs, normalisers_of
from treadle.provenance.run_folder import store_recipe
from treadle.runtime.folder import RunFolder
from treadle.runtime.groups import Work
from treadle.runtime.machine import ProcessRole, find_device, usable_cores
from treadle.runtime.reporting import Reporter
from treadle.runtime.rollouts import Worker
from treadle.runtime.source import Source
from treadle.runtime.system.allocator import tune_allocator
from treadle.runtime.weights import Weights
from treadle.tasks.functions import name_of
from treadle.tasks.settings import Function

if TYPE_CHECKING:  # Ray is optional
    from treadle.domains.bundle import JobBundle

# Settings that a resume cannot change.
SHAPE_THE_ACTORS = ("algorithm", "hidden", "recurrent", "policies", "frame_stack", "atari")
SHAPE_THE_LEARNER = (
    "privileged",
    "central_critic",
    "normalise_critics",
    "rollout_steps",
    "replay_size",
    "curiosity",
)
SHAPE_THE_COHORTS = ("cohorts", "num_envs")  # which a deterministic run's bookmarks describe

LEARNERS_SHARE = 0.8  # of a paced rollout's time, so that the learner catches up after a stall
EXPECTED_BYTES = 2**28  # of tensors that come and go
THREADS_PAY_FROM = 2**23  # multiplications in a minibatch's pass through the actor


class _Loaded:
    dtype = torch.float32

    def __init__(
        self,
        recipe: ControlRecipe,
        plan: Plan,
        run_context: Course,
        stack: ExitStack,
        process_role: ProcessRole,
    ) -> None:
        if process_role.learns:
            tune_allocator(EXPECTED_BYTES)
        # Beside a learner, a second team of threads would make both sleep between operations.
        self._collecting_threads = (
            1 if process_role.learns or process_role.deterministic else torch.get_num_threads()
        )
        self._recipe, self._plan, self._run_context, self._stack = recipe, plan, run_context, stack
        self.info = str(find_device(recipe.device))
        self._description = Description(plan.teams, recipe.part(NetworkSettings)).with_network(
            device=self.info
        )

    def build_worker(self, weights: Weights) -> Worker:
        actors = build_actors(*self._description)
        return self._stack.enter_context(
            closing(ControlWorker(self._plan, actors, weights, self._collecting_threads))
        )

    def build_learner(self) -> ControlLearner:
        return ControlLearner(
            self._description, self._recipe.part(UpdateSettings), self._run_context
        )


class ControlDomain:
    """A run that trains a control policy."""

    def __init__(self, inputs: Inputs, progress: Mapping[str, Any], warn: Warn) -> None:
        """`progress` is the metrics line of the checkpoint that the run goes on from, or empty."""
        recipe, sizes = inputs.recipe, inputs.cohort_sizes
        self._inputs, self._given_device = inputs, recipe.device
        is_large = recipe.encoder or any(team.has_images for team in inputs.teams.values())
        device = "cpu" if recipe.device == "auto" and not is_large else recipe.device
        self.recipe = recipe.model_copy(update={"device": device})
        actors = build_actors(
            *Description(inputs.teams, recipe.part(NetworkSettings)).with_network(device="cpu")
        )
        self._start = _start(inputs.model, recipe, actors) if inputs.model else None
        self.parameters = sum(
            parameter.numel() for actor in actors.values() for parameter in actor.parameters()
        )
        is_heavy = (
            self.parameters * (recipe.minibatch_size or inputs.env_steps_per_step)
            > THREADS_PAY_FROM
        )
        cohorts = SHAPE_THE_COHORTS if recipe.deterministic else ()
        shapes = (*SHAPE_THE_ACTORS, *SHAPE_THE_LEARNER, *normalisers_of(recipe))
        self.plan = RunPlan(
            groups_per_step=len(sizes),
            total_steps=inputs.total_steps(progress.get("step", 0), progress.get("env_steps", 0)),
            staleness=recipe.staleness,
            versions=recipe.versions_in_use,
            eval_sets={"eval": recipe.eval_episodes} if inputs.eval_world else {},
            fixed_settings=("seed", "deterministic", *shapes, *cohorts),
            # An actor that has to keep a control rate needs a core to itself.
            wants_threads=is_heavy and not recipe.control_rate,
            sticky=True,
        )
        self.processes = recipe.env_processes or 0
        if inputs.trial and inputs.world:
            cores = usable_cores() // max(1, recipe.worker_range[1])
            self.processes = inputs.trial.processes(inputs.world, sizes[0], cores)
        for warning in _doubts(inputs, self.plan.total_steps):
            warn(warning)

    @cached_property
    def _plan(self) -> Plan:
        recipe, inputs = self.recipe, self._inputs
        return Plan(
            teams=inputs.teams,
            env_timeout=recipe.env_timeout,
            world=inputs.world,
            eval_world=inputs.eval_world,
            cohort_sizes=list(inputs.cohort_sizes),
            processes=self.processes,
            rollout_steps=recipe.rollout_steps or 0,
            seed=recipe.seed,
            deterministic=recipe.deterministic,
            films=recipe.video,
            control_rate=recipe.control_rate,
            guide=_adviser(recipe.guide, recipe.encoder),
            teacher=_adviser(recipe.teacher, recipe.encoder),
        )

    @cached_property
    def _run_context(self) -> Course:
        recipe, log = self.recipe, self._inputs.log
        rate, length = recipe.control_rate, recipe.rollout_steps
        return Course(
            recipe.seed,
            self.plan.total_steps,
            clip_rewards=recipe.atari,
            encoder_name=stored_values(recipe).get("encoder"),
            log=log.fragment if log else None,
            logged_episodes=LoggedEpisodes.of(log.episode_rewards, log.episode_terminated)
            if log
            else None,
            start=self._start,
            is_guided=bool(recipe.guide),
            seconds_a_step=LEARNERS_SHARE * length / rate if rate and length else math.inf,
        )

    def check(self, process_role: ProcessRole, warn: Warn) -> None:
        self._seat = process_role  # its networks are small beside any machine

    def load(self, warn: Warn, stack: ExitStack) -> _Loaded:
        return _Loaded(self.recipe, self._plan, self._run_context, stack, self._seat)

    def for_nodes(self, layout: ClusterLayout) -> LoadOnNode:
        from treadle.domains.bundle import JobBundle  # Ray is optional

        return _OnNode(
            JobBundle.pack(
                self.recipe.model_copy(update={"data": None}), (self._plan, self._run_context)
            )
        ).load

    def example_of(self, work: Work) -> None:
        """Return nothing, because an environment needs no row."""

    def build_source(self, worker: Worker, warn: Warn) -> tuple[Source, Worker]:
        source = CohortSource(self.plan.groups_per_step)
        return source, EnvReplayWorker(
            worker, source
        ) if self.recipe.deterministic and self._inputs.world else worker

    def reporter(self, info: str, warn: Warn) -> Reporter:
        recipe = self.recipe
        plays_episodes = bool(self._plan.world or self._plan.eval_world)
        may_skip_steps = (
            recipe.atari or recipe.wrappers
        )  # which the limit counts, and an episode's length does not
        time_limit = None if may_skip_steps else recipe.max_episode_steps
        diagnoses = reporting.Diagnoses(warn, self._plan.rollout_steps, time_limit)
        return Reporter(
            reporting.Figures(
                self._run_context.logged_episodes,
                recipe.control_rate,
                plays_episodes=plays_episodes,
            ),
            reporting.records,
            CODEC,
            diagnoses.observe_step,
            diagnoses.observe_group,
            clip=reporting.clip,
            is_over=reporting.is_over,
        )

    def describe(self, info: str) -> str:
        recipe, inputs = self.recipe, self._inputs
        teams, log = inputs.teams, inputs.log
        policies = f" in {len(teams)} policies ({', '.join(teams)})" if len(teams) > 1 else ""
        parts = [f"{recipe.algorithm} on {info}, {self.parameters:,} acting parameters{policies}"]
        parts += [count(len(log), "logged transition") + _from_columns(log)] if log else []
        if not (inputs.world and recipe.env):
            return f"{'; '.join(parts)}, {count(recipe.updates_per_step or 0, 'update')} a step"
        here = ", vectorised" if inputs.world.kind == "native" else ""
        how = f" in {count(self.processes, 'subprocess')}" if self.processes else here
        how += f" at {recipe.control_rate:g} Hz" if recipe.control_rate else ""
        return (
            f"{'; '.join(parts)}; {sum(inputs.cohort_sizes)} of {name_of(recipe.env)}{how}, "
            f"{inputs.env_steps_per_step:,} environment steps a step"
        )

    def store(self, folder: RunFolder, info: str, warn: Warn) -> dict[str, Any]:
        values, log = (
            without_rows(stored_values(self.recipe)) | {"device": self._given_device},
            self._inputs.log,
        )
        about_data = {"data_sha256": log.sha256} if log else {}
        store_recipe(
            folder,
            self.recipe,
            values | _within(folder, values),
            {"hardware": info, **about_data},
            warn,
        )
        return values


def _within(folder: RunFolder, values: Mapping[str, Any]) -> dict[str, str]:
    """An earlier stage's model is named from the run folder, so that the run can be moved."""
    home, paths = (
        folder.path.resolve(),
        {key: Path(values.get(key, "")) for key in ("model", "teacher")},
    )
    return {key: str(path.relative_to(home)) for key, path in paths.items() if home in path.parents}


def _from_columns(log: Log) -> str:
    """What was guessed of a table."""
    if not log.columns:
        return ""
    seen = excerpt(", ".join(column for part in log.team.parts for column in log.columns[part]), 80)
    return f" (sees {seen}; acts {excerpt(', '.join(log.columns['action']), 40)} in {log.team.actions.text})"


def _start(model: SavedPolicy, recipe: ControlRecipe, actors: Mapping[str, Actor]) -> Trained:
    start = model.read(recipe.encoder)
    start.refuse_another_encoder(actors)
    is_alike = start.description.network.normalise_critics == recipe.normalise_critics
    return (
        start if is_alike else replace(start, critics={})
    )  # which have the same shapes, and other values


def _adviser(given: Function | None, encoder: Function | None) -> Trained | Function | None:
    """An encoder that its run got in Python can only be this run's."""
    if not (saved := find_policy(given)):
        return given
    return saved.read(encoder if str(saved.recipe.get("encoder")).startswith(FROM_PYTHON) else None)


def _doubts(inputs: Inputs, total_steps: int) -> Iterator[str]:
    recipe, world = inputs.recipe, inputs.world
    yield from inputs.log.warnings if inputs.log else ()
    if not world:
        return
    if (recipe.env_steps or total_steps * inputs.env_steps_per_step) <= (
        recipe.learning_starts or 0
    ):
        yield f"The run ends before learning_starts ({recipe.learning_starts:,} steps), so it learns nothing."
    if world.hides_autoreset:
        yield (
            "The vector environment has no metadata['autoreset_mode'], so Gymnasium's default is assumed: the step "
            "after an episode only resets. If it resets in the same step, declare that, or it is learned wrongly."
        )
    if (
        not recipe.atari
        and world.spec
        and "AtariEnv" in str(world.spec.entry_point)
        and not recipe.wrappers
    ):
        yield "This Atari game is played without the usual preprocessing, which --atari turns on."


@dataclass(frozen=True)
class _OnNode:
    portable: "JobBundle"

    def load(
        self, folder: Path, process_role: ProcessRole, device: str, warn: Warn, stack: ExitStack
    ) -> _Loaded:
        """The settings' files may have moved."""
        recipe, (plan, run_context) = self.portable.open(folder), self.portable.cargo()
        training = recipe.part(EnvSettings)
        worlds = {"world": training, "eval_world": recipe.part(TrialSettings).environment(training)}
        moved = {
            key: replace(world, settings=own)
            for key, own in worlds.items()
            if (world := getattr(plan, key))
        }
        moved |= {
            key: getattr(recipe, key)
            for key in ("guide", "teacher")
            if isinstance(getattr(plan, key), str)
        }
        return _Loaded(
            recipe.model_copy(update={"device": device}),
            replace(plan, **moved),
            run_context,
            stack,
            process_role,
        )
