"""GEM's side of `gem_envs.py`."""

import inspect
import random
import re
import sys
import warnings
from typing import Any

# These run the text that they are given as Python.
EVALUATES_TEXT = re.compile(r"(?<!\w)(eval|exec|parse_expr|sympify)\(")


def load() -> "Environment":
    """Import GEM, which is slow."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import gem  # noqa: F401
        import nltk

    # Its word games would go to the network each time that one is made.
    nltk.download = lambda *arguments, **options: False
    return Environment()


class Environment:
    """One episode's environment."""

    def names(self) -> list[str]:
        """Return the ids of all tasks."""
        from gem.envs.registration import ENV_REGISTRY

        return list(ENV_REGISTRY)

    def starts_at_random(self, name: str, env_args: dict[str, Any]) -> bool:
        """Start an episode, and say whether that drew any numbers."""
        self.reset(name, 0, env_args)
        return name.startswith("rg:") or random.getstate() != random.Random(0).getstate()

    def reset(self, name: str, seed: int | None, env_args: dict[str, Any]) -> dict[str, Any]:
        """Make the environment, and return its first observation."""
        random.seed(seed)
        self._env = _make(name, seed, env_args)
        observation, info = self._env.reset(seed=seed)
        return _answer(observation, None, False, info)

    def step(self, action: str) -> dict[str, Any]:
        """Take an action."""
        observation, reward, terminated, truncated, info = self._env.step(action)
        return _answer(observation, reward, terminated or truncated, info)


def _answer(observation: Any, reward: Any, done: Any, info: dict[str, Any]) -> dict[str, Any]:
    # The suffix holds the board, and asks for the next move.
    suffix = info.get("suffix")
    return {"observation": observation, "suffix": suffix, "reward": reward, "done": bool(done)}


def _make(name: str, seed: int | None, env_args: dict[str, Any]) -> Any:
    import gem
    from gem.envs.registration import ENV_REGISTRY

    data_set = ENV_REGISTRY[name].kwargs.get("dataset_name")
    if data_set:
        # Its seeds draw from one list of rows, so held-out seeds would meet trained problems.
        sys.exit(
            f"task: GEM's {name} only asks the questions of a data set. "
            f"Train on that itself, with --data {data_set} in place of --task."
        )
    if name.startswith("rg:"):
        _refuse_unsafe_scorer(name.removeprefix("rg:"))
        # By default, all seeds would draw from the same 500 problems.
        env_args = env_args | {"size": 1, "seed": random.getrandbits(31) if seed is None else seed}
    try:
        return gem.make(name, **env_args)
    except LookupError as error:
        if "nltk.download" not in str(error):
            raise
        sys.exit(
            f"task: GEM's {name} needs a word list, which Treadle does not download. "
            f"Run: {sys.executable} -m nltk.downloader words"
        )


def _refuse_unsafe_scorer(generator: str) -> None:
    from reasoning_gym.factory import DATASETS

    kind, _ = DATASETS[generator]
    module = sys.modules[kind.score_answer.__module__]
    if EVALUATES_TEXT.search(inspect.getsource(module)):
        sys.exit(
            f"task: GEM's rg:{generator} may run the model's answer as code, outside any sandbox. "
            f"In place of --task, give --data reasoning-gym:{generator} --reward reasoning_gym."
        )
