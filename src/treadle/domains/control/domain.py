"""A control run, as the loop sees it."""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from treadle.cluster.resources import ClusterLayout
from treadle.config.files import FROM_PYTHON, stored_values, without_rows
from treadle.config.recipe import ControlRecipe
from treadle.console.text import count
from treadle.control import reporting
from treadle.control.description import PolicyDescription
from treadle.control.env_replay import CohortSource, EnvReplayWorker
from treadle.control.fragments import CODEC
from treadle.control.learners.learner import ControlRunContext
from treadle.control.learners.registry import build_actors
from treadle.control.learners.trained import TrainedPolicy
from treadle.control.log_evaluation.stretches import without_held_out
from treadle.control.logged_episodes import LoggedEpisodes
from treadle.control.logged_moves import with_moves
from treadle.control.networks.actor import Actor
from treadle.control.reporting import ControlDiagnoses, ControlMetrics
from treadle.control.settings import ON_POLICY, NetworkSettings, UpdateSettings
from treadle.control.spaces import SOLO
from treadle.control.worker import CollectionConfig
from treadle.domains.base import Domain, LoadOnNode, RunPlan, Warn
from treadle.domains.control.build import LoadedControlPolicy
from treadle.domains.control.concluding import TEST_SET, control_verdict, validation_plan
from treadle.domains.control.finding import SavedPolicy, find_policy
from treadle.domains.control.held_out import SHA256_WITHOUT_LAGS
from treadle.domains.control.inputs import ControlInputs, normaliser_settings
from treadle.domains.control.log_verdict import verdict_from_log
from treadle.domains.control.notices import describe_log, input_warnings
from treadle.native.operators import why_no_kernels
from treadle.provenance.run_folder import store_recipe
from treadle.runtime.reporting import Reporter
from treadle.runtime.rollouts import Worker
from treadle.runtime.source import Source
from treadle.runtime.storage.folder import RunFolder
from treadle.runtime.system.machine import ProcessRole, usable_cores
from treadle.tasks.functions import name_of
from treadle.tasks.settings import Function

# A resume cannot change these settings, because the checkpoint's shape follows from them.
ACTOR_SETTINGS = (
    "algorithm",
    "hidden",
    "recurrent",
    "policies",
    "frame_stack",
    "atari",
    "max_action_change",
    "lags",
    "plan_horizon",
)
LEARNER_SETTINGS = (
    "privileged",
    "central_critic",
    "normalise_critics",
    "rollout_steps",
    "replay_size",
    "curiosity",
    "worst_share",
    "cost_limit",
)
# A deterministic run's checkpoint also holds a snapshot of each cohort of environments.
COHORT_SETTINGS = ("cohorts", "num_envs")

# The share of a paced rollout's time that an update may take. The rest lets it catch up.
UPDATE_TIME_SHARE = 0.8
# Threads pay from this many multiplications in a minibatch's pass through the actor.
THREADS_PAY_FROM = 2**23


