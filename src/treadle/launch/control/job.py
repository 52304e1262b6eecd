"""A control run, as the loop sees it."""

from collections.abc import Collection, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from treadle.control import reporting
from treadle.control.fragments import CODEC
from treadle.control.learners.learner import ControlLearner
from treadle.control.learners.replay import bytes_of_a_transition
from treadle.control.networks.actor import build_actors
from treadle.control.relay import CohortSource, Relay
from treadle.control.settings import EnvSettings, NetworkSettings, TrialSettings, UpdateSettings
from treadle.control.worker import ControlWorker, Plan
from treadle.errors import UserError
from treadle.launch.control.inputs import Environments
from treadle.launch.job import LoadOnNode, Warn
from treadle.launch.recipe import ControlRecipe
from treadle.launch.recipe_file import stored_values
from treadle.launch.run_folder import store_recipe
from treadle.launch.text import count
from treadle.runtime.folder import RunFolder
from treadle.runtime.machine import Seat, find_device, main_memory, tune_allocator, usable_cores
from treadle.runtime.rollouts import Worker
from treadle.runtime.source import Source
from treadle.runtime.training import Reporter
from treadle.runtime.weights import Weights
from treadle.tasks.functions import name_of

if TYPE_CHECKING:  # Ray is optional
    from treadle.cluster.placement import Placement
    from treadle.launch.portable import Portable

SHAPE_THE_NETWORKS = ("algorithm", "hidden", "recurrent", "normalise_observations", "privileged", "central_critic")
SHAPE_THE_EXPERIENCE = ("policies", "frame_stack", "atari", "rollout_steps", "replay_size")  # that a checkpoint holds
SHAPE_THE_COHORTS = ("cohorts", "num_envs")  # which a deterministic run's bookmarks describe
EXPECTED_BYTES = 2**28  # of tensors that come and go
THREADS_PAY_FROM = 2**23  # multiplications in a minibatch's pass through the actor


class _Loaded:
    dtype = torch.float32

    def __init__(self, recipe: ControlRecipe, plan: Plan, total_steps: int, stack: ExitStack, seat: Seat) -> None:
        if seat.learns:
            tune_allocator(EXPECTED_BYTES)
        # Beside a learner, a second team of threads would make both sleep between operations.
        self._collecting_threads = 1 if seat.learns or seat.deterministic else torch.get_num_threads()
        self._recipe, self._plan, self._total_steps, self._stack = recipe, plan, total_steps, stack
        self.facts = str(find_device(recipe.device))
        self._network = recipe.part(NetworkSettings).model_copy(update={"device": self.facts})

    def worker(self, weights: Weights) -> Worker:
        actors = build_actors(self._plan.world.teams, self._network)
        return self._stack.enter_context(closing(ControlWorker(self._plan, actors, weights, self._collecting_threads)))

    def learner(self) -> ControlLearner:
        recipe = self._recipe
        return ControlLearner(
            self._plan.world.teams,
            self._network,
            recipe.part(UpdateSettings),
            seed=recipe.seed,
            total_steps=self._total_steps,
            clip_rewards=recipe.atari,
            encoder_name=stored_values(recipe).get("encoder"),
        )


