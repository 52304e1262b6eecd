"""Plays the episodes of a verifiers environment, in a process of its own."""

import os
import statistics
import sys
from typing import Any

import verifiers_runtime
from relayed_sandbox import Relay
from verifiers.v1.clients import EvalClientConfig, ModelContext
from verifiers.v1.configs.agent import agent_config_fields
from verifiers.v1.configs.client import DEFAULT_PRIME_INFERENCE_URL
from verifiers.v1.utils.loaders import load_environment, resolve_env_config

KEY_VARIABLE = "TREADLE_EPISODE_KEY"
# So many rows are taken from a taskset that never ends, unless a number is given.
ENDLESS_ROWS = 1000
# verifiers reports these as stops, though they leave the rewards unfinished.
TIMEOUTS_OF_THE_TASK = ("setup_timeout", "finalize_timeout", "scoring_timeout")


def load(taskset: str, import_path: str | None, config: dict[str, Any]) -> "Environment":
    """Load an environment, with `config` as its `[env]` block."""
    if import_path:
        sys.path.insert(0, import_path)
        # Its tool servers are processes that import it too.
        os.environ["PYTHONPATH"] = import_path
    has_cloud_key = "PRIME_API_KEY" in os.environ
    if not has_cloud_key:
        # A judge without an address would send the episodes to Prime's cloud.
        os.environ["PRIME_INFERENCE_URL"] = "no-address-was-given:"

    config = {**config, "taskset": {**config.get("taskset", {}), "id": taskset}}
    try:
        resolved = resolve_env_config(config)
        for agent in agent_config_fields(resolved).values():
            agent.runtime = verifiers_runtime.SandboxConfig()
        environment = load_environment(resolved)
    except (ImportError, ValueError, TypeError, AttributeError) as error:
        sys.exit(f"verifiers cannot load '{taskset}': {error}")

    for judge in resolved.taskset.task.judges:
        addresses = (DEFAULT_PRIME_INFERENCE_URL, os.environ.get("PRIME_INFERENCE_URL"))
        if judge.base_url in addresses and not has_cloud_key:
            sys.exit(
                f"The judge '{judge.id}' of '{taskset}' would call Prime's cloud. Give it a "
                "base_url in task_options.config.taskset.task.judges, or export PRIME_API_KEY."
            )
    verifiers_runtime.refuse_what_needs_a_container(environment)
    return Environment(environment)


class Environment(Relay):
    """The methods that Treadle calls."""

    def __init__(self, environment: Any) -> None:
        super().__init__()
        self._environment = environment
        self._agents = agent_config_fields(environment.config)

    def check(self) -> None:
        """Do nothing, since `load` has refused what cannot be played."""

    def rows(self, count: int | None, held_out: bool) -> list[dict[str, Any]]:
        """Return the tasks' data, which is all that is needed to play them."""
        taskset = self._environment.taskset
        if not taskset.bounded:
            count = count or ENDLESS_ROWS
            if held_out:
                taskset = taskset.skip(max(count, ENDLESS_ROWS))
        if count:
            taskset = taskset.take(count)
        rows = [task.data.model_dump(mode="json", exclude_defaults=True) for task in taskset]
        for row in rows:
            if row.get("image"):
                sys.exit(f"The tasks need the image {row['image']}, and the sandbox has none.")
        return rows

    async def start(
        self, row: dict[str, Any], base_url: str, api_key: str, max_turns: int
    ) -> dict[str, Any]:
        """Begin an episode."""
        os.environ[KEY_VARIABLE] = api_key
        verifiers_runtime.install(self)
        for name, agent in self._agents.items():
            agent.max_turns = min(agent.max_turns or max_turns, max_turns)
            if len(self._agents) > 1 and agent.client is None:
                agent.model = f"treadle/{name}"
        client = EvalClientConfig(base_url=base_url, api_key_var=KEY_VARIABLE)
        return await self.begin(self._play_row(row, ModelContext("treadle", client)))

    async def _play_row(self, row: dict[str, Any], context: ModelContext) -> dict[str, Any]:
        task_class = self._environment.taskset.task_type()
        data = task_class.data_type().model_validate(row)
        task = task_class(data, self._environment.config.taskset.task)
        async with self._environment.serving():
            episode = await self._environment.run_episode(task, context)
        return _failure_of(episode, self._environment) or _rewards_of(episode, self._environment)


def _failure_of(episode: Any, environment: Any) -> dict[str, Any] | None:
    """Return why an episode has no reward. verifiers would give it 0, and not raise."""
    for trace in episode.traces:
        if trace.stop_condition in TIMEOUTS_OF_THE_TASK:
            return {"failure": "timeout", "detail": f"verifiers reports {trace.stop_condition}"}
    if not environment.complete(episode):
        # An agent's error comes first, since it may have caused the episode's.
        errors = [trace.last_error for trace in episode.traces if not trace.ok] + episode.errors
        error = errors[0]
        reason = error.type.removesuffix("Error").lower()
        return {"failure": f"{reason}_error", "detail": f"{error.type}: {error.message}"}
    if not any(_is_scored(trace) for trace in episode.traces):
        return {"failure": "no_reward", "detail": "the task recorded no reward"}
    return None


def _is_scored(trace: Any) -> bool:
    has_reward = any(reward is not None for reward in trace.rewards.values())
    return trace.agent.trainable and trace.ok and has_reward


def _rewards_of(episode: Any, environment: Any) -> dict[str, Any]:
    """Return each agent's reward, the named rewards and the metrics, as means over the traces."""
    by_agent: dict[str, list[float]] = {}
    parts: dict[str, list[float]] = {}
    metrics: dict[str, list[float]] = {}
    for trace in filter(_is_scored, episode.traces):
        by_agent.setdefault(trace.agent.name, []).append(trace.reward)
        for name, reward in trace.rewards.items():
            if reward is not None:
                parts.setdefault(name, []).append(reward.score)
        for name, value in trace.metrics.items():
            if value is not None:
                metrics.setdefault(name, []).append(value)
    return {
        "agents": list(agent_config_fields(environment.config)),
        "rewards": _means(by_agent),
        "parts": _means(parts),
        "metrics": _means(metrics),
    }


def _means(lists: dict[str, list[float]]) -> dict[str, float]:
    return {name: statistics.fmean(values) for name, values in lists.items()}