class ControlDomain(Domain):
    """A run that trains a control policy."""

    recipe: ControlRecipe

    def __init__(self, inputs: ControlInputs, progress: Mapping[str, Any], warn: Warn) -> None:
        """Plan the run. `progress` is the metrics of any checkpoint that it goes on from."""
        self._inputs = inputs
        self.recipe = _with_device(inputs)

        # These actors are built only to be measured, and compared with those of a warm start.
        description = PolicyDescription(inputs.teams, inputs.recipe.part(NetworkSettings))
        actors = build_actors(*description.with_network(device="cpu"))
        self._parameter_count = sum(map(_count_parameters, actors.values()))
        self._warm_start = None
        if inputs.model:
            self._warm_start = _read_warm_start(inputs.model, self.recipe, actors)

        self.plan = self._plan_run(progress)
        self._env_processes = _env_processes(inputs)
        for warning in input_warnings(inputs, self.plan.total_steps):
            warn(warning)

    def _plan_run(self, progress: Mapping[str, Any]) -> RunPlan:
        recipe = self.recipe
        inputs = self._inputs
        fixed_settings = ["seed", "deterministic", "holdout", *ACTOR_SETTINGS, *LEARNER_SETTINGS]
        fixed_settings += normaliser_settings(recipe)
        if recipe.deterministic:
            fixed_settings += COHORT_SETTINGS
        eval_sets = {}
        if inputs.eval_env_factory:
            eval_sets[TEST_SET] = recipe.eval_episodes

        minibatch_size = recipe.minibatch_size or inputs.env_steps_per_step
        is_heavy = self._parameter_count * minibatch_size > THREADS_PAY_FROM
        total_steps = inputs.total_steps(progress.get("step", 0), progress.get("env_steps", 0))
        return RunPlan(
            groups_per_step=len(inputs.cohort_sizes),
            total_steps=total_steps,
            staleness=recipe.staleness,
            versions=recipe.versions_in_use,
            eval_sets=eval_sets,
            fixed_settings=fixed_settings,
            # An actor that has to keep a control rate needs a core to itself.
            wants_threads=is_heavy and not recipe.control_rate,
            device=recipe.device,
            sticky=True,
            validation=validation_plan(inputs, total_steps),
            has_verdict=bool(eval_sets) or not recipe.env,
        )

    # The next two are made when they are first needed. `treadle check` never reads the weights of
    # a guide or a teacher, which an earlier stage may not have written yet.

    @cached_property
    def _collection(self) -> CollectionConfig:
        recipe = self.recipe
        inputs = self._inputs
        return CollectionConfig(
            teams=inputs.teams,
            env_timeout=recipe.env_timeout,
            env_factory=inputs.env_factory,
            eval_env_factory=inputs.eval_env_factory,
            cohort_sizes=list(inputs.cohort_sizes),
            processes=self._env_processes,
            rollout_steps=recipe.rollout_steps or 0,
            seed=recipe.seed,
            deterministic=recipe.deterministic,
            record_video=recipe.video,
            control_rate=recipe.control_rate,
            exploration_steps=recipe.exploration_steps if recipe.algorithm in ON_POLICY else None,
            guide=_read_expert(recipe.guide, recipe.encoder),
            teacher=_read_expert(recipe.teacher, recipe.encoder),
        )

    @cached_property
    def _run_context(self) -> ControlRunContext:
        recipe = self.recipe
        log = self._inputs.log
        fragment = None
        logged_episodes = None
        if log:
            fragment = with_moves(log.fragment, self._inputs.teams[SOLO])
            if recipe.holdout:
                fragment = without_held_out(log, fragment, recipe.holdout)
            logged_episodes = LoggedEpisodes.of(log.episode_rewards, log.episode_terminated)
        update_seconds = math.inf
        if recipe.control_rate and recipe.rollout_steps:
            update_seconds = UPDATE_TIME_SHARE * recipe.rollout_steps / recipe.control_rate
        return ControlRunContext(
            seed=recipe.seed,
            total_steps=self.plan.total_steps,
            clip_rewards=recipe.atari,
            encoder_name=stored_values(recipe).get("encoder"),
            log=fragment,
            logged_episodes=logged_episodes,
            start=self._warm_start,
            is_guided=bool(recipe.guide),
            max_update_seconds=update_seconds,
        )

    def load(self, process_role: ProcessRole, warn: Warn, stack: ExitStack) -> LoadedControlPolicy:
        """Return the policy for this process."""
        return LoadedControlPolicy(
            network=self.recipe.part(NetworkSettings),
            update=self.recipe.part(UpdateSettings),
            collection=self._collection,
            run_context=self._run_context,
            process_role=process_role,
            stack=stack,
        )

    def for_nodes(self, layout: ClusterLayout) -> LoadOnNode:
        """Return what loads the policy on a node."""
        # Ray is optional.
        from treadle.domains.control.nodes import node_loader

        return node_loader(self.recipe, self._collection, self._run_context)

    def build_source(self, worker: Worker, warn: Warn) -> tuple[Source, Worker]:
        """Hand out the cohorts in turn. A deterministic run can replay their environments."""
        source = CohortSource(self.plan.groups_per_step)
        if self.recipe.deterministic and self._inputs.env_factory:
            return source, EnvReplayWorker(worker, source)
        return source, worker

    def reporter(self, info: str, warn: Warn) -> Reporter:
        """Return what turns fragments of experience into metrics, records and warnings."""
        recipe = self.recipe
        inputs = self._inputs
        time_limit = recipe.max_episode_steps
        # These may skip steps, which the limit counts and an episode's length does not.
        if recipe.atari or recipe.wrappers:
            time_limit = None
        has_cost_limit = recipe.cost_limit is not None
        diagnoses = ControlDiagnoses(
            warn, self._collection.rollout_steps, time_limit, cost_limit=recipe.cost_limit
        )
        metrics = ControlMetrics(
            self._run_context.logged_episodes,
            recipe.control_rate,
            plays_episodes=bool(inputs.env_factory or inputs.eval_env_factory),
            has_cost_limit=has_cost_limit,
        )
        return Reporter(
            metrics=metrics,
            records=reporting.records,
            codec=CODEC,
            diagnose=diagnoses.observe_step,
            diagnose_group=diagnoses.observe_group,
            conditions=diagnoses.conditions,
            clip=reporting.clip,
            is_over=reporting.is_over,
        )

    def describe(self, info: str) -> str:
        """Return a line that names the algorithm, the data and the environments."""
        recipe = self.recipe
        inputs = self._inputs
        line = f"{recipe.algorithm} on {info}, {self._parameter_count:,} acting parameters"
        if len(inputs.teams) > 1:
            line += f" in {len(inputs.teams)} policies ({', '.join(inputs.teams)})"
        if recipe.device == "cpu" and why_no_kernels():
            line += f", without compiled kernels ({why_no_kernels()})"
        if inputs.log:
            line += f"; {describe_log(inputs.log)}"
        if recipe.holdout:
            line += f", {recipe.holdout:.0%} of them held out"
        if not (inputs.env_factory and recipe.env):
            return f"{line}, {count(recipe.updates_per_step or 0, 'update')} a step"

        line += f"; {sum(inputs.cohort_sizes)} of {name_of(recipe.env)}"
        if self._env_processes:
            line += f" in {count(self._env_processes, 'subprocess')}"
        elif inputs.env_factory.kind == "native":
            line += ", vectorised"
        if recipe.control_rate:
            line += f" at {recipe.control_rate:g} Hz"
        return f"{line}, {inputs.env_steps_per_step:,} environment steps a step"

    def store(self, folder: RunFolder, info: str, warn: Warn) -> dict[str, Any]:
        """Write `recipe.toml`, with the device as it was given, and return its settings."""
        values = without_rows(stored_values(self.recipe))
        values["device"] = self._inputs.recipe.device
        metadata = {"hardware": info}
        if self._inputs.log:
            metadata["data_sha256"] = self._inputs.log.sha256
            if self.recipe.lags:
                metadata[SHA256_WITHOUT_LAGS] = self._inputs.log.without_lags.sha256
        store_recipe(folder, self.recipe, _with_relative_models(values, folder), metadata, warn)
        return values

    def conclude(self, folder: RunFolder, stopped: str | None) -> None:
        """Write `verdict.json`, which says whether the task is solved, and any limit is kept."""
        if self._inputs.log and not self.recipe.env:
            folder.write_verdict(verdict_from_log(self.recipe, self._inputs.log, folder))
            return
        validation = self.plan.validation
        validation_chose = validation is not None and validation.chooses_model
        verdict = control_verdict(self._inputs, folder, stopped, validation_chose=validation_chose)
        if verdict:
            folder.write_verdict(verdict)