class ControlJob:
    probes, sticky = False, True

    def __init__(self, environments: Environments, progress: Mapping[str, Any], warn: Warn) -> None:
        """`progress` is the metrics line of the checkpoint that the run goes on from, or empty."""
        recipe, world, sizes = environments.recipe, environments.world, environments.cohort_sizes
        self._environments, self._given_device = environments, recipe.device
        is_large = recipe.encoder or any(team.has_images for team in world.teams.values())
        self.recipe = (
            recipe.model_copy(update={"device": "cpu"}) if recipe.device == "auto" and not is_large else recipe
        )
        actors = build_actors(world.teams, recipe.part(NetworkSettings).model_copy(update={"device": "cpu"}))
        self.parameters = sum(parameter.numel() for actor in actors.values() for parameter in actor.parameters())
        self.wants_threads = (
            self.parameters * (recipe.minibatch_size or environments.env_steps_per_step) > THREADS_PAY_FROM
        )

        self.groups_per_step = len(sizes)
        self.staleness = self.recipe.staleness
        self.versions = self.recipe.versions_in_use
        self.total_steps = environments.total_steps(progress.get("step", 0), progress.get("env_steps", 0))
        self.eval_sets: Mapping[str, int] = {"eval": recipe.eval_episodes} if recipe.eval_episodes else {}
        cohorts = SHAPE_THE_COHORTS if recipe.deterministic else ()
        self.fixed: Collection[str] = ("seed", "deterministic", *SHAPE_THE_NETWORKS, *SHAPE_THE_EXPERIENCE, *cohorts)
        cores = usable_cores() // max(1, recipe.worker_range[1])
        self.processes = environments.trial.processes(world, sizes[0], cores)
        self._plan = Plan(
            world,
            environments.trial_world,
            sizes,
            self.processes,
            recipe.rollout_steps or 0,
            recipe.seed,
            recipe.deterministic,
            recipe.video,
        )
        self._check_replay(warn)
        if world.hides_autoreset:
            warn(
                "The vector environment has no metadata['autoreset_mode'], so Gymnasium's default is assumed: the step "
                "after an episode only resets. If it resets in the same step, declare that, or it is learned wrongly."
            )
        if not recipe.atari and world.spec and "AtariEnv" in str(world.spec.entry_point) and not recipe.wrappers:
            warn("This Atari game is played without the usual preprocessing, which --atari turns on.")

    def _check_replay(self, warn: Warn) -> None:
        recipe, teams = self.recipe, self._plan.world.teams.values()
        if not recipe.replay_size:
            return
        steps = recipe.env_steps or self.total_steps * self._environments.env_steps_per_step
        if steps <= (recipe.learning_starts or 0):
            warn(f"The run ends before learning_starts ({recipe.learning_starts:,} steps), so it learns nothing.")
        needed = recipe.ranks * recipe.replay_size * sum(map(bytes_of_a_transition, teams))
        if not recipe.joins and needed > (total := main_memory()[1]):
            raise UserError(
                f"The replay buffer can grow to {needed / 1e9:.1f} GB, and this machine has {total / 1e9:.1f} GB. "
                "Lower replay_size."
            )

    def take_seat(self, seat: Seat, warn: Warn) -> None:
        self._seat = seat  # its networks are small beside any machine

    def load(self, warn: Warn, stack: ExitStack) -> _Loaded:
        return _Loaded(self.recipe, self._plan, self.total_steps, stack, self._seat)

    def for_nodes(self, placement: "Placement") -> LoadOnNode:
        from treadle.launch.portable import Portable

        return _OnNode(Portable.pack(self.recipe, self._plan), self.total_steps).load

    def supply(self, worker: Worker) -> tuple[Source, Worker]:
        source = CohortSource(self.groups_per_step)
        return source, Relay(worker, source) if self.recipe.deterministic else worker

    def reporter(self, facts: str, warn: Warn) -> Reporter:
        diagnoses = reporting.Diagnoses(warn, self._plan.rollout_steps)
        return Reporter(
            reporting.figures, reporting.records, CODEC, diagnoses.hear_step, diagnoses.hear_group, clip=reporting.clip
        )

    def describe(self, facts: str) -> str:
        recipe, world = self.recipe, self._plan.world
        assert recipe.env
        here = ", vectorised" if world.kind == "native" else ""
        how = f" in {count(self.processes, 'subprocess')}" if self.processes else here
        policies = f" in {len(world.teams)} policies ({', '.join(world.teams)})" if len(world.teams) > 1 else ""
        return (
            f"{recipe.algorithm} on {facts}, {self.parameters:,} acting parameters{policies}; "
            f"{sum(self._plan.cohort_sizes)} of {name_of(recipe.env)}{how}, "
            f"{self._environments.env_steps_per_step:,} environment steps a step"
        )

    def store(self, folder: RunFolder, facts: str, warn: Warn) -> dict[str, Any]:
        values = stored_values(self.recipe) | {"device": self._given_device}
        store_recipe(folder, values, {"hardware": facts}, warn)
        return values


@dataclass(frozen=True)
class _OnNode:
    portable: "Portable"
    total_steps: int

    def load(self, folder: Path, seat: Seat, device: str, warn: Warn, stack: ExitStack) -> _Loaded:
        """The settings' files may have moved."""
        recipe, plan = self.portable.open(folder), self.portable.cargo()
        training = recipe.part(EnvSettings)
        evaluating = recipe.part(TrialSettings).environment(training)
        trial_world = plan.trial_world and replace(plan.trial_world, settings=evaluating)
        plan = replace(plan, world=replace(plan.world, settings=training), trial_world=trial_world)
        return _Loaded(recipe.model_copy(update={"device": device}), plan, self.total_steps, stack, seat)