def _with_device(inputs: ControlInputs) -> ControlRecipe:
    """Make `auto` mean the CPU for small networks, which would only wait for a GPU's transfers."""
    recipe = inputs.recipe
    is_large = recipe.encoder or any(team.has_images for team in inputs.teams.values())
    if recipe.device == "auto" and not is_large:
        return recipe.model_copy(update={"device": "cpu"})
    return recipe


def _count_parameters(actor: Actor) -> int:
    return sum(parameter.numel() for parameter in actor.parameters())


def _env_processes(inputs: ControlInputs) -> int:
    """Return how many subprocesses step each cohort's environments."""
    recipe = inputs.recipe
    if not (inputs.trial and inputs.env_factory):
        return recipe.env_processes or 0
    _, most_workers = recipe.worker_range
    cores = usable_cores() // max(1, most_workers)
    return inputs.trial.processes(inputs.env_factory, inputs.cohort_sizes[0], cores)


def _with_relative_models(values: Mapping[str, Any], folder: RunFolder) -> dict[str, Any]:
    """Name an earlier stage's model from the run folder, so that the run can be moved."""
    run_path = folder.path.resolve()
    values = dict(values)
    for key in ("model", "teacher"):
        path = Path(values.get(key, ""))
        if run_path in path.parents:
            values[key] = str(path.relative_to(run_path))
    return values


def _read_warm_start(
    model: SavedPolicy, recipe: ControlRecipe, actors: Mapping[str, Actor]
) -> TrainedPolicy:
    start = model.read(recipe.encoder)
    start.refuse_another_encoder(actors)
    # Critics that were normalised otherwise have the same shapes, but their values are of no use.
    if start.description.network.normalise_critics != recipe.normalise_critics:
        return replace(start, critics={})
    return start


def _read_expert(
    given: Function | None, encoder: Function | None
) -> TrainedPolicy | Function | None:
    """Return a guide or a teacher: the trained policy that it names, or else as it was given."""
    saved = find_policy(given)
    if saved is None:
        return given
    # An encoder that its run was given in Python can only be this run's.
    if str(saved.recipe.get("encoder")).startswith(FROM_PYTHON):
        return saved.read(encoder)
    return saved.read(None)
